"""The ONNX nodes that say how a constant is quantised."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorlib.core.data import Array, Data
from tensorlib.core.entry import Dequantised, Entry
from tensorlib.core.roles_and_axes import Layout, Role
from tensorlib.sources.io.arrays import Reshaped
from tensorlib.sources.quantised.arithmetic import (
    BlockBroadcast,
    Combined,
    affine,
    broadcast_scales,
    transposed,
    unpacked,
)
from tensorlib.sources.quantised.marking import MISFITS, UNKNOWN


class Node(NamedTuple):
    operation: str
    inputs: list[str]
    outputs: list[str]
    numbers: Mapping[str, int]  # Its attributes that are whole numbers.


# Which input has the codes, with the scale and the zero point after it, and the axis of their channels.
_AFFINE = {"DequantizeLinear": (0, 1), "QLinearConv": (3, 0), "QLinearMatMul": (3, -1), "QGemm": (3, 0)}
_FOUR_BIT_LIMITS = {"int4": (-8, 7), "uint4": (0, 15)}
_BIASES = {"QLinearConv": 8, "QGemm": 6}


def mark(node: Node, constants: Mapping[str, Entry]) -> None:
    if node.operation == "QuantizeLinear" and node.inputs and node.inputs[0] in constants:
        _mark_rounded(node, constants)
    if node.operation not in (*_AFFINE, "MatMulNBits"):
        return
    inputs = [constants.get(name) for name in node.inputs] + [None] * 9
    index = _AFFINE[node.operation][0] if node.operation in _AFFINE else 1
    codes = inputs[index]
    if codes is None:
        return
    try:
        if any(name and name not in constants for name in node.inputs[index + 1 : index + 3]):
            raise ValueError("the graph computes the scale")
        parameters = [entry for entry in inputs[index + 1 : index + 3] if entry]
        ending = re.search(r"(_quantized|(_DQ)?_Q[248](G[0-9]+)?|)$", codes.name)
        assert ending is not None
        if node.operation == "MatMulNBits":
            if inputs[4]:
                raise ValueError("its columns are shuffled")
            data = _blockwise(node, *map(_data, (codes, *parameters)))
            packing = f"ONNX MatMulNBits, {node.numbers.get('bits', 4)} bits"
            codes.real = Dequantised(data, packing, tuple(parameters), (ending[0], ""), Role.WEIGHT, Layout.LAST_IN_OUT)
            return
        axis = node.numbers.get("axis", _AFFINE[node.operation][1])
        axis = axis if node.operation != "QGemm" or node.numbers.get("transB") else -1
        data = _affine(_data(codes), [_data(entry) for entry in parameters], axis, node.numbers.get("block_size", 0))
        codes.real = Dequantised(data, f"{_data(codes).dtype} with scales", tuple(parameters), (ending[0], ""))
        if node.operation in _BIASES and (bias := inputs[_BIASES[node.operation]]) and (input_scale := inputs[1]):
            _mark_bias(bias, _data(input_scale), _data(parameters[0]))
    except MISFITS:
        codes.real = UNKNOWN


def _mark_rounded(node: Node, constants: Mapping[str, Entry]) -> None:
    """A weight may be kept in floats, and be rounded by the graph each time that it runs."""
    weight = constants[node.inputs[0]]
    try:
        parameters = [constants[name] for name in node.inputs[1:3] if name]
        values, factors = _data(weight), [_data(entry) for entry in parameters]
        dtype, shape = factors[1].dtype if factors[1:] else "uint8", values.shape or (1,)
        if node.numbers.get("output_dtype") and not factors[1:]:
            raise ValueError("its type is given by a number")
        low, high = _FOUR_BIT_LIMITS.get(dtype) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        axis, block = node.numbers.get("axis", 1) % len(shape), node.numbers.get("block_size", 0)
        spread = [broadcast_scales(shape, factor, axis, [block] if block else []) for factor in factors]
    except MISFITS:
        weight.real = UNKNOWN
        return

    def rounded(floats: Array, scale: Array, zero: Array | int = 0) -> Array:
        return np.asarray(((np.rint(floats / scale) + zero).clip(low, high) - zero) * scale)

    data = Reshaped(Combined(rounded, Reshaped(values, shape), *spread), values.shape)
    weight.real = Dequantised(data, f"floats that the graph rounds to {dtype}", tuple(parameters))


def _data(entry: Entry) -> Data:
    assert isinstance(entry.content, Data)
    return entry.content


def _affine(codes: Data, factors: list[Data], axis: int, block: int) -> Data:
    shape = codes.shape or (1,)
    spread = [broadcast_scales(shape, factor, axis % len(shape), [block] if block else []) for factor in factors]
    return Reshaped(affine(Reshaped(codes, shape), *spread), codes.shape)


def _mark_bias(bias: Entry, input_scale: Data, weight_scale: Data) -> None:
    """Marks a quantised bias, whose scale is the product of the input's and the weight's."""
    codes = _data(bias)
    scale = Combined(
        lambda a, b: a * b, *(broadcast_scales(codes.shape, factor, 0) for factor in (input_scale, weight_scale))
    )
    bias.real = Dequantised(affine(codes, scale), "int32 with scales", (), ("_quantized", ""), Role.BIAS)


def _blockwise(node: Node, packed: Data, scales: Data, zeros: Data | None = None) -> Data:
    inputs, outputs, block = (node.numbers[key] for key in ("K", "N", "block_size"))
    bits, shape = node.numbers.get("bits", 4), (outputs, inputs)
    codes = unpacked(Reshaped(packed, (outputs, packed.size // outputs)), bits, inputs)
    if zeros is None:
        middle = 2.0 ** (bits - 1)
        return transposed(
            affine(Combined(lambda code: code - middle, codes), BlockBroadcast(scales, shape, (1, block)))
        )
    if zeros.dtype == "uint8":
        zeros = unpacked(Reshaped(zeros, (outputs, zeros.size // outputs)), bits, -(-inputs // block))
    return transposed(
        affine(codes, BlockBroadcast(scales, shape, (1, block)), BlockBroadcast(zeros, shape, (1, block)))
    )
