"""This module manages the cache: the folder that holds decoded images, and the cap on its size."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from selftaught.atomic import PARTIAL
from selftaught.console import say
from selftaught.settings import convert

CAP_GB = 100
LOCK = "lock"


def cache_folder() -> Path:
    """Return the folder that `SELFTAUGHT_CACHE` names, or else the user's usual cache folder."""
    return Path(os.environ.get("SELFTAUGHT_CACHE") or user_cache_path("selftaught"))


def cap() -> float:
    """Return the most bytes that the cache may hold."""
    return 1e9 * convert("SELFTAUGHT_CACHE_GB", os.environ.get("SELFTAUGHT_CACHE_GB") or CAP_GB, float)


def root_for(version: int, stamp: str) -> Path:
    """Return the cache's folder for the set of images that `stamp` identifies."""
    return cache_folder() / f"{version}-{hashlib.sha256(stamp.encode()).hexdigest()[:24]}"


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Hold the folder of one set of images for this process alone, and wait if another process has it."""
    root.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds copies of the user's images
    lock = FileLock(root / LOCK)
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        say("Waiting for another command, which is decoding the same images.")
        held = lock.acquire()
    with held:
        os.utime(root)  # for the cap
        yield


def stores() -> dict[Path, int]:
    """Return the bytes in each image set's folder, the least recently used first.

    Other files are not ours to delete.
    """
    ours = [path for path in cache_folder().glob("*-*") if re.fullmatch(r"\d+-[0-9a-f]{24}", path.name)]
    return {root: _size(root) for root in sorted(ours, key=os.path.getmtime)}


def _size(root: Path) -> int:
    try:
        return sum(path.stat().st_size for path in root.glob("*/*"))
    except FileNotFoundError:  # another command is building or deleting it
        return 0


def shrink_to(most: float) -> int:
    """Delete the least recently used stores, except those being built, and return the bytes freed.

    A run that has one mapped keeps reading it. One whose building was killed goes in any case.
    """
    sizes = stores()
    freed = 0
    for root, size in sizes.items():
        over = sum(sizes.values()) - freed > most
        if size and (over or _unfinished(root)):
            with suppress(Timeout), FileLock(root / LOCK).acquire(timeout=0):
                for folder in [path for path in root.iterdir() if path.is_dir()] if over else _unfinished(root):
                    shutil.rmtree(folder, ignore_errors=True)
                freed += size - _size(root)
    return freed


def _unfinished(root: Path) -> list[Path]:
    return [path.parent for path in root.glob(f"*/{PARTIAL}*")]
