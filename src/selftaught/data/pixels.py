"""This module turns a file's values into a square of numbers from 0 to 1, for training, embedding and exports alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from selftaught.data.formats.decode import decode, only_bands
from selftaught.data.formats.raster import Raster

Shape = tuple[int, int]  # height and width
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Pixels:
    """This is the rule by which a model reads files: how many channels, from which bands, and on what scale.

    8-bit files span 0 to 255. Deeper ones span `low` to `high` in each band, and are clipped there.
    """

    channels: int
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    reads_8_bit: bool = True  # not if the range was measured on deep files alone: 8-bit ones lack their units
    bands: tuple[int, ...] | None = None  # of each file, counted from 1; None is all

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Pixels":
        """Build the rule from its fields as JSON holds them."""
        low, high, bands = (record[key] and tuple(record[key]) for key in ("low", "high", "bands"))
        return cls(record["channels"], low, high, record["reads_8_bit"], bands)

    def read(self, path: Path, side: int | Shape | None, quick: bool = False) -> tuple[np.ndarray, float]:
        """Return the whole image as (channels, side, side), and its width over its height. No `side` keeps its size.

        The array is uint8, or float32 from 0 to 1 if `high` is set. `quick` lets large JPEGs decode at a smaller scale.
        """
        shape = (side, side) if isinstance(side, int) else side
        picture = only_bands(decode(path, max(shape) if quick and shape else None), self.bands)
        if not self.reads_8_bit and (not isinstance(picture, Raster) or picture.values.dtype == np.uint8):
            raise ValueError("it has 8 bits, but the model was trained on deeper images; use the original file")
        if isinstance(picture, Raster):
            height, width = picture.values.shape[:2]
            bands = [_resize(Image.fromarray(band), shape) for band in self._unit(picture)]
            unit = np.stack(bands).clip(0, 1)
            return unit if self.high else (unit * 255).round().astype(np.uint8), width / height
        self._check_bands(1 if picture.mode == "L" else 3)
        mode = "L" if self.channels == 1 else "RGB"
        resized = _resize(picture if picture.mode == mode else picture.convert(mode), shape)
        square = np.atleast_3d(resized).transpose(2, 0, 1)  # (C, H, W)
        return square / np.float32(255) if self.high else square, picture.width / picture.height

    def _unit(self, raster: Raster) -> Iterator[np.ndarray]:
        """Yield each channel as (H, W) from 0 to 1. All of a large image's floats at once would fill the memory."""

        def band(numbers: int | slice) -> np.ndarray:
            return measurements(raster._replace(values=raster.values[..., numbers]))

        bands = raster.values.shape[2]
        opacity = None
        if raster.alpha != "none" and bands != self.channels:
            bands -= 1
            opacity = np.nan_to_num(band(-1)) / full_scale(raster.values)
        self._check_bands(bands)
        to_grey = bands > self.channels
        lows, highs = (np.broadcast_to(ends, self.channels) for ends in self._span(raster.values))
        for number, (low, high) in enumerate(zip(lows, highs, strict=True)):
            unit = (band(slice(3)) @ np.array(LUMA, np.float32)[:, None])[..., 0] if to_grey else band(number % bands)
            unit -= low
            unit /= high - low
            np.minimum(np.fmax(unit, 0, out=unit), 1, out=unit)  # fmax makes NaN 0
            if opacity is not None:  # on white, as viewers show it
                unit = unit + 1 - opacity if raster.alpha == "premultiplied" else 1 + (unit - 1) * opacity
            yield unit

    def _span(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.high and values.dtype != np.uint8:
            return np.array(self.low, np.float32), np.array(self.high, np.float32)
        # A 16-bit file that stays dark is more likely a 12- or 14-bit one, whose scale is anyone's guess.
        least = 2**14 if values.dtype.kind == "u" and values.itemsize > 1 else -np.inf
        most = np.fmax.reduce(values, axis=None)  # NaN aside
        if values.dtype.kind == "i" or most < least or most > 1.01 * full_scale(values):
            held = f"it holds {values.dtype} values up to {most:g}"
            raise ValueError(f"{held}, but the model reads 8-bit images; convert it as its training images were")
        return np.zeros(1, np.float32), np.full(1, full_scale(values), np.float32)

    def _check_bands(self, bands: int) -> None:
        if bands != self.channels and {bands, self.channels} != {1, 3}:
            raise ValueError(f"it has {bands} bands, but the model reads {self.channels}")


def measurements(raster: Raster) -> np.ndarray:
    """Return a copy of the values as float32, with NaN where there is no data."""
    with np.errstate(over="ignore"):  # the lowest float64 is a usual no-data value
        values = np.array(raster.values, np.float32, order="C")
        if raster.values.dtype.kind == "f":
            values[np.isinf(values)] = np.nan
        if raster.nodata is not None:
            values[raster.values == raster.nodata] = np.nan
    return values


def full_scale(values: np.ndarray) -> float:
    """Return the value that means white in this array's type: 1 for floats, and the largest for integers."""
    return 1.0 if values.dtype.kind == "f" else float(np.iinfo(values.dtype).max)


def _resize(image: Image.Image, shape: Shape | None) -> np.ndarray:
    return np.asarray(image.resize(shape[::-1], Image.Resampling.BICUBIC) if shape else image)
