"""This module has the types and limits that all decoders share."""

import importlib.util
import math
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

MAX_VALUES = 750_000_000  # pixels times bands
MAX_SCENE_VALUES = 2_000_000_000  # of a file that is cut into tiles
MAX_BANDS = 512
MAX_BYTES = 4_000_000_000  # of a file whose reader may hold all of it: any but TIFF and NumPy
# EXIF orientation -> (transpose, row step, column step) that sets the picture upright
UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
READERS = {"pillow_heif": "pillow-heif", "pydicom": "pydicom", "av": "av"}  # that are extras: module -> package

# Many programs mark the fourth band of any TIFF as alpha, infrared included; hence "claimed".
Alpha = Literal["none", "sure", "claimed", "premultiplied"]
Backdrop = Literal["white", "black", "none"]  # what shows through transparency; "none" ignores the alpha


class Header(NamedTuple):
    """A header is what a file tells of its image before any pixel is decoded."""

    shape: tuple[int, int]  # height and width, upright
    bands: int  # alpha aside
    deep: bool  # more than 8 bits
    alpha: Alpha = "none"
    left_out: bool = False  # it also holds thumbnails, overviews or masks
    measured: bool = False  # deep unless it is read plain: it has a scale or an offset, or is deep colour JPEG 2000

    @property
    def side(self) -> int:
        """Return the side of a square of the same area."""
        return math.isqrt(math.prod(self.shape))

    def within(self, limit: int) -> "Header":
        """Return this header, or raise `ValueError` if the image has too many bands or over `limit` values."""
        if self.bands > MAX_BANDS:
            raise ValueError(f"it has {self.bands:,} bands or pages, and the limit is {MAX_BANDS}")
        if (values := self.bands * math.prod(self.shape)) > limit:
            advice = "cut it up with --tile" if values <= MAX_SCENE_VALUES else "save it as smaller scenes"
            size = f"{self.shape[1]:,} x {self.shape[0]:,} x {self.bands}"
            raise ValueError(f"it has {values:,} values ({size}), and the limit is {limit:,}; {advice}")
        return self


class Raster(NamedTuple):
    """A raster is a decoded image that Pillow cannot hold, since it has over 8 bits or bands that are not colours."""

    values: np.ndarray  # (H, W, bands and alpha), as in the file
    alpha: Alpha = "none"
    nodata: float | None = None
    scale: np.ndarray | None = None  # (2, bands and alpha): the factors and offsets that give the values their units
    backdrop: Backdrop = "white"

    @property
    def deep(self) -> bool:
        """Tell whether the values are anything but the 0 to 255 of a picture."""
        return self.values.dtype != np.uint8 or self.scale is not None

    def only(self, bands: int | slice | list[int]) -> "Raster":
        """Return these bands, counted from 0. A single number drops the last axis."""
        scale = None if self.scale is None else self.scale[:, bands]
        return Raster(self.values[..., bands], "none", self.nodata, scale)


Picture = Image.Image | Raster


def measurements(raster: Raster) -> np.ndarray:
    """Return a copy of the values as float32 in their units, with NaN where there is no data."""
    with np.errstate(over="ignore"):  # the lowest float64 is a usual no-data value
        values = np.array(raster.values, np.float32, order="C")
        if raster.scale is not None:
            values *= raster.scale[0]
            values += raster.scale[1]
        if raster.values.dtype.kind == "f":
            values[np.isinf(values)] = np.nan
        if raster.nodata is not None:
            values[raster.values == raster.nodata] = np.nan
    return values


def scale_of(factors: list[float], offsets: list[float]) -> np.ndarray | None:
    """Return a raster's `scale` for each band's factor and offset, or None if they change nothing."""
    return np.array([factors, offsets], np.float32) if any(offsets) or set(factors) != {1} else None


def full_scale(values: np.ndarray) -> float:
    """Return the value that means white in this array's type: 1 for floats, and the largest for integers."""
    return 1.0 if values.dtype.kind == "f" else float(np.iinfo(values.dtype).max)


def upright(values: np.ndarray, orientation: int | None) -> np.ndarray:
    """Turn an array (H, W, bands) as its EXIF orientation says."""
    transpose, rows, columns = UPRIGHT.get(orientation or 1, (0, 1, 1))
    return (values.swapaxes(0, 1) if transpose else values)[::rows, ::columns]


def upright_size(height: int, width: int, orientation: int | None) -> tuple[int, int]:
    """Return the height and width after the EXIF orientation is applied."""
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def has_reader(module: str) -> bool:
    """Tell whether an optional decoder is installed."""
    return importlib.util.find_spec(module) is not None


def need_reader(module: str, what: str) -> None:
    """Raise `ValueError`, with the install command, if the optional decoder for the format `what` is missing."""
    if not has_reader(module):
        raise ValueError(f"{what} needs an extra; install it with: pip install {READERS[module]}")
