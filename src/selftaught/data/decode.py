"""One file to upright pixels. Pillow reads 8-bit pictures; deeper ones and those of many bands become arrays."""

import logging
import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from selftaught.data import videos

if TYPE_CHECKING:
    import tifffile

MAX_VALUES = 500_000_000  # pixels times bands
MAX_BANDS = 512
# Named, because Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "JPEG2000", "PPM")
# EXIF orientation -> (transpose, row step, column step) that sets the picture upright
UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
GDAL_NODATA = 42113

# Many programs mark the fourth band of any TIFF as alpha, infrared included; hence "claimed".
Alpha = Literal["none", "sure", "claimed"]


class Header(NamedTuple):
    side: int  # of a square of the same area
    bands: int  # alpha aside
    deep: bool  # more than 8 bits
    alpha: Alpha


class Raster(NamedTuple):
    values: np.ndarray  # (H, W, bands and alpha), as in the file
    alpha: Alpha
    nodata: float | None = None


def read_header(path: Path) -> Header:
    video, frame = videos.split_frame(path.name)
    if frame is not None:
        return Header(videos.frame_side(path.with_name(video)), 3, False, "none")
    start = _first_bytes(path)
    if _is_tiff(start):
        with _open_tiff(path) as tiff:
            if header := _tiff_header(tiff):
                return header
    with _open(path) as image:
        # Pillow calls a 16-bit grey PNG with alpha RGBA, so ask the file for its colour type.
        grey = start[25] in (0, 4) if _is_deep_png(start) else Image.getmodebase(image.mode) == "L"
        deep = _is_deep_png(start) or image.mode[0] in "IF"
        return Header(math.isqrt(image.width * image.height), 1 if grey else 3, deep, "none")


def decode(path: Path, at_least: int | None = None) -> Image.Image | Raster:
    """The picture in a file. With `at_least`, a large JPEG may come back smaller, which is far quicker."""
    video, frame = videos.split_frame(path.name)
    if frame is not None:
        return videos.read_frame(path.with_name(video), frame)
    start = _first_bytes(path)
    if _is_tiff(start):
        with _open_tiff(path) as tiff:
            if header := _tiff_header(tiff):
                return _tiff_raster(tiff, header)
    with _open(path) as image:
        if _is_deep_png(start):  # Pillow keeps only 8 bits of a colour one
            import imagecodecs

            logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on every interlaced file
            values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            return Raster(_upright(values, orientation), "none" if values.shape[2] % 2 else "sure")
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":
            return Raster(np.atleast_3d(np.asarray(image)), "none")
        if image.has_transparency_data:
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image


def upright_shape(path: Path) -> tuple[int, int]:
    """Height and width, as a viewer shows them."""
    picture = decode(path)
    return picture.values.shape[:2] if isinstance(picture, Raster) else picture.size[::-1]


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise ValueError("the file is empty")
    if start[4:12] in (b"ftypheic", b"ftypheix"):
        raise ValueError("HEIC is not supported; save it as JPEG or PNG")
    return start


def _is_tiff(start: bytes) -> bool:
    return start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _is_deep_png(start: bytes) -> bool:
    return start.startswith(b"\x89PNG") and start[24:25] == b"\x10"


def _open(path: Path) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=FORMATS)  # still refuses more than 179 million pixels
    except UnidentifiedImageError:
        raise ValueError("not an image in a known format") from None


def _open_tiff(path: Path) -> "tifffile.TiffFile":
    import tifffile

    return tifffile.TiffFile(path)


def _tiff_header(tiff: "tifffile.TiffFile") -> Header | None:
    """None for an ordinary picture, which Pillow reads."""
    page = tiff.series[0].keyframe
    area = page.imagelength * page.imagewidth
    if any(series.keyframe.shape != page.shape for series in tiff.series):
        raise ValueError("its pages differ in size; save each as a file of its own")
    planes = sum(series.size for series in tiff.series) // area
    if planes > MAX_BANDS or planes * area > MAX_VALUES:
        raise ValueError(f"{planes} bands of {area:,} pixels; the limits are {MAX_BANDS} and {MAX_VALUES:,} in all")
    deep, one_page = page.bitspersample > 8, planes == page.samplesperpixel
    measurements = page.photometric in (1, 2) and planes > (3 if page.photometric == 2 else 1)
    if one_page and not deep and not measurements:
        return None
    claimed = one_page and planes in (2, 4) and tuple(page.extrasamples) in ((1,), (2,))
    return Header(math.isqrt(area), planes - claimed, deep, "claimed" if claimed else "none")


def _tiff_raster(tiff: "tifffile.TiffFile", header: Header) -> Raster:
    page = tiff.series[0].keyframe
    stacks = [
        np.moveaxis(series.asarray(), (series.axes.index("Y"), series.axes.index("X")), (0, 1))
        for series in tiff.series
    ]
    values = np.concatenate([stack.reshape(*stack.shape[:2], -1) for stack in stacks], axis=2)
    if not header.deep:
        values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if page.photometric == 0 and values.dtype.kind == "u":  # zero is white
        values = 2 ** max(page.bitspersample, 8) - 1 - values
    nodata = page.nodata if header.deep and GDAL_NODATA in page.tags else None
    return Raster(_upright(values, page.tags.valueof(ExifTags.Base.Orientation)), header.alpha, nodata)


def _upright(values: np.ndarray, orientation: int | None) -> np.ndarray:
    transpose, rows, columns = UPRIGHT.get(orientation or 1, (0, 1, 1))
    return (values.swapaxes(0, 1) if transpose else values)[::rows, ::columns]
