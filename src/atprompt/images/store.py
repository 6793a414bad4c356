"""The feature store: image features on disk, shared by every run that asks for the same views."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash

from atprompt.errors import UserError
from atprompt.files import cache_folder, write

DEFAULT_LIMIT_GB = 10
CHECKSUM = 8  # bytes at the start of an entry


class Store:
    """One file per entry, renamed into place, so that runs share it without locks. The least recently used go first."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.room = 0  # bytes that may be written before the folder is measured again
        self.warned = False

    def _path(self, key: bytes) -> Path:
        name = xxhash.xxh3_128_hexdigest(key)
        return self.folder / name[:2] / f"{name}.features"

    def get(self, key: bytes) -> bytes | None:
        """The entry, unless it is absent or damaged."""
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        value = content[CHECKSUM:]
        return value if content[:CHECKSUM] == xxhash.xxh3_64_digest(key + value) else None

    def put(self, key: bytes, value: bytes) -> None:
        """Keep an entry if there is room. A full disk costs a later run time, never this one its result."""
        size = CHECKSUM + len(value)
        if size > self.limit:
            return
        try:
            if size > self.room:
                self._make_room(max(size, self.limit // 20))
            write(self._path(key), xxhash.xxh3_64_digest(key + value) + value, durable=False)
            self.room -= size
        except OSError as error:
            if not self.warned:
                print(f"Features are not being stored in {self.folder}: {error.strerror}.", file=sys.stderr)
            self.warned = True

    def entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob("??/*.features*"):
            with suppress(FileNotFoundError):  # another run evicted it
                yield path, path.stat()

    def _make_room(self, wanted: int) -> None:
        entries = sorted(self.entries(), key=lambda entry: -entry[1].st_mtime_ns)
        excess = sum(stat.st_size for _, stat in entries) + wanted - self.limit
        while excess > 0 and entries:
            path, stat = entries.pop()
            path.unlink(missing_ok=True)
            excess -= stat.st_size
        self.room = wanted

    def clear(self) -> None:
        for path, _ in self.entries():
            path.unlink(missing_ok=True)


def open_store() -> Store:
    setting = os.environ.get("ATPROMPT_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        limit = int(float(setting) * 1e9)
    except ValueError, OverflowError:
        raise UserError(f"ATPROMPT_CACHE_GB is {setting!r}. Set it to a number of gigabytes, such as 10.") from None
    return _open(cache_folder() / "features", limit)


_open = cache(Store)
