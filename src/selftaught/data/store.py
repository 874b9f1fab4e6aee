"""This module decodes images once, into a memory-mapped array in the user's cache that runs share."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from selftaught.atomic import read_sealed, replacing, write_sealed
from selftaught.data.cache import cache_folder, cap, locked, root_for, shrink_to
from selftaught.data.files import Files, Skipped, Unavailable, sample_rows
from selftaught.data.formats.decode import decode
from selftaught.data.formats.raster import READERS, has_reader
from selftaught.data.parallel import read_all
from selftaught.data.parts import split_tile
from selftaught.data.pixels import Pixels
from selftaught.data.survey import survey
from selftaught.errors import Damaged, require, writing

VERSION = 5  # raise it when the same files would be stored differently
RETRY = "retry.json"  # names the files that were left out for an I/O error
CHECKED_IMAGES, CHECKED_BYTES = 256, 2**24  # at most, each time a store is opened


@dataclass(frozen=True)
class Store:
    """A store holds a set of images, decoded and resized to squares, in an array that is mapped from the cache."""

    files: Files  # those that were read; `files.skipped` has the others
    images: np.ndarray  # (N, channels, side, side), uint8 or int16, from 0 to the type's largest value
    aspects: np.ndarray  # (N,) width over height before squaring
    hashes: np.ndarray  # (N,) int64, of each image as stored
    pixels: Pixels
    requested: Files  # all that the store was opened for, read or not

    def __reduce__(self) -> tuple[Callable, tuple]:
        """Another process maps its own machine's store, which the first to ask there builds."""
        files = replace(self.requested, root=self.requested.root.absolute())
        return _reopen, (files, self.images.shape[-1], self.pixels, self.digest)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def digest(self) -> str:
        """Return a digest of the stored images, in their order."""
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def statistics(self, rows: np.ndarray | None = None) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each channel's mean and deviation over a sample of `rows`, on the scale of 0 to 1."""
        rows = np.arange(len(self)) if rows is None else rows
        rows = rows[sample_rows(len(rows), max(16, 2**23 // self.images[0].size))]
        sample = self.images[np.sort(rows)] / np.iinfo(self.images.dtype).max
        deviation = sample.std((0, 2, 3))
        return tuple(sample.mean((0, 2, 3)).tolist()), tuple(np.where(deviation > 1e-4, deviation, 1).tolist())


def open_store(
    files: Files, side: int, pixels: Pixels | None = None, bands: tuple[int, ...] | None = None, *, retry: bool = True
) -> Store:
    """Return the store of these files, and build it if need be. Without `pixels`, the files decide how they are read.

    With `retry`, files that were left out for an I/O error are tried again. If one has recovered, the store is rebuilt.
    """
    readers = [module for module in READERS if has_reader(module)]  # a newly installed one reads what was skipped
    root = root_for(VERSION, f"{files.stamp()}{readers}")
    with writing(root.parent, "Make room there, or set SELFTAUGHT_CACHE to another folder."), locked(root):
        pixels = pixels or _surveyed(root / f"pixels{'-'.join(map(str, bands or ()))[:200]}.json", files, bands)
        folder = root / f"{side}-{hashlib.sha256(repr(pixels).encode()).hexdigest()[:12]}"
        folder.mkdir(exist_ok=True)
        with suppress(Exception):  # not built yet; or damaged, which raises errors of many kinds
            if not (retry and _any_recovered(files.root, read_sealed(folder / RETRY)["names"])):
                return _load(folder, files, side, pixels)
        _build(folder, files, side, pixels)
        return _load(folder, files, side, pixels)


def _reopen(files: Files, side: int, pixels: Pixels, digest: str) -> Store:
    store = open_store(files, side, pixels, retry=False)  # a file that has recovered must not join a run halfway
    if store.digest != digest:
        store = open_store(files, side, pixels)
    require(store.digest == digest, f"{files.root} holds other images here than on the first machine. Copy them again.")
    return store


def _surveyed(path: Path, files: Files, bands: tuple[int, ...] | None) -> Pixels:
    """Return the survey of these files that is kept at `path`, and make it anew if it is missing or out of date."""
    with suppress(Damaged):
        record = read_sealed(path)
        if not _any_recovered(files.root, record["retry"]):
            return Pixels.from_record(record)
    skipped: list[Skipped] = []
    pixels = survey(files, bands, skipped)
    write_sealed(path, asdict(pixels) | {"retry": _to_retry(skipped)})
    return Pixels.from_record(read_sealed(path))


def _to_retry(skipped: list[Skipped]) -> list[str]:
    """Return the names that met an I/O error. One tile stands for its scene, since each try reads the whole scene."""
    return list({split_tile(item.path)[0]: item.path for item in skipped if isinstance(item, Unavailable)}.values())


def _any_recovered(root: Path, names: list[str]) -> bool:
    """Tell whether any of these files, which met an I/O error before, can be decoded now."""
    return bool(names) and any(read_all(decode, Files.of(root, names), [], "Trying files again", chunk=1))


def _dtype(pixels: Pixels) -> np.dtype:
    return np.dtype(np.int16 if pixels.high else np.uint8)  # torch indexes int16 on every device, unlike uint16


def as_stored(path: Path, pixels: Pixels, side: int) -> tuple[bytes, float]:
    """Return the bytes that a store holds for one file, and the image's width over its height."""
    image, aspect = pixels.read(path, side, quick=True)
    if pixels.high:
        image = (image * np.iinfo(np.int16).max).round().astype(np.int16)
    return image.tobytes(), aspect


def _hash(image: bytes) -> int:
    return int.from_bytes(hashlib.sha256(image).digest()[:6])


def _build(folder: Path, files: Files, side: int, pixels: Pixels) -> None:
    each = pixels.channels * side * side * _dtype(pixels).itemsize
    (folder / "images.bin").unlink(missing_ok=True)  # a damaged one takes room
    shrink_to(cap() - each * len(files))
    require(
        each * len(files) < shutil.disk_usage(folder).free,
        f"Storing {len(files):,} images at {side} px needs {math.ceil(each * len(files) / 1e6):,} MB, more than is "
        f"free in {cache_folder()}. Run `selftaught cache --clear`, lower --size, or set SELFTAUGHT_CACHE elsewhere.",
    )
    skipped: list[Skipped] = []
    aspects = np.zeros(len(files), np.float32)  # zero marks a skipped file
    hashes = np.zeros(len(files), np.int64)
    read = partial(as_stored, pixels=pixels, side=side)
    with replacing(folder / "images.bin") as path, path.open("wb") as file:
        for row, (image, aspect) in read_all(read, files, skipped, "Decoding", chunk=math.ceil(2**20 / each)):
            aspects[row] = aspect
            file.write(image)
            hashes[row] = _hash(image)
    if not aspects.any():
        raise files.none_readable(skipped)
    write_sealed(folder / RETRY, {"names": _to_retry(skipped)})
    reasons = json.dumps([asdict(item) for item in skipped])
    written = (folder / "images.bin").stat().st_mtime_ns
    with replacing(folder / "index.npz") as path, path.open("wb") as file:  # a zip file, so it has checksums
        np.savez(file, aspects=aspects, hashes=hashes, skipped=np.bytes_(reasons), written=written)


def _load(folder: Path, files: Files, side: int, pixels: Pixels) -> Store:
    """Map a store and check it cheaply: a later write shows in the file's time, and wide damage in a sample."""
    with np.load(folder / "index.npz") as index:
        aspects, hashes, reasons, written = (index[name] for name in ("aspects", "hashes", "skipped", "written"))
    skipped = files.skipped + [Skipped(**item) for item in json.loads(reasons.item())]
    read = aspects > 0
    path = folder / "images.bin"
    images = np.memmap(path, _dtype(pixels), "r", shape=(int(read.sum()), pixels.channels, side, side))
    store = Store(Files(files.root, files.names[read], skipped), images, aspects[read], hashes[read], pixels, files)
    rows = np.sort(sample_rows(len(store), min(CHECKED_IMAGES, math.ceil(CHECKED_BYTES / images[0].nbytes))))
    if path.stat().st_mtime_ns != written or any(_hash(images[row].tobytes()) != store.hashes[row] for row in rows):
        raise Damaged(f"{path} does not hold what was written to it. Set SELFTAUGHT_CACHE to another disk.")
    return store
