"""One HTML file with the findings, the pictures behind them and the table. It needs no network and runs no script."""

import base64
from collections.abc import Sequence
from html import escape

from tensorlib.export import pictures, tables
from tensorlib.health import Report
from tensorlib.health.ranking import folded
from tensorlib.imaging import raster
from tensorlib.model import Finding, Role, TensorlibError
from tensorlib.run import Run, evenly
from tensorlib.tensors import Tensor
from tensorlib.text import number, plural, shape_text

MOST_PICTURES = 12
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #1f2430 }
h1, h2 { font-weight: 600; overflow-wrap: anywhere } small, summary { color: #5b6270 }
article { border-left: 4px solid #0072b2; padding: .25rem 1rem; margin: 1rem 0; background: #f5f7fa }
.error { border-color: #c2410c } .warning { border-color: #e69f00 }
img { width: 34rem; max-width: 100%; vertical-align: top }
table { border-collapse: collapse; font-size: 13px; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e3e6eb; text-align: right }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere } .broken { background: #ffe4d6 }
"""


def html(run: Run, report: Report, tensors: Sequence[Tensor]) -> bytes:
    """The table and the last pictures are of the given tensors."""
    families = folded(report.findings)
    findings = [_finding(run, cause, effects, at < MOST_PICTURES) for at, (cause, effects) in enumerate(families)]
    unchecked = "".join(f"<li>{escape(rule)} {escape(why)}</li>" for rule, why in report.unchecked.items())
    skipped = "".join(f"<li>{escape(item.reason)}</li>" for item in report.skipped[:100])
    shown = [t for t in tensors if t.role is Role.WEIGHT and len(t.shape) > 1] or [
        t for t in tensors if not t.is_scalar
    ]
    page = f"""<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Tensorloupe: {escape(run.location)}</title><style>{_STYLE}</style>
<h1>{escape(run.location)}</h1><h2>Findings</h2>{"".join(findings) or "<p>Nothing wrong was found.</p>"}
<details><summary>What was checked</summary><p>{escape(", ".join(report.checked))}</p><ul>{unchecked}</ul></details>
{f"<h2>Could not be read</h2><ul>{skipped}</ul>" if skipped else ""}
{_losses(run)}<h2>Histograms</h2>{"".join(_picture(tensor) for tensor in evenly(shown, 6))}
<h2>Tensors</h2>{_table(tensors)}</html>"""
    return page.encode("utf-8", "xmlcharrefreplace")


def _finding(run: Run, cause: Finding, effects: list[Finding], with_picture: bool) -> str:
    items = "".join(f"<li>{escape(effect.message)}</li>" for effect in effects)
    folded_effects = (
        f"<details><summary>{plural(len(effects), 'effect')}</summary><ul>{items}</ul></details>" if effects else ""
    )
    tensor = run.tensor(cause.name, cause.step, cause.mode, cause.worker)
    picture = _picture(tensor, as_grid=bool(cause.channels)) if with_picture and not tensor.is_scalar else ""
    return (
        f'<article class="{cause.severity}"><p><b>{cause.severity.title()} · {cause.rule}</b>'
        f"<br>{escape(cause.message)}"
        f"<br><small>{escape(cause.advice)}</small></p>{folded_effects}{picture}</article>"
    )


def _image(content: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(content).decode()}">'


def _picture(tensor: Tensor, as_grid: bool = False) -> str:
    try:
        return _image(pictures.grid(tensor) if as_grid else pictures.histogram(tensor, 50, log=False), tensor.label)
    except TensorlibError as error:
        return f"<p><small>{escape(str(error))}</small></p>"


def _losses(run: Run) -> str:
    curves = tables.curves(run, [t.name for t in run.as_of(None) if t.role is Role.LOSS and t.is_scalar][:4], None)
    charts = [
        _image(raster.curve(f"{name} ({mode})" if mode else name, steps, values), name)
        for (name, mode), (steps, values) in curves.items()
    ]
    return f"<h2>Loss</h2>{''.join(charts)}" if charts else ""


def _table(tensors: Sequence[Tensor]) -> str:
    columns = ("name", "step", "shape", "dtype", "role", *tables.COUNTS, *tables.FIGURES)
    lines = ["".join(f"<th>{column}</th>" for column in columns)]
    for row in tables.statistics(tensors)[0]:
        cells = [
            shape_text(row[key]) if key == "shape" else row[key] if isinstance(row[key], str) else number(row[key])
            for key in columns
        ]
        kind = ' class="broken"' if row["nan"] or row["posinf"] or row["neginf"] else ""
        lines.append("".join(f"<td{kind}>{escape(cell)}</td>" for cell in cells))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
