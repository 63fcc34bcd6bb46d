"""Lets a result show itself in a notebook."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas


def _views() -> ModuleType:
    """They draw on every layer above this one, and so are looked up only when a user asks for one."""
    return importlib.import_module("tensorlib.notebook.displays")


class Displayed:
    __slots__ = ()

    def to_frame(self) -> "pandas.DataFrame":
        """Everything as rows."""
        import pandas

        return pandas.DataFrame(_views().rows_of(self), columns=_views().columns_of(self))

    def _as_text(self) -> str:
        return str(_views().text_of(self))

    def _repr_html_(self) -> str:
        return str(_views().html_of(self))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))
