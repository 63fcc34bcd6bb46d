"""The commands that write files."""

from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tensorlib import embeddings, health, indexing
from tensorlib.cli.analyse import chosen, vocabulary
from tensorlib.cli.output import as_json, print_json, progress_bar, say, warn, warn_of
from tensorlib.export import arrays, board, files, pictures, report, tables
from tensorlib.export.files import Output
from tensorlib.health.thresholds import Thresholds
from tensorlib.model import Progress, Skipped, TensorlibError
from tensorlib.reduce import bins
from tensorlib.run import Run
from tensorlib.sources import open_run
from tensorlib.text import plural

FORMATS = ("png", "grid", "triplets", "csv", "npy", "html", "tensorboard", "projector")


def export(options: Namespace) -> int:
    if (options.dtype and options.format != "npy") or (not options.dtype and (options.scale != 1 or options.clip)):
        raise TensorlibError("--scale and --clip go with --dtype, and that with --format npy. Add them.")
    bins.checked(options.bins)
    run, folder = open_run(options.path), Path(options.out).expanduser()
    warnings: list[str] = []
    failed: list[Skipped] = []
    with progress_bar("Exporting") as progress:
        outputs = list(_outputs(run, options, warnings, failed, progress))
        unwritten = files.write(outputs, folder, options.overwrite, progress)
    skipped, written = run.skipped_so_far() + failed + unwritten, len(outputs) - len(unwritten)
    for warning in warnings:
        warn(warning)
    warn_of(skipped)
    if options.json:
        print_json({"written": written, "skipped": as_json(skipped)})
    else:
        say(f"Wrote {plural(written, 'file')} to {folder}")
    return 2 if not written or (unwritten and options.dtype) else 0


def _outputs(
    run: Run, options: Namespace, warnings: list[str], failed: list[Skipped], progress: Progress
) -> Iterable[Output]:
    tensors = chosen(run, options)
    latest = list({tensor.name: tensor for tensor in tensors}.values())
    match options.format:
        case "png" if options.per_channel is None:
            return pictures.histograms(run, tensors, options.bins, options.log)
        case "png":
            return pictures.channel_histograms(run, tensors, options.per_channel, options.bins, options.log)
        case "grid":
            return pictures.grids(run, [tensor for tensor in tensors if not tensor.is_scalar], options.sample)
        case "triplets":
            return pictures.triplet_pictures(run, tensors)
        case "csv":
            rows, unread = tables.statistics(tensors, options.per_channel, progress)
            failed += unread
            return [files.of_bytes("statistics.csv", partial(tables.as_csv, rows))] if rows else []
        case "npy":
            path, how = files.namer(run), (options.dtype, options.scale, options.clip, warnings)
            return [Output(f"{path(tensor)}.npy", partial(arrays.write, tensor, *how)) for tensor in tensors]
        case "html":
            return [
                files.of_bytes(
                    "report.html", lambda: report.html(run, health.examine(run, Thresholds(), (), progress), latest)
                )
            ]
        case "tensorboard":
            return board.image_summaries(run, tensors)
    matrices = embeddings.candidates(latest)
    matrices = matrices if options.match else matrices[:1]
    return board.projector([(tensor, vocabulary(run, tensor, options.vocab)) for tensor in matrices])


def index(options: Namespace) -> int:
    with progress_bar("Indexing") as progress:
        done = indexing.index(open_run(options.path), options.scheduler, progress)
    warn_of(done.skipped)
    if options.json:
        print_json({"computed": done.computed, "already_stored": done.already_there, "skipped": as_json(done.skipped)})
    else:
        say(f"Computed {plural(done.computed, 'tensor')}; {done.already_there:,} were stored already.")
    return 2 if done.skipped and not done.computed + done.already_there else 0
