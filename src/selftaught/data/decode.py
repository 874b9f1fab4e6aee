"""One file to upright pixels. Pillow reads 8-bit pictures; deeper ones and those of many bands become arrays."""

import logging
import threading
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from selftaught.data import arrays, tiff, videos
from selftaught.data.parts import split_frame, split_tile
from selftaught.data.raster import MAX_SCENE_VALUES, MAX_VALUES, Header, Raster, need_reader, upright, upright_size

# Named, because Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "JPEG2000", "PPM")
Picture = Image.Image | Raster
_scene_lock = threading.Lock()


def read_header(path: Path, limit: int = MAX_VALUES) -> Header:
    scene, tile = split_tile(path.name)
    if tile:
        return _scene_header(*_stamped(path.with_name(scene)))._replace(shape=(tile[3], tile[2]))
    video, frame = split_frame(path.name)
    if frame is not None:
        return Header(videos.frame_shape(path.with_name(video)), 3, False)
    start = _first_bytes(path)
    if header := _array_header(path, start):
        return header.within(limit)
    with _open(path, start) as image:
        # Pillow calls a 16-bit grey PNG with alpha RGBA, so ask the file for its colour type.
        grey = start[25] in (0, 4) if _is_deep_png(start) else Image.getmodebase(image.mode) == "L"
        # Pillow turns a TIFF as it opens it. The base class's getexif does not load a PNG's pixels.
        orientation = None if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        shape = upright_size(image.height, image.width, orientation)
        return Header(shape, 1 if grey else 3, _is_deep_png(start) or image.mode[0] in "IF")


def decode(path: Path, at_least: int | None = None, limit: int = MAX_VALUES) -> Picture:
    """The picture in a file. With `at_least`, a large JPEG may come back smaller, which is far quicker."""
    scene, tile = split_tile(path.name)
    if tile:
        with _scene_lock:
            return _cut(_scene(*_stamped(path.with_name(scene))), *tile)
    video, frame = split_frame(path.name)
    if frame is not None:
        return videos.read_frame(path.with_name(video), frame)
    start = _first_bytes(path)
    if header := _array_header(path, start):
        header.within(limit)
        return (
            tiff.read(path, header)
            if _is_tiff(start)
            else arrays.read_npy(path)
            if _is_npy(start)
            else arrays.read_dicom(path)
        )
    with _open(path, start) as image:
        if _is_deep_png(start):  # Pillow keeps only 8 bits of a colour one
            import imagecodecs

            logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on every interlaced file
            values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            return Raster(upright(values, orientation), "none" if values.shape[2] % 2 else "sure")
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":
            return Raster(np.atleast_3d(np.asarray(image)))
        if image.has_transparency_data:
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image


def only_bands(picture: Picture, bands: Sequence[int] | None) -> Picture:
    """Those bands, counted from 1, in that order."""
    if not bands:
        return picture
    if not isinstance(picture, Raster):
        picture = Raster(np.atleast_3d(np.asarray(picture if picture.mode == "L" else picture.convert("RGB"))))
    if max(bands) > picture.values.shape[2]:
        raise ValueError(f"it has {picture.values.shape[2]} bands, so no band {max(bands)}")
    return Raster(picture.values[..., [band - 1 for band in bands]], "none", picture.nodata)


def upright_shape(path: Path) -> tuple[int, int]:
    """Height and width, of a file that decodes."""
    picture = decode(path)
    return picture.values.shape[:2] if isinstance(picture, Raster) else picture.size[::-1]


def _stamped(path: Path) -> tuple[Path, int]:
    return path, path.stat().st_mtime_ns


@lru_cache(2)  # threads at the end of one scene and at the start of the next
def _scene(path: Path, changed: int) -> Picture:
    return decode(path, limit=MAX_SCENE_VALUES)


@lru_cache(64)
def _scene_header(path: Path, changed: int) -> Header:
    return read_header(path, MAX_SCENE_VALUES)


def forget_scenes() -> None:
    _scene.cache_clear()


def _cut(scene: Picture, left: int, top: int, width: int, height: int) -> Picture:
    if isinstance(scene, Raster):
        return scene._replace(values=scene.values[top : top + height, left : left + width])
    return scene.crop((left, top, left + width, top + height))


def _array_header(path: Path, start: bytes) -> Header | None:
    """None for what Pillow reads."""
    if start[128:132] == b"DICM":  # first, since it may begin as a TIFF does
        return arrays.dicom_header(path)
    return tiff.header(path) if _is_tiff(start) else arrays.npy_header(path) if _is_npy(start) else None


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(132)
    if not start:
        raise ValueError("the file is empty")
    return start


def _is_tiff(start: bytes) -> bool:
    return start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+") and start[128:132] != b"DICM"


def _is_npy(start: bytes) -> bool:
    return start.startswith(b"\x93NUMPY")


def _is_deep_png(start: bytes) -> bool:
    return start.startswith(b"\x89PNG") and start[24:25] == b"\x10"


def _open(path: Path, start: bytes) -> Image.Image:
    formats: tuple[str, ...] = FORMATS
    if start[4:8] == b"ftyp" and b"avi" not in start[8:32] and (b"hei" in start[8:32] or b"hev" in start[8:32]):
        need_reader("pillow_heif", "HEIC")
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ("HEIF",)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=formats)  # still refuses more than 179 million pixels
    except UnidentifiedImageError:
        raise ValueError("not an image in a known format") from None
