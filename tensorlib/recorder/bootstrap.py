"""Runs a script as Python would, and starts recording when it imports torch.

This file is run by its path, and imports only the standard library. So whatever the script sets before it imports
NumPy or torch, such as the number of threads, takes effect as it does without us.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, TracebackType


class _AfterTorch(importlib.abc.MetaPathFinder):
    def __init__(self, start: Callable[[], None]) -> None:
        self._start = start
        self._is_asking = False
        self.has_started = False

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._is_asking or self.has_started:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                execute(module)
                if not self.has_started:
                    self.has_started = True
                    self._start()

            spec.loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in ("runpy", "tensorloupe_bootstrap"):
        traceback = traceback.tb_next
    return traceback


def main(folder: str, every: str, kind: str, target: str, arguments: Sequence[str]) -> None:
    package_folder = str(Path(__file__).parents[2])

    def start() -> None:
        sys.path.append(package_folder)  # In a checkout, the package may not be installed.
        try:
            from tensorlib.recorder import script

            script.start(folder, int(every))
        except Exception as error:  # Whatever it is, the script runs on.
            print(f"tensorloupe: Nothing is recorded: {type(error).__name__}: {error}", file=sys.stderr)
        finally:
            sys.path.remove(package_folder)

    sys.meta_path.insert(0, finder := _AfterTorch(start))
    sys.argv = [target, *arguments]
    try:
        if kind == "module":
            sys.path.insert(0, os.getcwd())  # noqa: PTH109
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(target).resolve().parent))
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        sys.excepthook(type(error), error.with_traceback(_without_our_frames(error.__traceback__)), error.__traceback__)
        sys.exit(1)
    finally:
        if not finder.has_started:
            print("tensorloupe: The script never imported torch, so nothing was recorded.", file=sys.stderr)


if __name__ == "__main__":
    __name__ = "tensorloupe_bootstrap"
    main(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4], sys.argv[5:])
