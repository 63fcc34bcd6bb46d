"""The commands that write files."""

from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tensorlib.analysis import indexing, tabulation
from tensorlib.analysis.embeddings import matrices
from tensorlib.cli.neighbours import vocabulary_of
from tensorlib.cli.output import as_json, print_json, progress_bar, say, warn, warn_of
from tensorlib.cli.selecting import chosen, run_at, selection_of
from tensorlib.core.data import Progress
from tensorlib.core.entry import Skipped
from tensorlib.core.errors import TensorlibError
from tensorlib.core.selection import Selection
from tensorlib.core.text import plural
from tensorlib.export import npy_files, outputs, png_files, report, tensorboard_files
from tensorlib.export.npy_files import EXPORT_DTYPES
from tensorlib.export.outputs import Output
from tensorlib.figures import catalogue
from tensorlib.figures.render import plain_text
from tensorlib.health import checking
from tensorlib.reduce import bins

FORMATS = ("png", *catalogue.KINDS, "triplets", "csv", "npy", "html", "tensorboard", "projector")


def export(options: Namespace) -> int:
    # Without --shape, --dtype is the type to convert to. With it, that is the type of a raw dump.
    options.converted = options.dtype if options.shape is None else None
    options.dtype = None if options.converted else options.dtype
    if options.converted and options.converted not in EXPORT_DTYPES:
        raise TensorlibError(
            f"Tensors can't be converted to {options.converted}. Choose from {', '.join(EXPORT_DTYPES)}."
        )
    if (options.converted and options.format != "npy") or (
        not options.converted and (options.scale != 1 or options.clip)
    ):
        raise TensorlibError(
            "--scale and --clip go with --dtype, and that with --format npy. Add them, or add --shape for a raw dump."
        )
    bins.checked(options.bins)
    selection = selection_of(options, as_stored=options.format in ("csv", "npy"))
    folder = Path(options.out).expanduser()
    warnings: list[str] = []
    failed: list[Skipped] = []
    with progress_bar("Exporting") as progress:
        planned = list(_outputs(selection, options, warnings, failed, progress))
        unwritten = outputs.write(planned, folder, options.overwrite, progress)
    skipped, written = selection.run.skipped_so_far() + failed + unwritten, len(planned) - len(unwritten)
    for warning in warnings:
        warn(warning)
    warn_of(skipped)
    if options.json:
        print_json({"written": written, "skipped": as_json(skipped)})
    else:
        say(f"Wrote {plural(written, 'file')} to {folder}")
    return 2 if not written or (unwritten and options.converted) else 0


def _outputs(
    selection: Selection, options: Namespace, warnings: list[str], failed: list[Skipped], progress: Progress
) -> Iterable[Output]:
    run, is_of_curves = selection.run, options.format in ("curves", "html")
    tensors = run.tensors(selection.match, selection.step, selection.mode, selection.worker) if is_of_curves else []
    tensors = tensors or ([] if is_of_curves and run.logged_names() else chosen(selection))
    latest = list({tensor.name: tensor for tensor in tensors}.values())
    match options.format:
        case "png" | "histogram" if options.per_channel is None:
            return png_files.histograms(run, tensors, options.bins, options.log)
        case "png" | "histogram":
            return png_files.channel_histograms(run, tensors, options.per_channel, options.bins, options.log)
        case "grid":
            return png_files.grids(selection, [tensor for tensor in tensors if not tensor.is_scalar], options.sample)
        case kind if kind in catalogue.KINDS:
            return png_files.of_kind(selection, kind, tensors)
        case "triplets":
            return png_files.triplet_pictures(run, tensors)
        case "csv":
            rows, unread = tabulation.statistics(tensors, options.per_channel, progress)
            failed += unread
            return [outputs.of_bytes("statistics.csv", partial(plain_text.as_csv, rows))] if rows else []
        case "npy":
            path, conversion = outputs.namer(run), (options.converted, options.scale, options.clip, warnings)
            return [Output(f"{path(tensor)}.npy", partial(npy_files.write, tensor, *conversion)) for tensor in tensors]
        case "html":
            health = checking.examine(run, selection.thresholds, selection.muted, progress)
            return [outputs.of_bytes("report.html", partial(report.html, selection, health, latest))]
        case "tensorboard":
            return tensorboard_files.image_summaries(run, tensors)
    candidates = matrices.candidates(latest)
    embedded = candidates if options.match else candidates[:1]
    return tensorboard_files.projector([(tensor, vocabulary_of(run, tensor, options.vocab)) for tensor in embedded])


def index(options: Namespace) -> int:
    with progress_bar("Indexing") as progress:
        done = indexing.index(run_at(options.path, options), options.scheduler, progress)
    warn_of(done.skipped)
    if options.json:
        print_json({"computed": done.computed, "already_stored": done.already_there, "skipped": as_json(done.skipped)})
    else:
        say(f"Computed {plural(done.computed, 'tensor')}; {done.already_there:,} were stored already.")
    return 2 if done.skipped and not done.computed + done.already_there else 0
