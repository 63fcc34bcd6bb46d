"""An ONNX model that can be run for any of its values, whole or cut into its layers."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.errors import SourceError, TensorlibError, require
from tensorlib.core.text import listing
from tensorlib.sources.formats.onnx_graph import SCOPES_KEY, scope_of
from tensorlib.sources.io.memory import as_array

_PURPOSE = "Running an ONNX model"


class OnnxModel:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._onnx, self._runtime = require("onnx", _PURPOSE), require("onnxruntime", _PURPOSE)
        self.path = Path(path).expanduser()
        try:
            self._model = self._onnx.load(self.path, "protobuf", load_external_data=False)
        except Exception as error:  # Protobuf and the file system each have errors of their own.
            raise SourceError(f"{self.path} can't be read as an ONNX model: {error}. Check the path.") from error
        graph = self._model.graph
        self.nodes: list[Any] = list(graph.node)
        self._stored = {tensor.name: tensor for tensor in graph.initializer} | {
            node.output[0]: attribute.t
            for node in self.nodes
            for attribute in node.attribute
            if node.op_type == "Constant" and attribute.name == "value"
        }
        self._inputs = {value.name: value for value in graph.input if value.name not in self._stored}
        self.inputs, self.outputs = list(self._inputs), [value.name for value in graph.output]
        if not self.nodes or not self.inputs:
            raise SourceError(f"{self.path} has no graph with an input, so it can't be run. Choose an ONNX model.")

    @cached_property
    def producers(self) -> dict[str, Any]:
        """Map each value that depends on the inputs to its node, in the order of computation."""
        producers: dict[str, Any] = dict.fromkeys(self.inputs)
        for node in self.nodes:
            has_a_body = any(attribute.HasField("g") for attribute in node.attribute)
            if has_a_body or any(name in producers for name in node.input):
                producers |= {name: node for name in node.output if name}
        return producers

    @cached_property
    def consumers(self) -> dict[str, list[Any]]:
        consumers: dict[str, list[Any]] = {}
        for node in self.nodes:
            for name in node.input:
                consumers.setdefault(name, []).append(node)
        return consumers

    def constant(self, name: str) -> Array | None:
        with suppress(KeyError, OSError, ValueError):
            return np.asarray(self._onnx.numpy_helper.to_array(self._stored[name], str(self.path.parent)))
        return None

    def is_a_parameter(self, name: str) -> bool:
        return name in self._stored and len(self._stored[name].dims) > 0

    def feed_of(self, inputs: Any) -> dict[str, Array]:
        """Name the given arrays after the model's inputs, and give each the type that the model takes."""
        if not isinstance(inputs, Mapping):
            listed = list(inputs) if isinstance(inputs, tuple) else [inputs]
            inputs = dict(zip(self.inputs, listed, strict=True)) if len(listed) == len(self.inputs) else {}
        elif len(inputs) == len(self.inputs) == 1:
            inputs = {self.inputs[0]: next(iter(inputs.values()))}
        if missing := [name for name in self.inputs if name not in inputs]:
            raise TensorlibError(
                f"{self.path} takes {listing(self.inputs)}, and {missing[0]} wasn't given. Name each, as in an .npz."
            )
        feed = {}
        for name, value in self._inputs.items():
            array = as_array(inputs[name])
            dtype = self._onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            feed[name] = array.astype(dtype, order="C")
            if dtype.kind != "f" and not np.array_equal(feed[name], array):
                raise TensorlibError(
                    f"{self.path} takes {name} as {dtype}, which can't hold its values. Check the input."
                )
        return feed

    def run(
        self,
        feed: Mapping[str, Array],
        wanted: Collection[str],
        given: Mapping[str, Array] = {},
        kept: Collection[str] = (),
    ) -> dict[str, Array]:
        """Compute values. Nodes take those that are `given` in place of their own inputs, except the `kept` ones'."""
        model, helper = self._onnx.ModelProto(), self._onnx.helper
        model.CopyFrom(self._model)
        stand_ins = {name: f"{name} (given)" for name in given}
        for node in (node for node in model.graph.node if given and node.output[0] not in kept):
            node.input[:] = [stand_ins.get(name, name) for name in node.input]
        for name, values in given.items():
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            model.graph.input.append(helper.make_tensor_value_info(stand_ins[name], kind, values.shape))
        computed = [name for name in wanted if name not in feed]
        model.graph.output.extend(self._onnx.ValueInfoProto(name=name) for name in computed if name not in self.outputs)
        options = self._runtime.SessionOptions()
        # Optimising would fuse the values away, and with them the rounding that is to be measured.
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.path.parent))
        self._runtime.disable_telemetry_events()
        try:
            session = self._runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            results = session.run(computed, {**feed, **{stand_ins[name]: values for name, values in given.items()}})
        except Exception as error:  # onnxruntime's errors have no base of their own.
            reason = " ".join(str(error).split())[:400].removesuffix(".")
            raise TensorlibError(f"{self.path} can't be run on this input: {reason}.") from error
        known = dict(zip(computed, results, strict=True)) | dict(feed)
        return {name: known[name] for name in wanted if isinstance(known[name], np.ndarray)}

    @cached_property
    def module_outputs(self) -> dict[str, str]:
        """Map values to the innermost PyTorch modules that return them, with `#2` for a second call."""
        scopes = [(node, _scope_of(node)) for node in self.nodes if node.output[0] in self.producers]
        parents = {scope[:depth] for _, scope in scopes for depth in range(len(scope))}
        last = {scope: node.output[0] for node, scope in scopes if scope and scope not in parents and _computes(node)}
        modules, names, calls = {scope[-1] for scope in last}, {}, Counter[str]()
        for scope, value in last.items():
            # One exporter numbers a module's later calls.
            stem, _, number = scope[-1].rpartition("_")
            module = stem if number.isdigit() and stem in modules else scope[-1]
            calls[module] += 1
            names[value] = module if calls[module] == 1 else f"{module}#{calls[module]}"
        return names


def _computes(node: Any) -> bool:
    return not node.op_type.endswith(("QuantizeLinear", "DequantizeLinear"))


def _scope_of(node: Any) -> tuple[str, ...]:
    return scope_of(node.name, next((entry.value for entry in node.metadata_props if entry.key == SCOPES_KEY), ""))
