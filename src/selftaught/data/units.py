"""This module tells an image in other units from one that is merely dark or bright.

A dark or bright image keeps the step between its values, such as whole counts, and stays within reach of the range.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from selftaught.data.formats.raster import Raster
from selftaught.data.ranges import HUGE, thinned

LEVELS = 8  # different values that it takes to tell the step between them


class Profile(NamedTuple):
    """A profile describes the values of one image, apart from its rare ones."""

    low: float
    middle: float
    high: float
    step: int | None  # that divides all differences; 0 for fractions, and None for too few whole values to tell

    @property
    def level(self) -> float:
        """Return the size of the largest usual value."""
        return max(abs(self.low), abs(self.high))

    @property
    def is_picture(self) -> bool:
        """Tell whether the values are fractions from 0 to 1, as those of a picture that is saved as floats are."""
        return self.step == 0 and self.low >= 0 and self.high <= 1.01

    def __str__(self) -> str:
        return f"values from {self.low:g} to {self.high:g}"


def profile_of(raster: Raster) -> Profile | None:
    """Describe a sample of an image's values, or return None if it is blank, as it would be in any units."""
    values = np.sort(thinned(raster if raster.alpha == "none" else raster.only(slice(-1)), 1000), axis=None)
    values = values[abs(values) < HUGE]
    if not len(values) or values[0] == values[-1]:
        return None
    inner = values[(values > values[0]) & (values < values[-1])]  # fills and saturation lie at the ends
    values = inner if len(inner) else values
    low, middle, high = (float(values[round(share * (len(values) - 1))]) for share in (0.01, 0.5, 0.99))
    if (values != values.round()).any():
        return Profile(low, middle, high, 0)
    gaps = np.diff(values)
    gaps = gaps[(gaps > 0) & (gaps < 2**31)].astype(np.int64)
    return Profile(low, middle, high, int(np.gcd.reduce(gaps)) if len(gaps) >= LEVELS else None)


@dataclass(frozen=True)
class Units:
    """Units are what the training images show of how their values were written."""

    step: int  # as in a profile
    dim: float  # the level of a dark image
    typical: float  # and of the median one
    bright: float  # and of the brightest

    @classmethod
    def of(cls, profiles: Sequence[Profile]) -> "Units | None":
        """Return the units of most of these images, or None if they do not show any."""
        steps = [profile.step for profile in profiles if profile.step is not None]
        if not steps:
            return None
        levels = sorted(profile.level for profile in profiles)
        return cls(statistics.mode(steps), levels[len(levels) // 20], statistics.median(levels), levels[-1])

    def differ(self, image: Profile, low: float, high: float) -> bool:
        """Tell whether an image is in other units than these, whose usual values lie from `low` to `high`."""
        span = high - low
        top = max(span, abs(high), self.bright)
        if image.step is None:
            return image.low > high + 100 * top
        if self.step and image.step:  # both are counts, so low ones are only dark
            if image.step >= 4 * self.step and image.high > high + span:  # such as 12 bits shifted up to 16
                return True
            if self.step >= 4 * image.step and image.level < 2 * top * image.step / self.step:
                return True
            return image.middle > high + 7 * top or image.middle < min(low, 0) - 7 * top
        if self.step and image.level < self.typical / 30:  # fractions in place of counts
            return True
        if image.level < min(self.dim / 30, self.typical / 100):
            return True
        return image.middle > high + 7 * top or image.high < low - 4 * span


def mixed(profiles: Mapping[str, Profile]) -> tuple[str, str] | None:
    """Return the names of two images in different units, if a gap in level divides fine steps from coarse ones."""
    ordered = sorted((found.level, name, found.step) for name, found in profiles.items() if found.step is not None)
    steps = [step for _, _, step in ordered]
    for place, ((lower, first, _), (higher, second, _)) in enumerate(pairwise(ordered), 1):
        fine, coarse = max(steps[:place]), min(steps[place:])
        shifted = fine == 1 and coarse in (4, 16, 64) and higher > 3 * lower
        if shifted or (not fine and coarse and higher > 50 * lower):
            return first, second
    return None
