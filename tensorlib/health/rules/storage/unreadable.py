"""Reports the parts of a run that couldn't be read, and so weren't checked."""

from collections.abc import Iterator

from tensorlib.core.entry import Omission, Skipped
from tensorlib.core.roles_and_axes import Subrole
from tensorlib.core.text import listing, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import NotJudged, RuleKind, merged, rule, warning

_SEVERITIES = {Omission.DAMAGED: "error", Omission.UNRELATED: "note"}


@rule("unreadable", RuleKind.CAUSE, "some of the run can't be read", signal="parts", proof=proofs.by("histogram"))
def unreadable(evidence: Evidence) -> Iterator[Measurement | NotJudged]:
    """Count the files and tensors that couldn't be read.

    A file is damaged or cut short (an error), or is in a format that isn't supported (a warning).
    """
    advice = "What is in there hasn't been checked, and may hold any fault."
    unread = [omission for omission in evidence.skipped if omission.is_unread]
    for severity in "error", "warning", "note":
        omissions = [omission for omission in unread if _SEVERITIES.get(omission.kind, "warning") == severity]
        findings = (warning(part.path, None, _reason_text(part), advice, severity, basis=EXACT) for part in omissions)
        yield from merged([Measurement(len(omissions), finding) for finding in findings], "part")
    for failure in dict.fromkeys(failure for log in evidence.run.logs for failure in log.failures):
        yield NotJudged(f"What the recorder missed when {failure[0].lower()}{failure[1:]} failed")
    if packed := list(
        dict.fromkeys(tensor.name for tensor in evidence.run.tensors() if tensor.subrole is Subrole.PACKED)
    ):
        yield NotJudged(f"{plural(len(packed), 'weight')} quantised in a way that isn't known ({listing(packed, 2)})")


def _reason_text(omission: Skipped) -> str:
    """Name the tensor in the reason, since a damaged file may lose only some of its tensors."""
    tensor = omission.path.rpartition("/")[2]
    return omission.reason if tensor in omission.reason else f"{tensor} is left out: {omission.reason}"
