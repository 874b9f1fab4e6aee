"""The folder that holds the stores, and its cap."""

import os
import re
import shutil
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from selftaught.settings import convert

CAP_GB = 100
LOCK = "lock"


def cache_folder() -> Path:
    return Path(os.environ.get("SELFTAUGHT_CACHE") or user_cache_path("selftaught"))


def cap() -> float:
    return 1e9 * convert("SELFTAUGHT_CACHE_GB", os.environ.get("SELFTAUGHT_CACHE_GB") or CAP_GB, float)


def stores() -> dict[Path, int]:
    """Each set of images' folder and its bytes, the least recently used first. Nothing else there is ours to delete."""
    ours = [path for path in cache_folder().glob("*-*") if re.fullmatch(r"\d+-[0-9a-f]{24}", path.name)]
    return {root: _size(root) for root in sorted(ours, key=os.path.getmtime)}


def _size(root: Path) -> int:
    try:
        return sum(path.stat().st_size for path in root.glob("*/*"))
    except FileNotFoundError:  # another command is building or deleting it
        return 0


def shrink_to(most: float) -> int:
    """Delete the least recently used stores, except those being built, and return the bytes freed.

    A run that has one mapped keeps reading it.
    """
    sizes, freed = stores(), 0
    for root, size in sizes.items():
        if sum(sizes.values()) - freed <= most:
            break
        try:
            with FileLock(root / LOCK).acquire(timeout=0):
                for folder in [path for path in root.iterdir() if path.is_dir()]:
                    shutil.rmtree(folder, ignore_errors=True)
                freed += size
        except Timeout:
            continue
    return freed
