"""Writes that leave either the old file or the whole new one, whenever the process dies."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from selftaught.errors import Damaged, writing

PARTIAL = ".partial-"
SEAL = "checksum"


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a hidden path to write to, which becomes `path` if the block ends well. The old file moves to `keep_as`."""
    partial = path.with_name(PARTIAL + path.name)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # a killed process left it; or it is a link, in a folder from elsewhere
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if keep_as and path.exists():
                path.replace(keep_as)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Write `content` as indented JSON, whole or not at all."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def write_sealed(path: Path, record: dict[str, Any]) -> None:
    """Write `record` as JSON with a checksum, since a file with a changed digit is still JSON."""
    write_json(path, record | {SEAL: _checksum(record)})


def read_sealed(path: Path, remedy: str = "Restore it from a copy.") -> dict[str, Any]:
    """Read what `write_sealed` wrote, or raise `Damaged` with `remedy` in its message.

    A record without a checksum passes, because the finished runs of 0.1 have none.
    """
    try:
        record = json.loads(path.read_bytes())
        seal = record.pop(SEAL, None)
        if seal in (None, _checksum(record)):
            return record
    except (FileNotFoundError, ValueError, AttributeError, TypeError):
        pass
    raise Damaged(f"{path} is {'damaged' if path.exists() else 'missing'}. {remedy}")


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(record: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(record).encode()):08x}"
