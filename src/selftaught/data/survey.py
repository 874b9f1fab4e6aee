"""This module finds out what a set of files holds: its image size, bands and range of values."""

import math
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from selftaught.data.files import Files, Skipped, sample_rows
from selftaught.data.formats.decode import decode, only_bands, read_header
from selftaught.data.formats.raster import Alpha, Header, Raster, full_scale
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.data.ranges import extremes, tails, thinned, usual_range, without_fills, without_outlying_ends
from selftaught.data.units import Profile, Units, mixed, profile_of
from selftaught.errors import UserError, require

SAMPLE = 256
VALUES = 50_000  # from each file of the sample
TAIL = 0.01  # percent of values left out at each end, so that a hot pixel does not set the scale
STRAY = 0.05  # so small a share of 8-bit files among deep ones are previews, and do not change the scale


def typical_side(files: Files) -> int:
    """Return the side of a square with the median image's area."""
    return statistics.median_high(header.side for header in _some_headers(files))


def typical_length(files: Files) -> int:
    """Return the median image's longer side."""
    return statistics.median_high(max(header.shape) for header in _some_headers(files))


def _some_headers(files: Files) -> list[Header]:
    skipped: list[Skipped] = []
    for part in (files.sample(SAMPLE), files):
        skipped.clear()
        if headers := [header for _, header in read_all(read_header, part, skipped, "Reading sizes")]:
            return headers
    raise files.none_readable(skipped)


def survey(files: Files, bands: tuple[int, ...] | None = None, skipped: list[Skipped] | None = None) -> Pixels:
    """Work out the channels and the range of values with which to read these files.

    One colour image among grey ones keeps its colour. Files that cannot be read go into the empty list `skipped`.
    """
    return _survey(files, bands, [] if skipped is None else skipped, plain=False)


def plain_survey(files: Files, bands: tuple[int, ...] | None) -> Pixels:
    """Work out the `plain` rule for these files, by which runs up to release 0.3.0 began."""
    return _survey(files, bands, [], plain=True)


def count_channels(files: Files) -> int:
    """Return the number of channels that `survey` finds, without measuring any range."""
    return _layout(files, None, [], plain=False)[0]


def _survey(files: Files, bands: tuple[int, ...] | None, skipped: list[Skipped], plain: bool) -> Pixels:
    channels, deep, shallow = _layout(files, bands, skipped, plain)
    pixels = Pixels(channels, bands=bands or None, plain=plain)
    if not len(deep):
        return pixels
    return _with_range(pixels, deep, skipped, beside_8_bit=shallow > (0 if plain else STRAY * len(deep)))


def _layout(files: Files, bands: tuple[int, ...] | None, skipped: list[Skipped], plain: bool) -> tuple[int, Files, int]:
    """Return the number of channels, the deep files, and the number of the others."""
    total = len(files)
    files = files if bands else _decisive(files)
    examples: dict[int, int] = {}  # band count -> a row that has it
    deep, claimed = np.zeros((2, len(files)), bool)
    for row, header in read_all(read_header, files, skipped, "Reading headers", chunk=512):
        examples.setdefault(header.bands, row)
        deep[row] = header.deep or (header.measured and not plain)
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
    shallow = total - len(skipped) - int(deep.sum())
    channels = len(bands) if bands else max(examples)
    if not bands and all_claim_alpha and _alpha_is_a_band(files.take(claimed), skipped):
        channels += 1
    return channels, files.take(deep), shallow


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
    return thinned(raster, VALUES), full_scale(raster.values), raster.alpha


def _alpha_is_a_band(files: Files, skipped: list[Skipped]) -> bool:
    """Real transparency is mostly all or nothing; a measurement lies in between."""
    sample = [found for _, found in read_all(some_values, files.sample(32), skipped, "Reading values")]
    premultiplied = all(alpha == "premultiplied" for _, _, alpha in sample)
    if premultiplied and any(values[:, -1].max() > full / 2 for values, full, _ in sample):  # 12-bit bands stay below
        return False
    between = [np.isin(values[:, -1], (0, full), invert=True).mean() for values, full, _ in sample]
    return bool(between) and statistics.mean(between) > 0.5


class _Sample(NamedTuple):
    values: np.ndarray  # (pixels, channels)
    ends: np.ndarray  # (2, channels): the lowest and the highest of all its pixels
    profile: Profile | None
    transparent: bool


def _sample_of(path: Path, pixels: Pixels) -> _Sample:
    raster = only_bands(decode(path, plain=pixels.plain), pixels.bands)
    assert isinstance(raster, Raster)
    profile = profile_of(raster)
    transparent = raster.alpha != "none" and raster.values.shape[2] != pixels.channels
    if transparent:
        raster = raster.only(slice(-1))
    values, ends = (np.broadcast_to(x, (len(x), pixels.channels)) for x in (thinned(raster, VALUES), extremes(raster)))
    return _Sample(values, ends, profile, transparent)


def _with_range(pixels: Pixels, files: Files, skipped: list[Skipped], beside_8_bit: bool) -> Pixels:
    """Return `pixels` with each band's range, measured on a sample of these files of more than 8 bits."""
    files = files.sample(SAMPLE)
    samples = dict(read_all(partial(_sample_of, pixels=pixels), files, skipped, "Reading values"))
    if not samples:  # all damaged; decoding will say so
        return pixels
    pooled = without_fills(np.concatenate([sample.values for sample in samples.values()]))  # (values, channels)
    low, high = usual_range(pooled, TAIL)
    least = most = None
    if beside_8_bit and low.min() >= 0:  # the 8-bit files are not stretched, so use these files' bit depth
        low = np.zeros(pixels.channels)
        high = np.full(pixels.channels, max(1, 2.0 ** math.ceil(math.log2(high.max() + 1)) - 1))
    elif not pixels.plain:
        low, high = usual_range(without_outlying_ends(pooled), TAIL)
        if any(sample.transparent for sample in samples.values()):  # a drawing in one colour keeps that colour
            low = np.where(high > low, low, np.minimum(low, 0))
        high = np.where(high > low, high, low + 1)
        least, most = tails(low, high, np.concatenate([sample.ends for sample in samples.values()]))
    high = np.where(high > low, high, low + 1)
    ends: Any = {"low": low, "high": high, "least": least, "most": most}
    ends = {key: None if end is None else tuple(end.tolist()) for key, end in ends.items()}
    profiles = {files.name(row): sample.profile for row, sample in samples.items() if sample.profile}
    units = None if pixels.plain else _units(profiles, files.root, beside_8_bit)
    return replace(pixels, **ends, reads_8_bit=beside_8_bit, units=units)


def _units(profiles: dict[str, Profile], root: Path, beside_8_bit: bool) -> Units | None:
    """Return the units of these images. Among 8-bit pictures, floats up to 1 are pictures too, and need none."""
    measured = {name: found for name, found in profiles.items() if not (beside_8_bit and found.is_picture)}
    if pair := mixed(measured):
        found = ", ".join(f"{name} has {measured[name]}" for name in pair)
        raise UserError(f"The images in {root} differ in their units: {found}. Convert them to one kind.")
    return Units.of(list((measured or profiles).values()))
