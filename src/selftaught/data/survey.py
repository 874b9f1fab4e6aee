"""This module finds out what a set of files holds: its image size, bands and range of values."""

import math
import statistics
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from selftaught.data.files import Files, Skipped, sample_rows
from selftaught.data.formats.decode import decode, only_bands, read_header
from selftaught.data.formats.raster import Alpha, Raster
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels, full_scale, measurements
from selftaught.errors import UserError, require

SAMPLE = 256
TAIL = 0.01  # percent of values clipped at each end, so that a hot pixel does not set the scale
FILLS, HUGE = (-9999, -32768, -99999), 1e30  # what stands for no data in files that do not say so


def typical_side(files: Files) -> int:
    """Return the side of a square with the median image's area."""
    skipped: list[Skipped] = []
    for part in (files.sample(SAMPLE), files):
        skipped.clear()
        if sides := [header.side for _, header in read_all(read_header, part, skipped, "Reading sizes")]:
            return statistics.median_high(sides)
    raise files.none_readable(skipped)


def survey(files: Files, bands: tuple[int, ...] | None = None, skipped: list[Skipped] | None = None) -> Pixels:
    """Work out the channels and the range of values with which to read these files.

    One colour image among grey ones keeps its colour. Files that cannot be read go into the empty list `skipped`.
    """
    files = files if bands else _decisive(files)
    skipped = [] if skipped is None else skipped
    examples: dict[int, int] = {}  # band count -> a row that has it
    deep, claimed = np.zeros((2, len(files)), bool)
    for row, header in read_all(read_header, files, skipped, "Reading headers", chunk=512):
        examples.setdefault(header.bands, row)
        deep[row] = header.deep
        claimed[row] = header.alpha == "claimed"
    if not examples:
        raise files.none_readable(skipped)
    readable = len(files) - len(skipped)
    all_claim_alpha = claimed.sum() == readable
    if bands:
        fewest = min(examples) + int(all_claim_alpha)
        problem = f"--bands asks for band {max(bands)}, but {files.name(examples[min(examples)])} has {fewest}."
        require(max(bands) <= fewest, f"{problem} Bands count from 1.")
    elif len(examples) > 1 and set(examples) != {1, 3}:
        found = ", ".join(f"{files.name(row)} has {count}" for count, row in examples.items())
        raise UserError(f"The images in {files.root} differ in their bands: {found}. Use one kind, or pick --bands.")
    channels = len(bands) if bands else max(examples)
    if not bands and all_claim_alpha and _alpha_is_a_band(files.take(claimed), skipped):
        channels += 1
    pixels = Pixels(channels, bands=bands or None)
    if not deep.any():
        return pixels
    return _with_range(pixels, files.take(deep), skipped, beside_8_bit=bool(deep.sum() < readable))


def _decisive(files: Files) -> Files:
    """Return the files whose headers could change how the set is read. After one colour JPEG, no other JPEG can."""
    jpeg = np.fromiter((name.lower().endswith((".jpg", ".jpeg")) for name in files), bool, len(files))
    some = np.flatnonzero(jpeg)[sample_rows(jpeg.sum(), SAMPLE)]
    headers = read_all(read_header, files.take(some), [], "Reading headers")
    if (3, False) in [(header.bands, header.deep) for _, header in headers]:
        jpeg[some] = False
        return files.take(~jpeg)
    return files


def some_values(path: Path, bands: tuple[int, ...] | None = None) -> tuple[np.ndarray, float, Alpha]:
    """Return some 50,000 of a file's values as (pixels, bands), their type's full scale, and the kind of alpha."""
    raster = only_bands(decode(path), bands)
    assert isinstance(raster, Raster)
    stride = math.ceil(math.sqrt(raster.values.size / 50_000))
    values = measurements(raster._replace(values=raster.values[::stride, ::stride]))
    return values.reshape(-1, values.shape[2]), full_scale(raster.values), raster.alpha


def _alpha_is_a_band(files: Files, skipped: list[Skipped]) -> bool:
    """Real transparency is mostly all or nothing; a measurement lies in between."""
    sample = [found for _, found in read_all(some_values, files.sample(32), skipped, "Reading values")]
    premultiplied = all(alpha == "premultiplied" for _, _, alpha in sample)
    if premultiplied and any(values[:, -1].max() > full / 2 for values, full, _ in sample):  # 12-bit bands stay below
        return False
    between = [np.isin(values[:, -1], (0, full), invert=True).mean() for values, full, _ in sample]
    return bool(between) and statistics.mean(between) > 0.5


def _with_range(pixels: Pixels, files: Files, skipped: list[Skipped], beside_8_bit: bool) -> Pixels:
    """Return `pixels` with each band's range, measured on a sample of these files of more than 8 bits."""
    channels = pixels.channels
    read = partial(some_values, bands=pixels.bands)
    parts = []
    for _, (values, _, alpha) in read_all(read, files.sample(SAMPLE), skipped, "Reading values"):
        bands = values[:, :-1] if alpha != "none" and values.shape[1] != channels else values
        parts.append(np.broadcast_to(bands, (len(bands), channels)))
    if not parts:  # all damaged; decoding will say so
        return pixels
    pooled = np.concatenate(parts)  # (values, channels)
    with warnings.catch_warnings(action="ignore"):  # a band may be all NaN
        least = np.nanmin(pooled, axis=0)
        pooled[((pooled == least) & np.isin(least, FILLS)) | (abs(pooled) > HUGE)] = np.nan
        low, high = np.nan_to_num(np.nanpercentile(pooled, (TAIL, 100 - TAIL), axis=0))
        high = np.where(high > low, high, np.nan_to_num(np.nanmax(pooled, axis=0)))
    if beside_8_bit and low.min() >= 0:  # the 8-bit files are not stretched, so use these files' bit depth
        low = np.zeros(channels)
        high = np.full(channels, 2.0 ** math.ceil(math.log2(high.max() + 1)) - 1)
    high = np.where(high > low, high, low + 1)
    return replace(pixels, low=tuple(low.tolist()), high=tuple(high.tolist()), reads_8_bit=beside_8_bit)
