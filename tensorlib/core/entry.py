"""What a source lists: tensors, and what it had to leave out."""

from dataclasses import dataclass, field

from tensorlib.core.data import Data, Saved
from tensorlib.core.meaning import AxisKind, Layout, Role, Subrole


@dataclass(slots=True)
class Entry:
    """A tensor as a source lists it, with whatever the source knows about it."""

    name: str  # Empty for a file's lone array.
    content: Data | Saved
    role: Role | None = None
    layout: Layout | None = None
    label: str = ""  # A more readable name.
    module: str = ""  # The type of the layer it belongs to.
    note: str = ""  # What was assumed or converted in reading it.
    step: int | None = None  # Only where a file holds several steps.
    collections: tuple[str, ...] = ()
    owner: str = ""  # The model's class, where the source puts it before the names of parameters.
    axes: tuple[AxisKind, ...] | None = None
    subrole: Subrole | None = None
    layer: str = ""  # The name of its layer, where the source says so and the tensor's own name may not.
    position: int | None = None  # Its place in the order of computation, where the source knows that.
    labels: str = ""  # The file that labels its rows.


@dataclass(frozen=True, slots=True)
class Skipped:
    """Something that could not be read."""

    path: str
    reason: str
    cut_at: float | None = field(default=None, repr=False)  # When a file that ends early was last written.
    is_damaged: bool = field(default=False, repr=False)  # Otherwise it may be sound, and of a kind that isn't read.
