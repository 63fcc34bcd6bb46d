"""Keeps the few lines around each line that a finding may cite, the commit, and the libraries' versions."""

import linecache
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from itertools import islice
from pathlib import Path

from tensorlib.core.credentials import code_without_credentials
from tensorlib.core.facts import NO_FACTS, Excerpt, Facts
from tensorlib.recorder import events
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.pytorch import source_lines

_AROUND, _LONGEST_LINE, _MOST_EXCERPTS = 2, 200, 200
_SHARE_OF_MAX_BYTES, _EXCERPT_BYTES = 0.02, 400
_LIBRARIES = (
    "torch numpy torchvision transformers peft trl accelerate datasets lightning timm deepspeed diffusers".split()
)


class Code(Observer):
    activity = "Copying the script's lines"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen = self._kept = 0
        self._has_environment = False

    def on_step_ended(self, event: events.StepEnded) -> None:
        if not self._has_environment:
            self._has_environment = True
            self.writer.write_settings({"environment": _environment(*sorted(sys.modules.keys() & set(_LIBRARIES)))})
            # The line that cuts texts has run long before the first step, so it is looked for in the source.
            files = (file for file, _ in source_lines.stack())
            if self.context.special_tokens and (limits := source_lines.length_limits(files)):
                self.report(lambda: Facts(length_limits=limits))
        self._report()

    def on_training_ending(self, event: events.TrainingEnding) -> None:
        self._report()

    def _report(self) -> None:
        # The other observers' reports cite lines too, and are made before this one.
        self.report(self._new_excerpts)

    def _new_excerpts(self) -> Facts:
        if len(source_lines.cited) == self._seen:
            return NO_FACTS
        cited = list(islice(source_lines.cited.copy().items(), self._seen, None))
        room = int(min(_MOST_EXCERPTS, self.writer.space.bound() * _SHARE_OF_MAX_BYTES / _EXCERPT_BYTES)) - self._kept
        excerpts = {source: excerpt for source, line in cited[: max(room, 0)] if line and (excerpt := _excerpt(*line))}
        self._seen, self._kept = self._seen + len(cited), self._kept + len(excerpts)
        return Facts(code=excerpts) if excerpts else NO_FACTS


def _excerpt(file: str, number: int) -> Excerpt | None:
    first = max(number - _AROUND, 1)
    lines = linecache.getlines(file)[first - 1 : number + _AROUND]
    return (
        Excerpt(first, [code_without_credentials(line.rstrip()[:2000])[:_LONGEST_LINE] for line in lines])
        if lines
        else None
    )


@cache
def _environment(*libraries: str) -> dict[str, object]:
    versions = {"python": platform.python_version()}
    for name in libraries:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    environment: dict[str, object] = {"versions": versions}
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folder = Path(script).parent if script and source_lines.is_the_users(script) else Path()
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(folder), "rev-parse", "HEAD"]
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5, check=True
        )
        environment["commit"] = answer.stdout.strip()
    return environment
