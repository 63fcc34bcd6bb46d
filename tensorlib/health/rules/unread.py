"""What couldn't be read, and so wasn't checked."""

from collections.abc import Iterator

from tensorlib.core.entry import Skipped
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.rule import RuleKind, rule, together, warning


@rule("unreadable", RuleKind.CAUSE, "some of the run can't be read", priority=0, proof=proofs.by("histogram"))
def unreadable(evidence: Evidence) -> Iterator[Finding]:
    advice = "What is in there hasn't been checked, and may hold any fault."
    for severity, is_damaged in (("error", True), ("warning", False)):
        own = [item for item in evidence.skipped if item.is_damaged == is_damaged]
        yield from together(
            [warning(item.path, None, _named(item), advice, severity, basis=EXACT) for item in own], "part"
        )


def _named(item: Skipped) -> str:
    """A file's own damage may cost only some of its tensors."""
    tensor = item.path.rpartition("/")[2]
    return item.reason if tensor in item.reason else f"{tensor} is left out: {item.reason}"
