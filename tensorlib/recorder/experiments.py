"""What an audit learns of its batch, and which probes it runs on that. Each probe runs a few times at most."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from tensorlib.analysis import batches
from tensorlib.recorder import loss_form, probes
from tensorlib.recorder.calls import Call
from tensorlib.recorder.copies import copied, dense, local
from tensorlib.recorder.models import live
from tensorlib.recorder.side_pass import NeedsOtherRanks
from tensorlib.recording.writer import Writer

Facts = dict[str, Any]

_TRIES_AT = (0, 4, 32)  # A layer that starts at zero hides at first what depends on what.
_MOST_CALLS, _MOST_SEARCHES_FOR_CUTS = 3, 3


def _head(tensor: torch.Tensor) -> Any:
    """The first samples, up to a size that is quick to look at."""
    tensor = dense(tensor)
    rows = max(batches.MOST_VALUES * len(tensor) // max(tensor.numel(), 1), 2) if tensor.ndim else None
    return copied(tensor[:rows].float() if tensor.ndim and tensor.is_floating_point() else tensor)


def of_main_input(call: Call) -> Facts:
    if not (found := call.main_input):
        return {}
    name, given = found
    return batches.of_input(_head(given)) | {"shape": list(given.shape), "name": name, "of": call.name}


class Experiments:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._tries, self._next_for_norms, self._searches = list(_TRIES_AT), 0, 0
        self._searched: set[str] = set()
        self._digest = ""
        self._loaders: list[tuple[int | None, int]] | None = None

    def of_batch(self, calls: Sequence[Call], losses: Sequence[torch.Tensor]) -> Facts:
        call = next((one for one in reversed(calls) if one.module is calls[0].module), calls[0])
        facts: Facts = {"input": of_main_input(call), "source": call.source}
        if found := call.main_input:
            facts |= self._repetition(call, found[1])
        terms = loss_form.terms_of(losses, [output for one in calls[-2:] for output in one.outputs])
        facts["terms"] = len(terms)
        if terms and terms[0].target.numel() <= batches.MOST_VALUES:
            term, target = terms[0], copied(terms[0].target.float() if terms[0].form != "classes" else terms[0].target)
            facts["target"] = batches.of_target(term.form, target, term.classes, term.ignored)
            facts["target"]["loss"] = float(local(term.mean()))
            inputs = {
                name: _head(one) for name, one in call.named_inputs.items() if 1 < one.numel() <= batches.MOST_VALUES
            }
            facts |= batches.of_pair(inputs, term.form, target, term.ignored)
        return facts

    def _repetition(self, call: Call, given: torch.Tensor) -> Facts:
        """What tells a loader that is stuck from training on the whole data at once."""
        digest = hashlib.sha256(_head(given).tobytes()).hexdigest()
        is_repeated, self._digest = digest == self._digest, digest
        if not is_repeated:
            return {}
        if self._loaders is None:
            self._loaders = _loaders()
        batches_of_its_size = [count for size, count in self._loaders if size == len(given)]
        return {
            "repeated": {"part_of": call.input_is_part_of, "loader_batches": min(batches_of_its_size, default=None)}
        }

    def run(
        self,
        calls: Sequence[Call],
        without_gradients: Sequence[Call],
        unreached: Mapping[str, torch.Tensor],
        batch: Facts,
        steps: int,
    ) -> Facts:
        distinct = list({id(call.module): call for call in calls}.values())[:_MOST_CALLS]
        found: Facts = {}
        try:
            if self._tries and steps >= self._tries[0]:
                self._tries = [at for at in self._tries if at > steps]
                found["calls"] = [self._of_call(call, batch) for call in distinct]
                if any(("future" if "alignment" in batch else "mixing") in one for one in found["calls"]):
                    self._tries = []
                self._next_for_norms = 32 if any(one["norms"] for one in found["calls"]) else 0
            elif 0 < self._next_for_norms <= steps:
                self._next_for_norms = 2 * steps
                found["norms"] = [norm for call in distinct for norm in probes.as_trained(call)["norms"]]
            if unreached.keys() - self._searched and self._searches < _MOST_SEARCHES_FOR_CUTS and steps >= 2:
                self._searched, self._searches = self._searched | unreached.keys(), self._searches + 1
                found["cut"] = [one for call in (*distinct, *without_gradients) if (one := _cut_in(call, unreached))]
        except NeedsOtherRanks:
            self._tries, self._searches = [], _MOST_SEARCHES_FOR_CUTS
        except Exception as error:  # A model may refuse an input, or to run in eval mode.
            self._tries, self._next_for_norms = [], 0
            self._writer.note(
                f"The model couldn't be probed: {type(error).__name__}: {str(error)[:200]}", "probe", warn=False
            )
        return found

    def _of_call(self, call: Call, batch: Facts) -> Facts:
        facts = probes.as_trained(call) | {"of": call.name, "source": call.source}
        is_first = call.name == batch.get("input", {}).get("of")
        aligned = batch.get("alignment") if is_first else None
        given = call.named_inputs.get(aligned["input"]) if aligned else (call.main_input or (None, None))[1]
        if given is not None and given.ndim > 1:
            facts |= probes.as_evaluated(call, given, aligned)
        return facts


def _cut_in(call: Call, unreached: Mapping[str, torch.Tensor]) -> Facts | None:
    inside = {id(parameter) for parameter in call.module.parameters()}
    own = {name: parameter for name, parameter in unreached.items() if id(parameter) in inside}
    names = probes.influential(call, own) if own else []
    return {"parameters": names, "source": call.source, "has_gradients": call.has_gradients} if names else None


def _loaders() -> list[tuple[int | None, int]]:
    """The batch size and the number of batches of each data loader that has them."""
    found = []
    for loader in live(DataLoader):
        if hasattr(getattr(loader, "dataset", None), "__len__") and hasattr(loader, "batch_sampler"):
            found.append((loader.batch_size, len(loader)))
    return found
