"""Changes what a model is given, and measures which of its outputs change."""

import re
from collections.abc import Iterator

import torch
from msgspec.structs import replace

from tensorlib.core.facts import Dependence, InputEffect, Lookahead, PaddingEffect, Repeat, SampleMixing
from tensorlib.recorder.dry_run.kept_pass import KeptPass, scrambled, size_of
from tensorlib.recorder.dry_run.script_state import Untestable
from tensorlib.recorder.network import batch_axes
from tensorlib.recorder.network.mixing_clues import MixingClues
from tensorlib.recorder.observers.operations import OperationWatcher
from tensorlib.recorder.samples.scores import is_seq2seq

_NOT_CONTENT = re.compile(r"mask|label|target|position|len|type|cache|index|indices|idx|offset|weight|hidden|state")
_MOST_INPUTS = 4
_ROUTED_ROUNDING = 0.1  # Experts have a capacity, for which the samples and positions of a batch compete.


def failure_on_one_sample(kept: KeptPass) -> str:
    """Return the error that a batch of one raises, as batch norm does in training, unless a batch of two fails too."""
    size = len(next(iter(kept.data.values()), ""))

    def failure(count: int) -> str:
        try:
            kept.run({name: tensor[:count] for name, tensor in kept.inputs.items() if tensor.shape[:1] == (size,)})
        except Untestable as error:
            return f"{type(error.__cause__).__name__}: {error.__cause__}"[:300] if error.__cause__ else ""
        return ""

    return "" if failure(2) else failure(1)


