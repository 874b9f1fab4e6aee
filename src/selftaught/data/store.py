"""The store: images decoded once into a memory-mapped array in the user's cache, shared by runs."""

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
from selftaught.data.files import Files, Skipped, sample_rows
from selftaught.data.formats.raster import READERS, has_reader
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.data.survey import survey
from selftaught.errors import Damaged, require, writing

VERSION = 3  # raise it when the same files would be stored differently
CHECKED_IMAGES, CHECKED_BYTES = 256, 2**24  # at most, each time a store is opened


@dataclass(frozen=True)
class Store:
    files: Files  # those that were read; `files.skipped` has the others
    images: np.ndarray  # (N, channels, side, side), uint8 or int16, from 0 to the type's largest value
    aspects: np.ndarray  # (N,) width over height before squaring
    hashes: np.ndarray  # (N,) int64, of each image as stored
    pixels: Pixels
    asked: Files  # the skipped ones too

    def __reduce__(self) -> tuple[Callable, tuple]:
        """Another process maps its own machine's store, which the first to ask there builds."""
        return _reopen, (
            replace(self.asked, root=self.asked.root.absolute()),
            self.images.shape[-1],
            self.pixels,
            self.digest,
        )

    def __len__(self) -> int:
        return len(self.images)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def statistics(self, rows: np.ndarray | None = None) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and deviation, on the scale of 0 to 1."""
        rows = np.arange(len(self)) if rows is None else rows
        rows = rows[sample_rows(len(rows), max(16, 2**23 // self.images[0].size))]
        sample = self.images[np.sort(rows)] / np.iinfo(self.images.dtype).max
        deviation = sample.std((0, 2, 3))
        return tuple(sample.mean((0, 2, 3)).tolist()), tuple(np.where(deviation > 1e-4, deviation, 1).tolist())


def open_store(files: Files, side: int, pixels: Pixels | None = None, bands: tuple[int, ...] | None = None) -> Store:
    """The store of these files, built if it is not there. Without `pixels`, the files decide how they are read."""
    readers = [module for module in READERS if has_reader(module)]  # a newly installed one reads what was skipped
    root = root_for(VERSION, f"{files.stamp()}{readers}")
    with writing(root.parent, "Make room there, or set SELFTAUGHT_CACHE to another folder."), locked(root):
        pixels = pixels or _surveyed(root / f"pixels{'-'.join(map(str, bands or ()))[:200]}.json", files, bands)
        folder = root / f"{side}-{hashlib.sha256(repr(pixels).encode()).hexdigest()[:12]}"
        folder.mkdir(exist_ok=True)
        with suppress(Exception):  # not built yet; or damaged, which raises errors of many kinds
            return _load(folder, files, side, pixels)
        _build(folder, files, side, pixels)
        return _load(folder, files, side, pixels)


def _reopen(files: Files, side: int, pixels: Pixels, digest: str) -> Store:
    store = open_store(files, side, pixels)
    require(store.digest == digest, f"{files.root} holds other images here than on the first machine. Copy them again.")
    return store


def _surveyed(path: Path, files: Files, bands: tuple[int, ...] | None) -> Pixels:
    with suppress(Damaged):
        return Pixels.from_record(read_sealed(path))
    write_sealed(path, asdict(survey(files, bands)))
    return Pixels.from_record(read_sealed(path))


def _dtype(pixels: Pixels) -> np.dtype:
    return np.dtype(np.int16 if pixels.high else np.uint8)  # torch indexes int16 on every device, unlike uint16


def as_stored(path: Path, pixels: Pixels, side: int) -> tuple[bytes, float]:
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
    reasons, written = json.dumps([asdict(item) for item in skipped]), (folder / "images.bin").stat().st_mtime_ns
    with replacing(folder / "index.npz") as path, path.open("wb") as file:  # a zip file, so it has checksums
        np.savez(file, aspects=aspects, hashes=hashes, skipped=np.bytes_(reasons), written=written)


def _load(folder: Path, files: Files, side: int, pixels: Pixels) -> Store:
    """Reading every image would be slow. A later write shows in the file's time, and wide damage in a sample."""
    with np.load(folder / "index.npz") as index:
        aspects, hashes, reasons, written = (index[name] for name in ("aspects", "hashes", "skipped", "written"))
    skipped = files.skipped + [Skipped(**item) for item in json.loads(reasons.item())]
    read, path = aspects > 0, folder / "images.bin"
    images = np.memmap(path, _dtype(pixels), "r", shape=(int(read.sum()), pixels.channels, side, side))
    store = Store(Files(files.root, files.names[read], skipped), images, aspects[read], hashes[read], pixels, files)
    rows = np.sort(sample_rows(len(store), min(CHECKED_IMAGES, math.ceil(CHECKED_BYTES / images[0].nbytes))))
    if path.stat().st_mtime_ns != written or any(_hash(images[row].tobytes()) != store.hashes[row] for row in rows):
        raise Damaged(f"{path} does not hold what was written to it. Set SELFTAUGHT_CACHE to another disk.")
    return store
