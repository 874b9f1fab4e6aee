"""This module turns images that Python code holds into files, so that they are read exactly as files are."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image

from selftaught.atomic import PARTIAL
from selftaught.data.formats.decode import TURNS
from selftaught.data.formats.raster import MAX_BANDS
from selftaught.errors import UserError, require

Held = Image.Image | np.ndarray  # a picture of 8 bits, or any other values as (H, W, bands)
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
FEW_BANDS = 16


def is_pixels(value: Any) -> bool:
    """Tell whether this is a PIL image, or a tensor or an array of numbers with at least two axes."""
    if isinstance(value, np.ndarray):
        return value.ndim >= 2 and value.dtype.kind not in "OUS"
    return isinstance(value, Image.Image) or (isinstance(value, torch.Tensor) and value.ndim >= 2)


def unbatched(pixels: Any) -> list[Any]:
    """Return the images in one PIL image, array or tensor, or refuse a shape that can be read in two ways."""
    if isinstance(pixels, Image.Image):
        return [pixels]
    shape = tuple(pixels.shape)
    if len(shape) > 3:
        return list(pixels)
    require(
        len(shape) == 3,
        f"An array of the shape {shape} may be one grey image, or a flattened image in each row. "
        "Give [x] for one image, or reshape the rows to (images, height, width, bands).",
    )
    if shape[2] <= 4:  # no image is so narrow
        return [pixels]
    require(
        shape[0] == 1 or (shape[0] > MAX_BANDS and shape[1] == shape[2]),
        f"An array of the shape {shape} may be one image with bands, or {shape[0]} grey images. "
        "Give [x] for one image, or list(x) for several.",
    )
    return list(pixels)


def held(pixels: Any) -> Held:
    """Return one image in the form that is written to its file, with every value as it was."""
    if isinstance(pixels, Image.Image):
        picture = _upright(pixels)
        if picture.mode[0] not in "IF":
            return picture if picture.mode in PNG_MODES else picture.convert("RGBA" if "A" in picture.mode else "RGB")
        pixels = np.asarray(picture)
    if isinstance(pixels, torch.Tensor):
        pixels = (pixels.float() if pixels.dtype == torch.bfloat16 else pixels).numpy(force=True)
    require(
        pixels.ndim <= 3 and pixels.size and pixels.dtype.kind in "buif",
        f"An array of {pixels.dtype} in the shape {pixels.shape} is no image. Give real numbers, as "
        "(height, width), (height, width, bands) or (bands, height, width).",
    )
    if np.ma.is_masked(pixels):  # in a file of floats, NaN means no data
        pixels = pixels.astype(np.result_type(pixels.dtype, np.float32)).filled(np.nan)
    values = _bands_last(np.asarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels))
    if values.dtype == np.uint8 and values.shape[2] in (1, 3):
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    return values


def digest_of(image: Held) -> bytes:
    """Return a digest that changes with any value of the image, and with its shape or type."""
    if isinstance(image, np.ndarray):
        kind: tuple = image.shape, image.dtype.str
    else:
        kind = image.size, image.mode, image.getpalette(None), image.info.get("transparency")
    return hashlib.sha256(repr(kind).encode() + image.tobytes()).digest()


def write_once(image: Held, folder: Path, place: int) -> str:
    """Write the image without loss, unless its file is there. Return the file's name, which tells its `place`."""
    path = folder / f"{place:07}.{'tif' if isinstance(image, np.ndarray) else 'png'}"
    if path.exists() and path.stat().st_size:
        return path.name
    partial = folder / f"{PARTIAL}{os.urandom(8).hex()}"  # several workers may write the same images at once
    if isinstance(image, np.ndarray):
        import tifffile

        bands = "contig" if image.shape[2] > 1 else None
        tifffile.imwrite(partial, image if bands else image[..., 0], photometric="minisblack", planarconfig=bands)
    else:
        image.save(partial, "PNG", compress_level=1, icc_profile=None, exif=b"")
    partial.replace(path)
    return path.name


def with_fix(message: str) -> str:
    """Add to a reader's refusal of some values what to do about it when they came as an array."""
    fix = " Give uint8 pixels, or floats from 0 to 1 that are not normalised."
    return message + fix * ("reads 8-bit images" in message)


def _upright(picture: Image.Image) -> Image.Image:
    """Turn a picture as its tags say, since its file would be read so. Loading a TIFF has already turned it."""
    picture.load()
    turn = TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)


def _bands_last(values: np.ndarray) -> np.ndarray:
    """The bands are the end axis that is far the shortest, or else the odd one out beside a square."""
    if values.ndim == 2:
        return values[..., None]
    first, middle, last = values.shape
    if last <= min(FEW_BANDS, first // 2, middle // 2) or first == middle != last:
        return values
    if first <= min(FEW_BANDS, middle // 2, last // 2) or first != middle == last:
        return np.moveaxis(values, 0, 2)
    raise UserError(
        f"An image of the shape {values.shape} may have its bands first or last. "
        "Resize it to a square whose side is not the number of bands, or save it as a TIFF and give its path."
    )
