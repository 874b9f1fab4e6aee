"""This module decodes one file to upright pixels.

Pillow reads 8-bit pictures; deep and many-band ones become arrays.
"""

import logging
import os
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from selftaught.data.formats import arrays, jpeg2000, videos
from selftaught.data.formats.raster import (
    MAX_BYTES,
    MAX_SCENE_VALUES,
    MAX_VALUES,
    Header,
    Picture,
    Raster,
    need_reader,
    upright,
    upright_size,
)
from selftaught.data.formats.signatures import START, kind_of
from selftaught.data.formats.tiff import open_tiff
from selftaught.data.formats.transparency import flattened, with_backdrop
from selftaught.data.parts import file_of, split_frame, split_page, split_tile

T = TypeVar("T")
# Named, because Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "JPEG2000", "PPM")
TURNS = {  # EXIF orientation -> what sets the picture upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_scene_lock, _limit_lock = threading.Lock(), threading.Lock()


def read_header(path: Path, limit: int = MAX_VALUES) -> Header:
    """Return the header of a file, or of a tile, page or frame. An image of over `limit` values is refused."""
    scene, tile = split_tile(path.name)
    if tile:
        return _scene_header(*stamped(path.with_name(scene)))._replace(shape=(tile[3], tile[2]))
    video, frame = split_frame(path.name)
    if frame is not None:
        return Header(videos.frame_shape(path.with_name(video)), 3, False)
    return _past_pillows_limit(lambda: _file_header(path)).within(limit)


def decode(path: Path, at_least: int | None = None, limit: int = MAX_VALUES, plain: bool = False) -> Picture:
    """Return the upright picture in a file, or in a tile, page or frame.

    With `at_least`, a large JPEG may come back shrunk towards that side, which is far quicker. A `plain` picture
    is without its tags of scale and offset, its transparency shows white, and colour JPEG 2000 has 8 bits.
    """
    scene, tile = split_tile(path.name)
    if tile:
        return _cut(decode_scene(path.with_name(scene), plain), *tile)
    video, frame = split_frame(path.name)
    if frame is not None:
        return videos.read_frame(path.with_name(video), frame)
    picture = _past_pillows_limit(lambda: _decode_file(path, at_least, limit, plain))
    return with_backdrop(picture) if isinstance(picture, Raster) and not plain else picture


def decode_scene(path: Path, plain: bool = False) -> Picture:
    """Return a picture that is cut into tiles. It is kept for the next tile."""
    with _scene_lock:
        return _scene(*stamped(path), plain)


def upright_shape(path: Path, limit: int = MAX_VALUES) -> tuple[int, int]:
    """Return the upright height and width. The header tells them, unless a PNG's orientation follows its pixels."""
    shape = read_header(path, limit).shape
    if not path.is_file():  # a part of one
        return shape
    with path.open("rb") as file:
        if _kind(file) not in ("png", "deep_png"):
            return shape
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2**18))
        tail = file.read().rpartition(b"IDAT")[2]
        if not any(mark in tail for mark in (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp")):
            return shape
    return _shape(decode(path, limit=limit))


def _shape(picture: Picture) -> tuple[int, int]:
    return picture.values.shape[:2] if isinstance(picture, Raster) else picture.size[::-1]


def only_bands(picture: Picture, bands: Sequence[int] | None) -> Picture:
    """Return the picture with only these bands, counted from 1, in this order."""
    if not bands:
        return picture
    if not isinstance(picture, Raster):
        picture = Raster(np.atleast_3d(np.asarray(picture if picture.mode == "L" else picture.convert("RGB"))))
    if max(bands) > picture.values.shape[2]:
        raise ValueError(f"it has {picture.values.shape[2]} bands, so no band {max(bands)}")
    return picture.only([band - 1 for band in bands])


def forget_scenes() -> None:
    """Free the decoded scenes that are kept for cutting tiles."""
    _scene.cache_clear()


def stamped(path: Path) -> tuple[Path, int]:
    """Return the path with the time of its file's last change, as a key for caches."""
    return path, path.with_name(file_of(path.name)).stat().st_mtime_ns


@lru_cache(2)  # threads at the end of one scene and at the start of the next
def _scene(path: Path, changed: int, plain: bool) -> Picture:
    return decode(path, limit=MAX_SCENE_VALUES, plain=plain)


@lru_cache(64)
def _scene_header(path: Path, changed: int) -> Header:
    return read_header(path, MAX_SCENE_VALUES)


def _cut(scene: Picture, left: int, top: int, width: int, height: int) -> Picture:
    rows, columns = _shape(scene)
    if left + width > columns or top + height > rows:
        raise ValueError(f"the tile leaves its scene of {columns:,} x {rows:,} pixels")
    if isinstance(scene, Raster):
        return scene._replace(values=scene.values[top : top + height, left : left + width])
    return scene.crop((left, top, left + width, top + height))


def _file_header(path: Path) -> Header:
    path, page = _file_and_page(path)
    with path.open("rb") as file:
        kind = _kind(file)
        left_out = False
        index = 0
        if kind == "dicom":
            return arrays.dicom_header(file)
        if kind == "npy":
            return arrays.npy_header(path)
        if kind == "tiff":
            with open_tiff(file, page) as tiff:
                if not tiff.for_pillow:
                    return tiff.header
                left_out = tiff.header.left_out
                index = tiff.page.index
        with _open(file, kind, index) as image:
            header = _picture_header(image, file, kind)
            if jpeg2000.is_deep(image, file):
                header = header._replace(alpha=jpeg2000.alpha_of(image), measured=True)
            # Pillow turns a TIFF as it opens it. The base class's getexif does not load a PNG's pixels.
            orientation = None if kind == "tiff" else _orientation(lambda: Image.Image.getexif(image))
            return header._replace(shape=upright_size(*header.shape, orientation), left_out=left_out)


def _decode_file(path: Path, at_least: int | None, limit: int, plain: bool) -> Picture:
    path, page = _file_and_page(path)
    with path.open("rb") as file:
        kind = _kind(file)
        index = 0
        if kind == "dicom":
            return arrays.read_dicom(file, limit, plain)
        if kind == "npy":
            return arrays.read_npy(path, limit)
        if kind == "tiff":
            with open_tiff(file, page, plain) as tiff:
                if not tiff.for_pillow:
                    tiff.header.within(limit)
                    return tiff.read()
                index = tiff.page.index
        with _open(file, kind, index) as image:
            _picture_header(image, file, kind).within(limit)
            if not plain and jpeg2000.is_deep(image, file):
                return jpeg2000.read(image, file)
            return _deep_png(image, file) if kind == "deep_png" else _loaded(image, at_least, plain)


def _picture_header(image: Image.Image, file: BinaryIO, kind: str | None) -> Header:
    if kind == "deep_png":  # Pillow calls a grey one with alpha RGBA, so ask the file for its colour type
        file.seek(25)
        return Header(image.size[::-1], 1 if file.read(1)[0] in (0, 4) else 3, True)
    return Header(image.size[::-1], 1 if Image.getmodebase(image.mode) == "L" else 3, image.mode[0] in "IF")


def _loaded(image: Image.Image, at_least: int | None, plain: bool) -> Picture:
    if at_least:
        image.draft(None, (at_least, at_least))
    image.load()
    # Not `exif_transpose`, which writes the tags out again and fails on those of some cameras.
    if (turn := TURNS.get(_orientation(image.getexif) or 1)) is not None:
        image = image.transpose(turn)
    if image.mode[0] in "IF":
        return Raster(np.atleast_3d(np.asarray(image)))
    return flattened(image, plain) if image.has_transparency_data else image


def _deep_png(image: Image.Image, file: BinaryIO) -> Raster:
    """Read a 16-bit PNG with imagecodecs, since Pillow keeps only 8 bits of a colour one."""
    import imagecodecs

    logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on every interlaced file
    file.seek(0)
    values = np.atleast_3d(imagecodecs.png_decode(file.read()))
    return Raster(upright(values, _orientation(image.getexif)), "none" if values.shape[2] % 2 else "sure")


def _orientation(tags: Callable[[], Image.Exif]) -> int | None:
    try:
        return tags().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers show a picture whose tags are damaged
        return None


def _file_and_page(path: Path) -> tuple[Path, int | None]:
    name, page = split_page(path.name)
    return path if page is None else path.with_name(name), page


def _kind(file: BinaryIO) -> str | None:
    kind = kind_of(file.read(START))
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    if not size:
        raise ValueError("the file is empty")
    if size > MAX_BYTES and kind not in ("tiff", "npy"):
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}; save it as TIFF")
    return kind


def _open(file: BinaryIO, kind: str | None, page: int) -> Image.Image:
    if kind == "heic":
        need_reader("pillow_heif", "HEIC")
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        image = Image.open(file, formats=("HEIF",) if kind == "heic" else FORMATS)
    except UnidentifiedImageError:
        raise ValueError("not an image in a known format") from None
    if page:
        image.seek(page)
    return image


@contextmanager
def _without_size_warning() -> Iterator[None]:
    """Each thread adds a filter and takes it out again. With `catch_warnings`, threads restore each other's lists."""
    filters: Any = warnings.filters
    rule = ("ignore", None, Image.DecompressionBombWarning, None, 0)
    filters.insert(0, rule)
    try:
        yield
    finally:
        with suppress(ValueError):  # the caller has reset the filters meanwhile
            filters.remove(rule)


def _past_pillows_limit(read: Callable[[], T]) -> T:
    """Pillow refuses a photo of 200 megapixels, by a setting of the whole process. `Header.within` guards instead."""
    with _without_size_warning():
        try:
            return read()
        except Image.DecompressionBombError:
            with _limit_lock:
                usual = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = MAX_SCENE_VALUES // 2  # it refuses twice that
                try:
                    return read()
                except Image.DecompressionBombError:
                    raise ValueError(f"it has over {MAX_SCENE_VALUES:,} pixels; save it as smaller scenes") from None
                finally:
                    Image.MAX_IMAGE_PIXELS = usual