class ModelExperiments:
    """Each method is one experiment. They run in eval mode, in which batch norm keeps samples apart."""

    def __init__(self, kept: KeptPass) -> None:
        if not kept.data:
            raise Untestable("the model takes no batch of tensors")
        self._kept, self._operations = kept, OperationWatcher()
        self._main, self._batch = next(iter(kept.data.items()))
        self._clues = MixingClues(batch_axes.has_edges(kept.module, kept.inputs, self._batch))
        kept.run()  # A first pass in eval mode may fill a cache.
        self.baseline = kept.run(watchers=[self._operations, self._clues])
        if self.baseline.isnan().any():
            raise Untestable("the model's output isn't finite")
        self._size = size_of(self.baseline) or 1.0
        self._noise = self._size * (_ROUTED_ROUNDING if self._clues.routes else kept.rounding)

    def _difference(self, replaced: dict[str, torch.Tensor]) -> torch.Tensor:
        output = self._kept.run(replaced)
        if output.shape != self.baseline.shape:
            raise Untestable("the shape of the model's output follows its input's values")
        return (output - self.baseline).nan_to_num(0, 0, 0).abs().contiguous()

    def repeat(self) -> Repeat:
        same, other = (self._kept.run(seed=seed) for seed in (0, 1))
        changes = [size_of(output - self.baseline) / self._size for output in (same, other)]
        same_change, change = (share * (share > self._kept.rounding) for share in changes)
        dropouts = [dropout for dropout in self._operations.dropouts if dropout.is_on]
        return Repeat(change, bool(same_change), next(iter(dropouts), None))

    def dependence(self) -> Dependence:
        """Scramble one sample, and then a row's later positions."""
        batch, data = self._batch, self._kept.data
        by_position = [
            name for name in data if batch_axes.by_position(self.baseline.contiguous(), data[name]) is not None
        ]
        places = batch_axes.probe_indices(data[by_position[0]])[:2] if by_position else []
        place = places[0] if self._main in by_position else (batch_axes.rows_to_probe(len(self.baseline))[0],)
        mixing = []
        for axis, index in batch_axes.candidate_axes(batch, self.baseline.shape, place, bool(by_position)).items():
            changed = batch.clone()
            changed.select(axis, index).copy_(scrambled(batch).select(axis, index))
            difference = self._difference({self._main: changed})
            grid = batch_axes.by_position(difference, data[by_position[0]]) if by_position else None
            along = difference if grid is None else grid.movedim(axis if len(place) == 2 else 0, 0)
            is_affected = along.reshape(len(along), -1).square().mean(1).sqrt() > self._noise
            if is_affected.any():
                mixing.append(SampleMixing(axis, int(is_affected.sum()) - int(is_affected[index]), len(along) - 1))
        lookaheads = [found for name in by_position[:2] for at in places for found in self._lookaheads(name, at)]
        is_by_design = self._clues.may_mix_by_design(batch, self.baseline.shape, len(self._kept.inputs))
        if not (lookaheads or (mixing and not is_by_design)):
            raise Untestable(
                "a model of its form may mix its samples on purpose"
                if mixing
                else "a batch's samples can't be told apart"
            )
        forward, suspect = self._kept.forward, self._clues.suspect
        return Dependence(
            forward.source,
            () if is_by_design or self._clues.normalises_by_batch else mixing,
            lookaheads,
            suspect and replace(suspect, layer=forward.model.full_name(suspect.layer)),
            position_table=self._clues.position_table,
            is_experiment=True,
        )

    def _lookaheads(self, name: str, place: tuple[int, ...]) -> Iterator[Lookahead]:
        tensor = self._kept.data[name]
        if tensor.ndim > 3:  # The second axis of a picture has channels.
            return
        other = scrambled(tensor)
        other = torch.where(other == tensor, other.roll(1, 1), other)

        def change_at_the_place(index: tuple[int | slice, ...]) -> float:
            changed = tensor.clone()
            changed[index] = other[index]
            grid = batch_axes.by_position(self._difference({name: changed}), tensor)
            change = 0 if grid is None else size_of(grid[place])
            return change / self._size * (change > self._noise)

        reads_itself = change_at_the_place(place) > 0
        for axis, position in enumerate(place):
            if position + 1 < tensor.shape[axis]:
                later = tuple(slice(at + 1, None) if along == axis else at for along, at in enumerate(place))
                yield Lookahead(axis, position, change_at_the_place(later), name, reads_itself)

    def padding(self, pad: int | None) -> PaddingEffect:
        """Run a short row by itself, with its padding and without."""
        batch, inputs = self._batch, self._kept.inputs
        is_real, is_told = self._real_positions(pad)
        lengths = is_real.sum(1)
        rows = torch.nonzero((lengths > 1) & (lengths < batch.shape[1]))[:, 0]
        if not len(rows):
            raise Untestable("the last batch has no padding")
        row = int(rows[lengths[rows].argsort(stable=True)[len(rows) // 4]])
        start, stop = (int(end) for end in is_real[row].nonzero()[[0, -1], 0] + torch.tensor([0, 1], device="cpu"))
        padded = {name: tensor[row : row + 1] for name, tensor in inputs.items() if tensor.shape[:1] == batch.shape[:1]}
        of_the_decoder = re.compile("decoder|label" if is_seq2seq(self._kept.module) else "decoder")
        alone = {
            name: tensor[:, start:stop]
            if tensor.shape[1:2] == batch.shape[1:2] and not of_the_decoder.search(name)
            else tensor
            for name, tensor in padded.items()
        }
        with_padding, without = self._kept.run(padded), self._kept.run(alone)
        for axis, (long, short) in enumerate(zip(with_padding.shape, without.shape, strict=False)):
            if long - short == batch.shape[1] - (stop - start):
                with_padding = with_padding.narrow(axis, start, short)
        if with_padding.shape != without.shape:
            raise Untestable("the outputs for two lengths can't be compared")
        change, spread = size_of(with_padding - without), size_of(self.baseline - self.baseline.mean(0))
        # Other shapes take other kernels, which round differently.
        share = change / max(spread, change / 100) if change > 10 * self._noise * self._kept.rounding**0.25 else 0
        return PaddingEffect(share, stop - start, batch.shape[1], is_told, start > 0)

    def _real_positions(self, pad: int | None) -> tuple[torch.Tensor, bool]:
        """Return which positions aren't padding, on the host, and whether an input tells the model so."""
        batch = self._batch.cpu()
        if batch.ndim != 2 + batch.is_floating_point():
            raise Untestable("")
        for name, tensor in ((name, tensor.cpu()) for name, tensor in self._kept.inputs.items() if name != self._main):
            candidates = []
            if tensor.shape == batch.shape[:2] and not re.search("label|target|_ids", self._kept.argument_name(name)):
                candidates = [tensor != 0, tensor == 0]
            elif tensor.shape == batch.shape[:1] and "len" in self._kept.argument_name(name):
                candidates = [torch.arange(batch.shape[1], device="cpu") < tensor[:, None]]
            for is_real in candidates:
                if len(batch[~is_real].unique()) == 1 < len(batch[is_real].unique()):
                    return is_real, True
        if pad is None or batch.is_floating_point():
            raise Untestable("" if batch.is_floating_point() else "no padding was recognised")
        return (batch != pad).flip(1).cummax(1).values.flip(1), False

    def input_effects(self) -> list[InputEffect]:
        """Give each sample another's value of one input at a time."""
        kept, effects = self._kept, list[InputEffect]()
        kept.run()
        before = kept.all_outputs
        for name, tensor in kept.inputs.items():
            shown = kept.argument_name(name)
            is_content = tensor.ndim and tensor.dtype is not torch.bool and not _NOT_CONTENT.search(shown)
            if is_content and len(effects) < _MOST_INPUTS and len(tensor) == len(self._batch) and tensor.numel():
                is_binary = tensor.ndim > 1 and name != self._main and bool(((tensor == 0) | (tensor == 1)).all())
                if not is_binary and not torch.equal(other := tensor.roll(1, 0), tensor):
                    change = size_of(self._difference({name: other})) / self._size
                    is_read = not all(map(torch.equal, before, kept.all_outputs))
                    effects.append(InputEffect(shown, change, is_read or change > 0))
        if not effects:
            raise Untestable("the samples of the last batch are all alike")
        return effects
