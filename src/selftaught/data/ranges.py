"""This module measures the range of deep images' values, and maps that range to the numbers from 0 to 1."""

import math
from typing import NamedTuple

import numpy as np

from selftaught.data.formats.raster import Raster, measurements

FILLS, HUGE = (-9999, -32768, -99999), 1e30  # what stands for no data in files that do not say so
APART = 3  # a highest or lowest value that lies this many ranges from all the others is no part of the picture
TAILS_SHARE = 0.5  # of 0 to 1, for the values beyond the usual range, where there are extreme ones


class Range(NamedTuple):
    """A range is where one band's values usually lie, and how far rare ones reach if they lie far outside it.

    The usual values map linearly, and the rare ones logarithmically. So neither flattens the other, and nobody has to
    decide whether an extreme value is a hot pixel or the signal.
    """

    low: float
    high: float
    least: float | None = None
    most: float | None = None

    @property
    def reach(self) -> tuple[float, float]:
        """Return how far rare values lie below and above the usual range, in multiples of that range."""
        below = 0 if self.least is None else self.low - self.least
        above = 0 if self.most is None else self.most - self.high
        return below / (self.high - self.low), above / (self.high - self.low)

    def compress(self, x: np.ndarray) -> np.ndarray:
        """Map values that are 0 at `low` and 1 at `high` into 0 to 1."""
        below, above = self.reach
        if not (below or above):
            return x.clip(0, 1)
        start, share = self._layout()
        unit = start + (1 - TAILS_SHARE) * x.clip(0, 1)
        if below:
            unit -= share / math.log1p(below) * np.log1p((-x).clip(0))
        if above:
            unit += share / math.log1p(above) * np.log1p((x - 1).clip(0))
        return unit.clip(0, 1)

    def in_units(self, unit: np.ndarray) -> np.ndarray:
        """Return the values, in the files' own units, that these numbers from 0 to 1 stand for."""
        below, above = self.reach
        x = unit
        if below or above:
            start, share = self._layout()
            x = ((unit - start) / (1 - TAILS_SHARE)).clip(0, 1)
            x -= np.expm1((start - unit).clip(0) / share * math.log1p(below))
            x += np.expm1((unit - start - 1 + TAILS_SHARE).clip(0) / share * math.log1p(above))
        return self.low + x * (self.high - self.low)

    def _layout(self) -> tuple[float, float]:
        """Return where the usual values start, and the share that each tail takes."""
        below, above = self.reach
        share = TAILS_SHARE / (bool(below) + bool(above))
        return share * bool(below), share


def thinned(raster: Raster, count: int) -> np.ndarray:
    """Return about `count` of a raster's values as (pixels, bands)."""
    stride = math.ceil(math.sqrt(raster.values.size / count))
    values = measurements(raster._replace(values=raster.values[::stride, ::stride]))
    return values.reshape(-1, values.shape[2])


def extremes(raster: Raster) -> np.ndarray:
    """Return the lowest and the highest value of all of a raster's pixels as (2, bands), fills aside."""
    rows = math.ceil(2**22 / raster.values[0].size)  # a large scene is not turned into floats at once
    found = []
    for top in range(0, len(raster.values), rows):
        values = measurements(raster._replace(values=raster.values[top : top + rows]))
        ends = _ends(values)
        if is_fill(ends).any():
            values[is_fill(values)] = np.nan
            ends = _ends(values)
        found.append(ends)
    return _ends(np.stack(found))


def _ends(values: np.ndarray) -> np.ndarray:
    return np.stack([end.reduce(end.reduce(values)) for end in (np.fmin, np.fmax)])  # an axis at a time is quicker


def is_fill(values: np.ndarray) -> np.ndarray:
    """Tell which values are those that programs write for no data."""
    return np.isin(values, FILLS) | (abs(values) > HUGE)


def without_outlying_ends(values: np.ndarray) -> np.ndarray:
    """Return (values, bands) with NaN for a band's lowest or highest value, if that lies far from all the others.

    Such a value is a fill, a border or a saturated pixel, however often it occurs.
    """
    values = values.copy()
    for band in values.T:
        least, most = np.fmin.reduce(band), np.fmax.reduce(band)
        inner = band[(band > least) & (band < most)]
        if not len(inner):
            continue
        low, high = np.percentile(inner[:: math.ceil(len(inner) / 100_000)], (0.1, 99.9))
        if high > low and low - least > APART * (high - low):
            band[band == least] = np.nan
        if high > low and most - high > APART * (high - low):
            band[band == most] = np.nan
    return values


def without_fills(values: np.ndarray) -> np.ndarray:
    """Return (values, bands) with NaN for the usual fills."""
    least = np.fmin.reduce(values)
    return np.where(((values == least) & np.isin(least, FILLS)) | (abs(values) > HUGE), np.nan, values)


def usual_range(values: np.ndarray, tail: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's low and high in (values, bands), leaving out `tail` percent at each end."""
    values = np.where(np.isnan(values).all(0), 0, values)
    low, high = np.nanpercentile(values, (tail, 100 - tail), axis=0)
    return low, np.where(high > low, high, np.nanmax(values, axis=0))


def tails(low: np.ndarray, high: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return each band's least and most, or None on a side where no value lies more than a range outside it.

    `ends` is (values, bands). All bands get a tail if one needs it, so that colours keep their balance.
    """
    floor, ceiling = low - (high - low), high + (high - low)
    least = np.fmin(np.fmin.reduce(ends), floor)
    most = np.fmax(np.fmax.reduce(ends), ceiling)
    return least if (least < floor).any() else None, most if (most > ceiling).any() else None


def own_range(raster: Raster) -> Range:
    """Return one range for all the bands of a single image, as a viewer would stretch it."""
    bands = slice(None) if raster.alpha in ("none", "claimed") else slice(-1)
    values = thinned(raster, 50_000)[:, bands].reshape(-1, 1)
    low, high = usual_range(without_outlying_ends(without_fills(values)), 0.1)
    if high[0] <= low[0]:  # it has one colour, which is white unless it is zero or less
        low, high = (0 * low, high) if high[0] > 0 else (low, np.maximum(1, abs(low)) + low)
    least, most = (end if end is None else end.item() for end in tails(low, high, extremes(raster)[:, bands].ravel()))
    return Range(low.item(), high.item(), least, most)
