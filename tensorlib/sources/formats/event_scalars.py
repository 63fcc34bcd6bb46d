"""Gathers an event file's scalars in bulk.

Most records differ from an earlier one only in their time, their step and four bytes of value. A record is its length
and that length's checksum (12 bytes), the time (9), the step (a mark and a varint), a body, and a checksum (4).
"""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorlib.core.data import Array
from tensorlib.core.entry import Skipped
from tensorlib.sources.io.checksums import masked
from tensorlib.sources.io.protobuf import varint
from tensorlib.sources.io.trees import File
from tensorlib.sources.logs.series import Series

LONGEST = 2**10  # No longer record is kept as a template.
_TIME, _STEP = 0x09, 0x10
_TIME_OFFSET, _STEP_OFFSET = 12, 21


@dataclass(frozen=True, slots=True)
class ScalarSegment(Skipped):
    """The scalars that a file has between two restarts, by tag, in the order that they were logged in."""

    scalars: Mapping[str, Series] = field(default_factory=dict, compare=False)


class ScalarCollector:
    def __init__(self, file: File) -> None:
        self._file = file
        self._points: dict[str, tuple[array[int], bytearray, array[int]]] = {}  # Steps, values and offsets.
        self._checksums = np.full(LONGEST + 1, -1, np.int64)  # Of each length that a known record has.
        self._tags: dict[int, dict[int, dict[bytes, str]]] = {}  # By body length, value offset and the other bytes.

    def add(self, tag: str, step: int, value: bytes, offset: int) -> None:
        steps, values, offsets = self._points.setdefault(tag, (array("q"), bytearray(), array("q")))
        steps.append(step)
        offsets.append(offset)
        values += value

    def learn(self, record: bytes, value_at: int, tag: str) -> None:
        if body := _body_of(record):
            value_offset = value_at - (len(record) - 4 - len(body))
            self._checksums[len(record) - 16] = int.from_bytes(record[8:12], "little")
            self._tags.setdefault(len(body), {}).setdefault(value_offset, {})[_without_value(body, value_offset)] = tag

    def take_known(self, block: bytes, offset: int) -> int:
        """Takes the known records that a block begins with, and gives how many bytes that is."""
        body = _body_of(block)
        if not any(
            _without_value(body, value_offset) in tags for value_offset, tags in self._tags.get(len(body), {}).items()
        ):
            return 0
        raw = np.frombuffer(block + bytes(32), np.uint8)
        steps, starts, ends = self._consecutive_records(raw, len(block))
        codes: dict[str, int] = {}
        tag_codes, values = np.full(len(steps) + 1, -1, np.int32), np.zeros(len(steps), "<u4")
        for tag, records, tag_bits in self._matches(raw, starts, ends - 4 - starts):
            tag_codes[records], values[records] = codes.setdefault(tag, len(codes)), tag_bits
        count = _count_intact(block, ends[: tag_codes.argmin()])
        order = np.argsort(tag_codes[:count].astype(np.uint16 if len(codes) < 2**16 else np.int32), kind="stable")
        bounds = np.cumsum(np.bincount(tag_codes[:count], minlength=len(codes)))
        for tag, records in zip(codes, np.split(order, bounds), strict=False):
            tag_steps, tag_values, offsets = self._points.setdefault(tag, (array("q"), bytearray(), array("q")))
            offsets.frombytes((offset + starts[records]).tobytes())
            tag_steps.frombytes(steps[records].tobytes())
            tag_values += values[records].tobytes()
        return int(ends[count - 1]) if count else 0

    def _consecutive_records(self, raw: Array, size: int) -> tuple[Array, Array, Array]:
        """Returns the steps, body offsets and end offsets of the records that follow each other from byte 0."""
        words = np.ndarray((len(raw) - 7,), "<i8", raw, strides=(1,))
        offsets = np.flatnonzero(
            (raw[_TIME_OFFSET : size + _TIME_OFFSET] == _TIME) & (raw[_STEP_OFFSET : size + _STEP_OFFSET] == _STEP)
        )
        lengths = words[offsets].clip(0, LONGEST)
        is_record = (self._checksums[lengths] == words[offsets + 8] & 0xFFFFFFFF) & (offsets + lengths + 16 <= size)
        offsets, ends = offsets[is_record], (offsets + lengths + 16)[is_record]
        steps = np.zeros(len(offsets), np.int64)
        starts = offsets + _STEP_OFFSET + 1
        continues = np.ones(len(offsets), bool)
        for shift in range(0, 56, 7):
            byte = raw[starts] * continues
            steps |= (byte & 0x7F).astype(np.int64) << shift
            starts, continues = starts + continues, byte > 0x7F
            if not continues.any():
                break
        count = np.append((offsets == np.append(0, ends)[:-1]) & ~continues, False).argmin()
        return steps[:count], starts[:count], ends[:count]

    def _matches(self, raw: Array, starts: Array, lengths: Array) -> Iterator[tuple[str, Array, Array]]:
        """Yields each known tag, with the indices and values of its records."""
        for length in np.flatnonzero(np.bincount(lengths.clip(0))).tolist():
            records = np.flatnonzero(lengths == length)
            for value_offset, tags in self._tags.get(length, {}).items():
                bodies = sliding_window_view(raw, length)[starts[records]]
                values = bodies[:, value_offset : value_offset + 4].copy().view("<u4")[:, 0]
                bodies[:, value_offset : value_offset + 4] = 0
                keys = bodies.view(f"S{length}")[:, 0]
                order = np.argsort(keys, kind="stable")
                in_order = keys[order]
                for alike in np.split(order, np.flatnonzero(in_order[1:] != in_order[:-1]) + 1):
                    if (tag := tags.get(bodies[alike[0]].tobytes())) is not None:
                        yield tag, records[alike], values[alike]

    def take_segment(self) -> list[ScalarSegment]:
        points, self._points = self._points, {}
        scalars = {
            tag: Series(np.frombuffer(steps, np.int64), np.frombuffer(values, "<f4"), np.frombuffer(offsets, np.int64))
            for tag, (steps, values, offsets) in points.items()
            if steps
        }
        return [ScalarSegment(self._file.name, "", scalars=scalars)] if scalars else []


def _count_intact(block: bytes, ends: Array) -> int:
    """Counts the leading records of a block that match their checksums, given their end offsets."""
    import google_crc32c

    spans = map(slice, (np.append(0, ends)[:-1] + 12).tolist(), (ends - 4).tolist())
    computed = np.fromiter(map(google_crc32c.value, map(block.__getitem__, spans)), np.int64, len(ends))
    stored = np.ndarray((max(len(block) - 3, 0),), "<u4", block, strides=(1,))[ends - 4]
    return int(np.append(masked(computed) == stored, False).argmin())


def _body_of(block: bytes) -> bytes:
    """Returns the body of a block's first record, if that is complete and has a time and a step."""
    end = 12 + int.from_bytes(block[:8], "little")
    if not _STEP_OFFSET + 10 < end <= min(len(block) - 4, LONGEST) or (block[_TIME_OFFSET], block[_STEP_OFFSET]) != (
        _TIME,
        _STEP,
    ):
        return b""
    return block[varint(block, _STEP_OFFSET + 1)[1] : end]


def _without_value(body: bytes, value_offset: int) -> bytes:
    return body[:value_offset] + bytes(4) + body[value_offset + 4 :]
