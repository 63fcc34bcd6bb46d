"""Where the rules draw their lines."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from tensorlib.model import TensorlibError


@dataclass(frozen=True)
class Thresholds:
    dead_weight: float = 1e-40
    dead_weight_ratio: float = 1e-3
    dead_layer_share: float = 0.25
    dead_variance: float = 1e-5
    active_share: float = 0.01
    dead_units_share: float = 0.5
    saturation_margin: float = 0.01
    saturated_share: float = 0.5
    vanishing_gradient: float = 1e-7
    vanishing_ratio: float = 1e-4
    exploding_growth: float = 1000
    frozen_steps: float = 3
    update_ratio_high: float = 10
    update_ratio_low: float = 1e-8
    diverged_growth: float = 10
    stalled_fall: float = 0.05
    overfit_rise: float = 0.2
    input_scale_high: float = 20
    input_scale_low: float = 1e-3
    flushed_share: float = 0.25
    outlier_ratio: float = 8
    outlier_loss_db: float = 6
    low_rank_share: float = 0.25
    duplicate_cosine: float = 0.999

    @classmethod
    def of(cls, changed: Mapping[str, float | str]) -> "Thresholds":
        known = [field.name for field in fields(cls)]
        values = {}
        for name, value in changed.items():
            if name not in known:
                raise TensorlibError(f"There is no threshold {name!r}. Choose from {', '.join(known)}.")
            try:
                values[name] = float(value)
                if not 0 <= values[name] < float("inf"):
                    raise ValueError
            except (TypeError, ValueError):
                raise TensorlibError(f"The threshold {name} is {value!r}. Give a number, zero or more.") from None
        return cls(**values)
