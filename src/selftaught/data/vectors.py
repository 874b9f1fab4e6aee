"""The feature cache: vectors by what computed them and by the content of their image, shared by all commands.

Each kind of vector has an SQLite file, which is memory-mapped, survives a kill, and counts towards the cache's cap.
"""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np

from selftaught.data.cache import cap, root_for, shrink_to
from selftaught.data.store import VERSION


class VectorCache:
    """The cached vectors whose columns are these blocks, each with its key and its width.

    A key must change with anything but the image that the numbers depend on. A cache that cannot be used is passed
    over, since the numbers can always be computed again.
    """

    def __init__(self, blocks: dict[str, int]) -> None:
        self.blocks = blocks
        self.ends = np.cumsum(list(blocks.values()))

    def fill(self, vectors: np.ndarray, images: Sequence[str]) -> np.ndarray:
        """Copy into `vectors` the rows of those images, named by digest, that are cached. Return which they are."""
        found = np.zeros((len(self.blocks), len(images)), bool)
        for has, (key, width), end in zip(found, self.blocks.items(), self.ends, strict=True):
            with suppress(sqlite3.Error, OSError), _opened(key) as table:
                for row, image in enumerate(images):
                    for data, checksum in table.execute("SELECT data, checksum FROM vectors WHERE image = ?", [image]):
                        if zlib.crc32(data) == checksum and len(data) == 4 * width:
                            vectors[row, end - width : end] = np.frombuffer(data, np.float32)
                            has[row] = True
        return np.asarray(found.all(0))

    def make_room(self, count: int) -> None:
        """Delete the least recently used of the cache, as far as so many more vectors need."""
        with suppress(OSError):
            shrink_to(cap() - 4 * count * self.ends[-1])

    def add(self, vectors: np.ndarray, images: Sequence[str]) -> None:
        """Keep the vectors of these images. An empty digest stands for a file that could not be read."""
        for (key, width), end in zip(self.blocks.items(), self.ends, strict=True):
            blocks = (vector.tobytes() for vector in vectors[:, end - width : end])
            rows = [(image, data, zlib.crc32(data)) for image, data in zip(images, blocks, strict=True) if image]
            with suppress(sqlite3.Error, OSError), _opened(key) as table, table:
                table.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows)


@contextmanager
def _opened(key: str) -> Iterator[sqlite3.Connection]:
    root = root_for(VERSION, key)  # that version changes when files are read differently
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    (root / "features").mkdir(exist_ok=True)
    os.utime(root)  # for the cap
    with closing(sqlite3.connect(root / "features" / "vectors.sqlite", timeout=60)) as table:
        table.execute(f"PRAGMA mmap_size = {2**30}")
        table.execute("PRAGMA synchronous = OFF")  # each row has a checksum, and a lost one is computed again
        table.execute("CREATE TABLE IF NOT EXISTS vectors (image TEXT PRIMARY KEY, data BLOB, checksum INTEGER)")
        yield table
