"""This module makes batches from shards, which are decoded ahead of training and then forgotten.

An epoch shuffles the blocks, and the images within each, and cuts that sequence into stretches called lanes. Each part
of a batch comes from its own lane. So a batch mixes many blocks, a process reads only the lanes of its own part, and a
run resumes exactly.
"""

import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from selftaught.console import warn
from selftaught.data.batches import Batch, Images, to_device
from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.parallel import read_some
from selftaught.data.shards.containers import REGROUP
from selftaught.data.shards.index import Shards
from selftaught.data.store import as_stored
from selftaught.errors import require

MEMORY = 2**30  # bytes of decoded images that a process holds: for each lane, a block and the next
MOST_LANES = 32  # of a process
MOST_BAD_BLOCKS = 64  # in a row


def lanes_for(shards: Shards, each: int) -> int:
    """Return how many lanes one process has the memory for, with decoded images of `each` bytes."""
    largest = int(shards.blocks[:, 3].max())
    lanes = min(MOST_LANES, MEMORY // (2 * largest * each))
    require(lanes, f"A row group of these shards has {largest:,} images. {REGROUP}")
    if min(lanes, len(shards.blocks)) < 4 and largest > 1000:
        warn("These row groups are so large that a batch mixes few of them. That harms training if they are sorted.")
    return lanes


class Stream:
    """This source streams batches like those of `sample`. An unreadable image is named, and another takes its place."""

    def __init__(self, shards: Shards, sample: Images, batch_size: int, lanes: int) -> None:
        self.shards = shards
        self.sample = sample
        self.batch_size = batch_size
        self.lanes = min(lanes, batch_size)
        self.pixels = sample.store.pixels
        self.shape = sample.store.images.shape[1:]  # (C, S, S)
        self.dtype = sample.store.images.dtype
        self.device = sample.device
        self.in_test: Callable[[np.ndarray], np.ndarray] | None = None  # tells which images must be left out
        self.unread: dict[Skipped, None] = {}  # a set that keeps its order
        self.following = np.arange(len(shards.blocks))  # the block after each, in this epoch
        self.held: dict[int, Future] = {}
        self.pool: ThreadPoolExecutor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Another process needs no sample, and uses its own GPU."""
        return vars(self) | {"sample": None, "held": {}, "pool": None, "device": self.sample.elsewhere()[1]}

    def __len__(self) -> int:
        return len(self.shards)

    @property
    def skipped(self) -> list[Skipped]:
        """Return the shards and images that this process has failed to read so far."""
        return [*self.shards.skipped, *self.unread]

    def order(self, rng: np.random.Generator) -> np.ndarray:
        blocks = rng.permutation(len(self.following))
        firsts = self.shards.firsts
        self.following[blocks] = np.roll(blocks, -1)
        sequence = np.concatenate([rng.permutation(np.arange(*firsts[b : b + 2], dtype=np.uint32)) for b in blocks])
        steps = len(self) // self.batch_size
        ends = steps * (self.batch_size * np.arange(1, self.lanes + 1) // self.lanes)
        return np.hstack([lane.reshape(steps, -1) for lane in np.split(sequence, ends)[:-1]]).ravel()

    def batch(self, items: np.ndarray) -> Batch:
        items = items.astype(np.int64)
        blocks = np.searchsorted(self.shards.firsts, items, "right") - 1
        needed = np.unique(blocks)
        self.hold([*needed.tolist(), *self.following[needed].tolist()])
        images = np.empty((len(items), *self.shape), self.dtype)
        aspects = np.empty(len(items), np.float32)
        for block in needed.tolist():
            rows = items[blocks == block] - self.shards.firsts[block]
            images[blocks == block], aspects[blocks == block] = (part[rows] for part in self.held[block].result())
        arrays = {"images": images, "aspect": aspects, "index": items}
        return {name: to_device(array, self.device) for name, array in arrays.items()}

    def hold(self, blocks: list[int]) -> None:
        """Start decoding these blocks in the background, and drop all others."""
        self.pool = self.pool or ThreadPoolExecutor(self.shards.threads)  # decoders release the interpreter lock
        for block in self.held.keys() - blocks:
            self.held.pop(block).cancel()
        for block in blocks:
            self.held[block] = self.held.get(block) or self.pool.submit(self.decode, block)

    def decode(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a block's images and aspects.

        A wholly unreadable block borrows from the next, so that a run goes on.
        """
        for other in range(block, block + MOST_BAD_BLOCKS):
            results = self.read(other % len(self.following))
            if good := [item for item in results if not isinstance(item, Skipped)]:
                break
        else:
            raise Files.of(Path(self.shards.files[self.shards.blocks[block, 0]].name), []).none_readable([*self.unread])
        own = (results[row % len(results)] for row in range(self.shards.blocks[block, 3]))
        read = [good[row % len(good)] if isinstance(item, Skipped) else item for row, item in enumerate(own)]
        images = np.frombuffer(b"".join(image for image, _ in read), self.dtype).reshape(-1, *self.shape)
        return images, np.array([aspect for _, aspect in read], np.float32)

    def read(self, block: int) -> list[tuple[bytes, float] | Skipped]:
        """Decode each image of a block as a store would."""
        if isinstance(named := self.shards.read(block), Skipped):
            return [self.note(named)]
        with tempfile.TemporaryDirectory(prefix="selftaught-") as folder:  # so that they are read as any file is
            files = Files.of(Path(folder), map(str, range(len(named))))
            for number, (_, content) in zip(files, named, strict=True):
                (files.root / number).write_bytes(content)
            results = read_some(lambda path: as_stored(path, self.pixels, self.shape[-1]), files)
        if self.in_test and (good := {n: item[0] for n, item in enumerate(results) if not isinstance(item, Skipped)}):
            images = np.frombuffer(b"".join(good.values()), self.dtype).reshape(-1, *self.shape)
            for number in np.array(list(good))[self.in_test(images)]:
                results[number] = Skipped("", "it looks like a test image")
        return [
            self.note(Skipped(name, item.reason)) if isinstance(item, Skipped) else item
            for (name, _), item in zip(named, results, strict=True)
        ]

    def note(self, item: Skipped) -> Skipped:
        """Record a skipped image, and warn of the first ten."""
        if item not in self.unread and len(self.unread) < 10:
            report_skipped([item])
        self.unread[item] = None
        return item
