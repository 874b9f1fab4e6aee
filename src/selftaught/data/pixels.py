"""This module turns a file's values into a square of numbers from 0 to 1, for training, embedding and exports alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from selftaught.data.formats.decode import decode, decode_scene, only_bands, stamped
from selftaught.data.formats.raster import Raster, full_scale, measurements
from selftaught.data.parts import split_tile
from selftaught.data.ranges import Range, own_range
from selftaught.data.units import Units, profile_of

T = TypeVar("T")
Shape = tuple[int, int]  # height and width
LUMA = (0.299, 0.587, 0.114)
PER_BAND = ("low", "high", "least", "most")


@dataclass(frozen=True)
class Pixels:
    """This is the rule by which a model reads files: how many channels, from which bands, and on what scale.

    8-bit files span 0 to 255. Deeper ones span `low` to `high` in each band, and are clipped there, unless rare values
    reach to `least` or `most`. A `plain` rule ignores tags of scale and offset, and shows all transparency on white.
    """

    channels: int
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    reads_8_bit: bool = True  # not if the range was measured on deep files alone: 8-bit ones lack their units
    bands: tuple[int, ...] | None = None  # of each file, counted from 1; None is all
    least: tuple[float, ...] | None = None
    most: tuple[float, ...] | None = None
    stretches: bool = False  # each deep file spans its own range, for a model that has learned none
    # Two models can share one store although these differ.
    units: Units | None = field(default=None, compare=False)  # files in others are refused
    plain: bool = field(default=False, compare=False)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Pixels":
        """Build the rule from its fields as JSON holds them."""
        lists: dict[str, Any] = {key: record[key] and tuple(record[key]) for key in (*PER_BAND, "bands")}
        others = {key: record[key] for key in ("channels", "reads_8_bit", "stretches", "plain")}
        return cls(**lists, **others, units=record["units"] and Units(**record["units"]))

    def as_rgb(self) -> "Pixels":
        """Return this rule for grey images as one that reads them into three equal channels."""
        ends = {key: getattr(self, key) and getattr(self, key) * 3 for key in PER_BAND}
        return replace(self, channels=3, **ends)

    def ranges(self) -> list[Range]:
        """Return each channel's range of deep values. The rule must have `high`."""
        ends = (getattr(self, key) or (None,) * self.channels for key in PER_BAND)
        return [Range(*band) for band in zip(*ends, strict=True)]

    def in_units(self, image: np.ndarray) -> np.ndarray:
        """Turn a deep image (channels, H, W) from 0 to 1 back into the units of the files, as float32."""
        return np.stack([span.in_units(band) for span, band in zip(self.ranges(), image, strict=True)], dtype="f")

    def read(self, path: Path, side: int | Shape | None, quick: bool = False) -> tuple[np.ndarray, float]:
        """Return the whole image as (channels, side, side), and its width over its height. No `side` keeps its size.

        The array is uint8, or float32 from 0 to 1 if `high` is set. `quick` lets large JPEGs decode at a smaller scale.
        """
        shape = (side, side) if isinstance(side, int) else side
        picture = only_bands(decode(path, max(shape) if quick and shape else None, plain=self.plain), self.bands)
        if not self.reads_8_bit and not (isinstance(picture, Raster) and picture.deep):
            raise ValueError("it has 8 bits, but the model was trained on deeper images; use the original file")
        if isinstance(picture, Raster):
            height, width = picture.values.shape[:2]
            unit = np.stack(list(self._channels(path, picture, shape)))
            return unit if self.high else (unit * 255).round().astype(np.uint8), width / height
        self._check_bands(1 if picture.mode == "L" else 3)
        mode = "L" if self.channels == 1 else "RGB"
        resized = _resize(picture if picture.mode == mode else picture.convert(mode), shape)
        square = np.atleast_3d(resized).transpose(2, 0, 1)  # (C, H, W)
        return square / np.float32(255) if self.high else square, picture.width / picture.height

    def _channels(self, path: Path, raster: Raster, shape: Shape | None) -> Iterator[np.ndarray]:
        """Yield each channel, resized, from 0 to 1. All of a large image's floats at once would fill the memory."""
        bands = raster.values.shape[2]
        opacity = None
        if raster.alpha != "none" and bands != self.channels:
            bands -= 1
            if raster.backdrop != "none":
                opacity = np.nan_to_num(measurements(raster.only(-1))) / full_scale(raster.values)
        self._check_bands(bands)
        for number, span in enumerate(self._ranges_for(path, raster)):
            if bands > self.channels:
                x = (measurements(raster.only(slice(3))) @ np.array(LUMA, np.float32)[:, None])[..., 0]
            else:
                x = measurements(raster.only(number % bands))
            x -= np.float32(span.low)
            x /= np.float32(span.high) - np.float32(span.low)
            beyond = _beyond(x, span)
            np.minimum(np.fmax(x, 0, out=x), 1, out=x)  # fmax makes NaN 0
            if opacity is not None:
                x = _on_backdrop(x, opacity, raster)
            x = _resize(Image.fromarray(x), shape).clip(0, 1)
            if beyond is not None:  # compressed first, a small spot would fade as it shrinks; bicubic would ring
                beyond = beyond if opacity is None else beyond * opacity
                x += _resize(Image.fromarray(beyond), shape, Image.Resampling.BILINEAR)
            yield x if beyond is None else span.compress(x)

    def _ranges_for(self, path: Path, raster: Raster) -> list[Range]:
        """Return each channel's range for this file, or raise `ValueError` if its scale would be a guess."""
        if not raster.deep:
            return [Range(0, 255)] * self.channels
        if self.stretches:
            return [self._of_file(own_range, path, raster)] * self.channels
        if not (self.low and self.high):
            return [self._as_picture(raster)] * self.channels
        if self.units and (profile := self._of_file(profile_of, path, raster)):
            low, high = min(self.low), max(self.high)
            if self.reads_8_bit and profile.is_picture:
                return [Range(0, 1)] * self.channels  # a picture among pictures, saved as floats
            if self.units.differ(profile, low, high):
                problem = f"it has {profile}, but the model learned from {low:g} to {high:g}"
                raise ValueError(f"{problem}; convert it to the units of the training images")
        return self.ranges()

    def _of_file(self, measure: Callable[[Raster], T], path: Path, raster: Raster) -> T:
        """Measure a raster, or the whole scene if it is a tile, so that all of a scene's tiles are read alike."""
        scene, tile = split_tile(path.name)
        return _of_scene(measure, *stamped(path.with_name(scene)), self.bands) if tile else measure(raster)

    def _as_picture(self, raster: Raster) -> Range:
        """Return the range of a deep file for a model of 8-bit ones, which takes it only if it fills its type."""
        values = raster.values if raster.scale is None else measurements(raster)
        # A 16-bit file that stays dark is more likely a 12- or 14-bit one, whose scale is anyone's guess.
        least = 2**14 if values.dtype.kind == "u" else -np.inf
        most = np.fmax.reduce(values, axis=None)  # NaN aside
        held = f"up to {most:g}"
        unknown = values.dtype.kind == "i" or most < least or most > 1.01 * full_scale(values)
        if not (unknown or self.plain) and (profile := profile_of(raster)) and profile.low < -0.1:
            held, unknown = f"from {profile.low:g} to {most:g}", True
        if unknown:
            problem = f"it holds {values.dtype} values {held}, but the model reads 8-bit images"
            raise ValueError(f"{problem}; convert it as its training images were")
        return Range(0, full_scale(values))

    def _check_bands(self, bands: int) -> None:
        if bands != self.channels and {bands, self.channels} != {1, 3}:
            raise ValueError(f"it has {bands} bands, but the model reads {self.channels}")


@lru_cache(8)
def _of_scene(measure: Callable[[Raster], Any], path: Path, changed: int, bands: tuple[int, ...] | None) -> Any:
    scene = only_bands(decode_scene(path), bands)
    assert isinstance(scene, Raster)
    return measure(scene)


def _beyond(x: np.ndarray, span: Range) -> np.ndarray | None:
    """Return how far each value lies outside 0 to 1, as far as the range has tails, or None if it has none."""
    below, above = span.reach
    if not (below or above):
        return None
    beyond = np.nan_to_num(x - x.clip(0, 1))
    return beyond.clip(-below, above)


def _on_backdrop(x: np.ndarray, opacity: np.ndarray, raster: Raster) -> np.ndarray:
    if raster.backdrop == "black":
        return x if raster.alpha == "premultiplied" else x * opacity
    return x + 1 - opacity if raster.alpha == "premultiplied" else 1 + (x - 1) * opacity


def _resize(image: Image.Image, shape: Shape | None, how: Image.Resampling = Image.Resampling.BICUBIC) -> np.ndarray:
    return np.asarray(image.resize(shape[::-1], how) if shape else image)
