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


class Header(NamedTuple):
    """A header is what a file tells of its image before any pixel is decoded."""

    shape: tuple[int, int]  # height and width, upright
    bands: int  # alpha aside
    deep: bool  # more than 8 bits
    alpha: Alpha = "none"
    left_out: bool = False  # it also holds thumbnails, overviews or masks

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


Picture = Image.Image | Raster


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
