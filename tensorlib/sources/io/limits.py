"""What we refuse to read. All are far above real files, and are checked before anything is allocated."""

from tensorlib.core.errors import SourceError

HEADER_BYTES = 100 * 2**20
NPY_HEADER_BYTES = 2**20
PICKLE_OPERATIONS = 20_000_000
NESTING = 100
ARCHIVE_NESTING = 3
TENSORS_PER_FILE = 1_000_000
FILES = 2_000_000
RANK = 64
DECOMPRESSED_BYTES = 64 * 2**30
IN_MEMORY_BYTES = 8 * 2**30  # A tensor that can only be rebuilt whole: sparse, expanded, sliced or an image.
UNPACKED_BYTES = 2 * 2**30  # A file that is compressed whole, or a table in text, is held in memory.


def check(file: str, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise SourceError(
            f"{file} is past the limit on {what}: {amount:,}, where at most {limit:,} is read. "
            "Save it in smaller parts, or copy it again if it shouldn't be so large."
        )
