"""The figure that proves a finding."""

from dataclasses import replace

from tensorlib.analysis.weights import measures
from tensorlib.core.selection import Selection, Thresholds
from tensorlib.core.tensor import Tensor
from tensorlib.figures import of_channels, of_layers, of_tiles, of_values
from tensorlib.figures.kinds import Figure, TileGrid
from tensorlib.health import checking
from tensorlib.health.finding import Finding
from tensorlib.health.proofs import Proof
from tensorlib.reduce import series, tiles
from tensorlib.reduce.series import DEFAULT_BINS, Binning
from tensorlib.semantics.axes import channel_axis


def proving(selection: Selection, finding: Finding) -> Figure:
    """The same figure that the finding's link opens in the app."""
    proof, tensor = checking.proof_of(selection.run, finding), checking.subject_of(selection.run, finding)
    where = replace(selection, mode=finding.mode, worker=finding.worker)
    binning = Binning(DEFAULT_BINS, proof.magnitudes)
    match proof.figure:
        case "histogram":
            return of_values.histogram(tensor, binning)
        case "over-steps" if tensor.is_scalar:
            return of_values.curves(where, [tensor.name])[0]
        case "over-steps":
            sketches = series.sketched(where.history(tensor.name), binning, True)
            return of_values.ridges(tensor, sketches, binning) or of_values.bands(tensor, sketches, binning)
        case "channels":
            axis, each = channel_axis(tensor), of_channels.PER_GALLERY
            order = of_channels.leading_first(range(tensor.shape[axis]), proof.leading, each)
            return of_channels.gallery(tensor, axis, order[:each], binning)
        case "grid":
            return _grid(tensor, proof, selection.thresholds)
        case "updates":
            return of_layers.updates(where.history(tensor.name))
        case "singular-values":
            return of_layers.singular_values(tensor, measures.spectrum(tensor, channel_axis(tensor)))


def _grid(tensor: Tensor, proof: Proof, limits: Thresholds) -> TileGrid:
    part, holding = of_tiles.holding(tensor, proof.index)
    arrangement = tiles.arrangement_of(tensor)
    each = tiles.tiles_per_page(tensor.shape, arrangement)
    order = of_channels.leading_first(range(of_tiles.tile_count(tensor, arrangement)), proof.leading or holding, each)
    return of_tiles.grid(tensor, part, order[:each], of_tiles.scale_of([tensor]), limits)
