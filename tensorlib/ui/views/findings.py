"""The findings, each with a link to the picture that proves it."""

from collections.abc import Sequence
from dataclasses import fields

import streamlit as st

from tensorlib import health, jobs
from tensorlib.export import report as html_report
from tensorlib.health.evidence import RULES
from tensorlib.health.ranking import folded
from tensorlib.health.thresholds import Thresholds
from tensorlib.model import Finding, Progress, TensorlibError
from tensorlib.text import plural
from tensorlib.ui import cached, params, shell
from tensorlib.ui.text import sentence
from tensorlib.ui.view import View, link

_BADGES = {
    "error": ":red-badge[:material/error: error]",
    "warning": ":orange-badge[:material/warning: warning]",
    "note": ":blue-badge[:material/info: note]",
}
_MOST_CARDS = 6
_MOST_LISTED = 50


def thresholds() -> Thresholds:
    pairs = [part.partition("=") for part in params.get("thresholds").replace(",", " ").split()]
    return Thresholds.of({name: value for name, _, value in pairs})


def settings() -> list[str]:
    with st.popover("Rules", icon=":material/tune:"):
        muted = params.several("Muted rules", "mute", list(RULES), placeholder="None")
        defaults = ", ".join(f"`{field.name}={field.default:g}`" for field in fields(Thresholds))
        params.text(
            "Thresholds",
            "thresholds",
            placeholder="dead_layer_share=0.1 overfit_rise=0.5",
            help=f"The defaults are {defaults}.",
        )
    return muted


def report_button(view: View, muted: list[str]) -> None:
    try:
        limits = thresholds()
    except TensorlibError:
        return

    def report() -> bytes:
        def make(progress: Progress) -> bytes:
            return html_report.html(view.run, health.examine(view.run, limits, muted, progress), view.tensors)

        return bytes(
            jobs.wait_for(
                f"report {view.run.version} {view.pinned} {view.match} {limits} {muted}", make, lambda _: None
            )
        )

    st.download_button(
        "Report",
        report,
        "report.html",
        "text/html",
        on_click="ignore",
        icon=":material/download:",
        help="One file with the findings, key charts and the table.",
    )


def is_ready(view: View, muted: list[str]) -> bool:
    try:
        return cached.peek(health.examine, view.run, thresholds(), muted, cached.PROGRESS) is not None
    except TensorlibError:  # `show` says what is wrong with the thresholds.
        return True


def show(view: View, muted: list[str]) -> None:
    report = cached.get(health.examine, view.run, thresholds(), muted, cached.PROGRESS, doing="Checking the run")
    families = folded(report.findings)
    serious = [family for family in families if family[0].severity != "note"]
    if not serious:
        st.success(
            f"No errors or warnings from the {plural(len(report.checked), 'rule')} that this run has data for.",
            icon=":material/check_circle:",
        )
    shown = serious[:_MOST_CARDS] or families[:3]
    for at, (cause, effects) in enumerate(shown):
        _card(view, cause, effects, advise=all(cause.rule != earlier.rule for earlier, _ in shown[:at]))
    rest = families[len(shown) :]
    if rest:
        with st.expander(
            plural(len(rest), "more finding" if len(serious) > len(shown) else "more note" if not serious else "note"),
            type="compact",
        ):
            _listed(view, [finding for cause, effects in rest for finding in (cause, *effects)])
    with st.expander("What was checked", expanded=not families, type="compact"):
        lines = [f"**Checked:** {', '.join(report.checked) or 'nothing'}."]
        lacking: dict[str, list[str]] = {}
        for rule, why in report.unchecked.items():
            lacking.setdefault(why, []).append(rule)
        lines += [f"**Not checked:** {', '.join(rules)}: {sentence(why)}." for why, rules in lacking.items()]
        lines += [f"**Passed over:** {sentence(what)}." for what in report.left_out[:10]]
        lines += [f"**Not read:** {sentence(item.reason)}" for item in report.skipped[:10]]
        st.caption("  \n".join([*lines, *map(sentence, view.run.notes)]))


def _proof(view: View, finding: Finding) -> tuple[str, dict[str, object]]:
    """The page that shows a finding, and its parameters."""
    tensor = view.run.tensor(finding.name, finding.step, finding.mode, finding.worker)
    place = {
        "run": view.location,
        "tensor": finding.name,
        "step": finding.step,
        "mode": finding.mode,
        "worker": finding.worker,
        "match": None,
    }
    if finding.rule == "low-rank":
        return "weight-health", {**place, "view": "Singular values"}
    if finding.rule == "outliers":
        return "histograms", {**place, "view": "Channels", "order": "largest magnitude"}
    if (
        finding.rule in ("non-finite", "dead-channels", "dead-units", "duplicate-channels")
        and tensor.has_values
        and not tensor.is_scalar
    ):
        return "activations", {
            **place,
            "channel": finding.channels[0] if finding.channels and finding.rule != "non-finite" else None,
        }
    over_steps = finding.step is not None and finding.rule not in ("saturated", "input-scale", "precision")
    magnitudes = finding.rule in ("vanishing-gradient", "exploding-gradient", "precision")
    return "histograms", {
        **place,
        "view": "Over steps" if over_steps else None,
        "magnitudes": 1 if magnitudes else None,
    }


def _card(view: View, cause: Finding, effects: Sequence[Finding], advise: bool) -> None:
    page, place = _proof(view, cause)
    with st.container(border=True, gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            st.markdown(f"{_BADGES[cause.severity]} {sentence(cause.message)}", width="stretch")
            link(page, "Show", ":material/arrow_forward:", **place)
            with st.popover(":material/link:", type="tertiary", help="Copy a link to this"):
                st.code(shell.link_to(page, {**params.shared(), **place}), None, wrap_lines=True)
        st.caption(f"**{cause.rule}**" + (f" · {cause.advice}" if advise else ""))
        errors = sum(effect.severity == "error" for effect in effects)  # They come first, and aren't folded away.
        if errors:
            _listed(view, effects[:errors])
        if effects[errors:]:
            with st.expander(plural(len(effects) - errors, "effect"), type="compact"):
                _listed(view, effects[errors:])


def _listed(view: View, findings: Sequence[Finding]) -> None:
    lines = []
    for finding in findings[:_MOST_LISTED]:
        page, place = _proof(view, finding)
        address = shell.link_to(page, {**params.shared(), **place})
        lines.append(f"{_BADGES[finding.severity]} {sentence(finding.message)} [Show](<{address}>)")
    if len(findings) > _MOST_LISTED:
        lines.append(f"And {len(findings) - _MOST_LISTED:,} more, which `tensorloupe check --json` lists.")
    st.markdown("\n\n".join(lines))
