"""This module indexes a set of images in shards, which may be remote and larger than the disk."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import numpy as np

from selftaught.atomic import read_sealed, write_sealed
from selftaught.console import progress_bar
from selftaught.data.cache import locked, root_for
from selftaught.data.files import SUFFIXES, Files, Skipped, report_skipped, sample_rows
from selftaught.data.shards.containers import DAMAGE, FORMATS, UNDECODED, Block, Named, damaged
from selftaught.data.shards.remote import Remote, describe, expand, without_secrets
from selftaught.errors import Damaged, require

VERSION = 1  # raise it when the same shards would be cut differently
THREADS = 8
SAMPLED_BLOCKS, SAMPLED_IMAGES = 64, 1024


@dataclass(frozen=True)
class Shards:
    """This is the index of a set of shards: their files, and the blocks of images that can each be read alone."""

    files: list[Remote]
    blocks: np.ndarray  # (N, 4): the file's number, and a block of it
    skipped: list[Skipped]  # files that are damaged
    root: Path  # in the cache

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @cached_property
    def firsts(self) -> np.ndarray:
        """Return the number of each block's first image, followed by the count of all images."""
        return np.concatenate([[0], self.blocks[:, 3].cumsum()])

    def digest(self) -> str:
        """Return a digest of the set's layout, which is the same wherever the files are kept."""
        return hashlib.sha256(self.blocks.tobytes() + repr([f.size for f in self.files]).encode()).hexdigest()

    @cached_property
    def threads(self) -> int:
        """Return how many threads may each hold an undecoded block within the memory allowed."""
        numbers, counts = np.unique(self.blocks[:, 0], return_counts=True)
        sizes = ((self.files[n], count) for n, count in zip(numbers, counts, strict=True))
        largest = max(FORMATS[_suffix(file.url)].block_bytes(file, count) for file, count in sizes)
        return max(1, min(THREADS, int(UNDECODED // largest)))

    def read(self, block: int) -> list[Named] | Skipped:
        """Return the name and bytes of each image in a block, or a `Skipped` if it is damaged."""
        number, start, end, count = self.blocks[block].tolist()
        file = self.files[number]
        if isinstance(images := FORMATS[_suffix(file.url)].read(file, start, end), Skipped):
            return images
        require(len(images) == count, f"{file.name} changed during the run. Restore it, or choose a new --out.")
        return [(f"{file.name}/{name}", content) for name, content in images]

    def sample(self) -> Files:
        """Unpack images from all over the set into the cache.

        They set size and scale, and serve monitors and reports.
        """
        folder = self.root / "sample"
        blocks = np.sort(sample_rows(len(self.blocks), SAMPLED_BLOCKS)).tolist()

        def unpack(block: int) -> list[str]:
            if isinstance(images := self.read(block), Skipped):  # training names it
                return []
            names = []
            for row in sample_rows(len(images), math.ceil(SAMPLED_IMAGES / len(blocks))):
                name, content = images[row]
                names.append(f"{self.firsts[block] + row} {quote(os.fsencode(name), ' ')[-150:]}")  # never a path
                (folder / names[-1]).write_bytes(content)
            return names

        with locked(self.root):
            with suppress(Damaged):  # or missing
                return Files.of(folder, read_sealed(folder / "names.json")["names"])
            folder.mkdir(exist_ok=True)
            with ThreadPoolExecutor(self.threads) as pool:
                names = [name for some in pool.map(unpack, blocks) for name in some]
            require(names, f"The shards from {self.files[0].name} on are damaged. Copy them again.")
            write_sealed(folder / "names.json", {"names": names})
            return Files.of(folder, names)


def names_shards(source: str | Path) -> bool:
    """Tell whether `source` is a URL, a shard, a pattern of shards, or a folder of shards without images or folders."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return "://" in str(source) or path.name.lower().endswith((*FORMATS, ".tar.gz", ".tgz"))
    shards = False
    for entry in os.scandir(path):
        if not entry.name.startswith(".") and (entry.is_dir() or entry.name.lower().endswith(SUFFIXES)):
            return False
        shards |= _suffix(entry.name) in FORMATS
    return shards


def open_shards(source: str | Path) -> Shards:
    """Index the shards at `source`. The first time, this goes through every tar; the cache keeps what it found."""
    shown = without_secrets(str(source))
    require(not shown.lower().endswith((".tar.gz", ".tgz")), f"{shown} is compressed. Run gunzip on it first.")
    urls = expand(str(source) if _suffix(str(source)) in FORMATS else f"{str(source).rstrip('/')}/*")
    urls = [url for url in urls if _suffix(url) in FORMATS and not url.rpartition("/")[2].startswith(".")]
    require(urls, f"There are no .tar or .parquet shards at {shown}. Name them as in 'data/{{000..099}}.tar'.")
    with ThreadPoolExecutor(THREADS) as pool, progress_bar() as bar:
        files = list(pool.map(describe, urls))
        stamp = repr([(without_secrets(file.url), file.size, file.version) for file in files])
        root = root_for(VERSION, stamp)
        with locked(root):
            jobs = pool.map(partial(_blocks_of, root / "index"), range(len(files)), files)
            found = list(bar.track(jobs, len(files), description="Finding images in shards"))
    skipped = [item for item in found if isinstance(item, Skipped)]
    report_skipped(skipped)
    blocks = [(number, *block) for number, some in enumerate(found) if not isinstance(some, Skipped) for block in some]
    require(blocks, f"The shards at {shown} hold no images that can be read.")
    return Shards(files, np.array(blocks, np.int64), skipped, root)


def _blocks_of(folder: Path, number: int, file: Remote) -> list[Block] | Skipped:
    path = folder / f"{number}.json"
    with suppress(Damaged):  # or missing
        return read_sealed(path)["blocks"]
    try:
        blocks = list(FORMATS[_suffix(file.url)].blocks(file))
    except DAMAGE as error:
        return damaged(file.name, error)
    write_sealed(path, {"blocks": blocks})
    return blocks


def _suffix(url: str) -> str:
    return PurePosixPath(without_secrets(url)).suffix.lower()
