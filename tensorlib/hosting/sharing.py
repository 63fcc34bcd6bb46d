"""Saves an upload where other visitors can open it."""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from tensorlib.core.errors import TensorlibError

MOST_BYTES = 20 * 2**30


def share(folder: Path, files: Mapping[str, bytes]) -> str:
    """Gives the location of the copy. The names come from a browser, so none may lead out of it."""
    target = folder / secrets.token_hex(8)
    for name in files:
        if "\0" in name or not (target / name).resolve().parent.is_relative_to(target):
            raise TensorlibError(f"{name} is no name that a file can be shared under. Rename it.")
    try:
        used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if used + sum(map(len, files.values())) > MOST_BYTES:
            raise TensorlibError(
                f"The folder for shared uploads is full, at {MOST_BYTES >> 30} GiB. Ask the host to clear it."
            )
        for name, content in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)
    except OSError as error:
        shutil.rmtree(target, ignore_errors=True)
        raise TensorlibError(
            f"The upload can't be saved: {error.strerror}. Ask the host to check its folder."
        ) from error
    return str(target / next(iter(files)) if len(files) == 1 else target)
