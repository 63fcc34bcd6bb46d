"""Object storage, through fsspec, with ranged reads and the user's usual credentials."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorlib.core.errors import SourceError, require
from tensorlib.sources.io import limits
from tensorlib.sources.io.blobs import Blob, Fill
from tensorlib.sources.io.trees import Permit, Tree, is_hidden

_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "mtime", "updated", "last_modified")


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise SourceError(f"{url} was not found: {error}. Check the bucket and the key.") from error
    except Exception as error:
        if isinstance(error, PermissionError) or "credential" in str(error).lower():
            raise SourceError(
                f"Access to {url} was refused: {error}. Check your credentials and their rights."
            ) from error
        raise SourceError(
            f"{url} could not be fetched: {error or type(error).__name__}. Check the connection and try again."
        ) from error


def _stamp(url: str, details: dict[str, Any]) -> str:
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return f"{url}:{details['size']}:{version}"


class RemoteBlob(Blob):
    slow = True

    def __init__(self, url: str, filesystem: Any, details: dict[str, Any]) -> None:
        if details.get("size") is None:
            raise SourceError(f"The server of {url} gives no size, so it can't be read in parts. Download it.")
        super().__init__(url, details["size"], _stamp(url, details))
        self.durable = not self.stamp.endswith(":")
        self._filesystem, self._key = filesystem, details["name"]

    def changed(self) -> bool:
        with _explained(self.name):
            try:
                return _stamp(self.name, self._filesystem.info(self._key)) != self.stamp
            except FileNotFoundError:
                return True

    @contextmanager
    def open(self) -> Iterator[Fill]:
        def fill(offset: int, buffer: memoryview) -> None:
            with _explained(self.name):
                fetched = self._filesystem.cat_file(self._key, start=offset, end=offset + len(buffer))
            if len(fetched) != len(buffer):
                raise SourceError(
                    f"{self.name} gave {len(fetched):,} bytes where {len(buffer):,} were asked for: it was changed, "
                    "or its server can't send parts of a file. Open it again, or download it."
                )
            buffer[:] = fetched

        yield fill
        if self.changed():
            raise self.rewritten()


class RemoteTree(Tree):
    remote = True

    def __init__(self, url: str, permit: Permit | None = None) -> None:
        import fsspec

        url = url.rstrip("/")
        if url.startswith(("s3://", "s3a://")):
            require("s3fs", "s3", f"Reading {url}")
        try:
            self._filesystem, self._root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **_options(url))
        except (ImportError, ValueError) as error:
            raise SourceError(f"{url} can't be opened: {error}. Install fsspec's package for it.") from error
        with _explained(url):
            if self._filesystem.info(self._root)["type"] == "file":
                url = url.rpartition("/")[0]
                self._root, _, self.only = self._root.rpartition("/")
        super().__init__(url)
        self._permit = permit
        self._details: dict[str, dict[str, Any]] = {}

    def _list(self) -> list[str]:
        with _explained(self.location):
            found = self._filesystem.find(self._root, detail=True, maxdepth=1 if self.only else None)
        limits.check(self.location, "files in a run", len(found), limits.FILES)
        self._details = {key[len(self._root) :].lstrip("/"): details for key, details in found.items()}
        return sorted(path for path in self._details if path and not any(map(is_hidden, path.split("/"))))

    def changed(self) -> bool:
        if self.only:
            return super().changed()
        # One listing tells all, where asking each object would take a request apiece.
        return self._list() != self.paths or any(
            _stamp(blob.name, self._details[path]) != blob.stamp for path, blob in list(self._blobs.items())
        )

    def _find(self, path: str) -> Blob | None:
        url = self.name_of(path)
        if self._permit and not self._permit(url):
            return None
        with _explained(url):
            try:
                details = self._details.get(path) or self._filesystem.info(f"{self._root}/{path}")
            except FileNotFoundError:
                return None
        return RemoteBlob(url, self._filesystem, details)


def _options(url: str) -> dict[str, bool]:
    # A cached listing would hide new steps and rewritten files.
    return {} if url.startswith(("http://", "https://")) else {"use_listings_cache": False}
