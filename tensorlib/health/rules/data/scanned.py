"""Reports the broken samples that `tensorloupe test` met on its way through the data."""

from collections.abc import Callable, Iterator

from tensorlib.core.facts import BadSamples, Scan
from tensorlib.core.samples import AS_LOADED
from tensorlib.core.text import at_line, listing, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import Area, RuleKind, rule, warning
from tensorlib.health.tensor_statistics import DRY_RUN, MissingData


def _worst(evidence: Evidence, kind: Callable[[Scan], BadSamples | None]) -> tuple[Scan, BadSamples] | None:
    """Each rank scans its own share of the data."""
    logs = (evidence.run.facts(worker) for worker in [None, *evidence.run.workers()[1:]])
    scans = [scan for log in logs for facts in log.steps.values() if facts.dry_run for scan in facts.dry_run.scans]
    found = [(scan, bad) for scan in scans if (bad := kind(scan))]
    return max(found, key=lambda pair: (pair[0].is_training, pair[1].count), default=None)


def _finding(scan: Scan, bad: BadSamples, what: str, advice: str, severity: str) -> Finding:
    name = scan.split.removesuffix(AS_LOADED)
    indices = f" See {'index' if bad.count == 1 else 'indices'} {listing(bad.indices, 5)}." if bad.indices else ""
    return warning(
        "loss",
        0,
        f"In {name}{at_line(scan.source)}, {bad.count:,} of {plural(scan.samples, 'sample')} {what}: "
        f"{bad.detail.removesuffix('.')}.{indices}",
        advice,
        severity,
        basis=EXACT,
        source=bad.source or scan.source,
        split=scan.split,
        samples=bad.indices,
        evidence={"bad_samples": bad.count, "samples": scan.samples},
        exhibit="scans",
        stage=Area.DATA.value,
    )


@rule(
    "corrupt-samples", RuleKind.CAUSE, "some samples can't be loaded", signal="bad_samples", proof=proofs.Shown("scans")
)
def corrupt_samples(evidence: Evidence) -> Iterator[Measurement]:
    """Count the samples at which the data set or the collation raises an error.

    The data set or the collation raises an error at some samples. It needs a test.
    """
    if not evidence.training.dry_run.scans:
        raise MissingData(f"{DRY_RUN} of a script with a DataLoader")
    if found := _worst(evidence, lambda scan: scan.unloadable):
        advice = "Fix or drop them. The script will crash when it gets there."
        yield Measurement(found[1].count, _finding(*found, "can't be loaded", advice, "error"))


def non_finite_samples(evidence: Evidence) -> Measurement | None:
    if (found := _worst(evidence, lambda scan: scan.non_finite)) is None:
        return None
    scan, is_broken = found[0], evidence.non_finite.is_lasting
    # A script that has trained on such values without harm fills them in, or masks them.
    is_handled = not is_broken and any(other.was_trained_on_non_finite for other in evidence.training.dry_run.scans)
    finding = _finding(
        *found,
        f"{'has' if found[1].count == 1 else 'have'} a value that isn't finite",
        "Fill in or drop missing values, and look for a division by a standard deviation of zero.",
        "note" if is_handled else "error" if is_broken or (scan.is_fed_non_finite and scan.is_training) else "warning",
    )
    return Measurement(found[1].count, finding)


def labels_out_of_range(evidence: Evidence) -> Measurement | None:
    # A test set without labels has a placeholder for each.
    found = _worst(
        evidence,
        lambda scan: bad if (bad := scan.out_of_range) and (scan.is_training or bad.count < scan.samples) else None,
    )
    if found is None:
        return None
    (scan, bad), advice = found, "Fix or drop them, or count the classes over the whole data set."
    finding = _finding(scan, bad, f"{'is' if bad.count == 1 else 'are'} out of range", advice, "error")
    return Measurement(bad.count / scan.samples, finding)


@rule(
    "last-batch",
    RuleKind.CAUSE,
    "an epoch's last batch will crash the model",
    signal="failures",
    proof=proofs.Shown("scans"),
)
def last_batch(evidence: Evidence) -> Iterator[Measurement]:
    """Count the models that fail on the single sample that an epoch ends with.

    An epoch ends with a batch of one, on which the model raises an error. It needs a test.
    """
    results = evidence.training.dry_run
    if not (results.scans and results.experiments):
        raise MissingData(f"{DRY_RUN} of a script with a DataLoader")
    failures = [found.lone_sample_failure for found in results.experiments.values() if found.lone_sample_failure]
    for failure in failures[:1]:
        source = results.scans[0].source
        message = (
            f"Each epoch of the loader{at_line(source)} ends with a batch of one, on which the model raises {failure}"
        )
        advice = "Pass drop_last=True, unless the loop skips that batch."
        finding = warning(
            "loss", 0, f"{message.removesuffix('.')}.", advice, basis=EXACT, source=source, exhibit="scans"
        )
        yield Measurement(len(failures), finding)
