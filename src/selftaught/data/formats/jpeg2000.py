"""This module reads JPEG 2000 files of several deep bands, of which Pillow would keep only the top 8 bits."""

from typing import BinaryIO

from PIL import Image

from selftaught.data.formats.raster import Alpha, Raster

CODESTREAM = b"\xff\x4f\xff\x51"  # the first marker, and that of the sizes
DEPTH_AT = 42  # from there to the byte that holds the first band's bits, less one


def is_deep(image: Image.Image, file: BinaryIO) -> bool:
    """Tell whether an open picture is such a file."""
    if image.format != "JPEG2000" or image.mode not in ("RGB", "RGBA"):
        return False
    file.seek(0)
    start = file.read(2**20)  # georeferences and profiles come before the pixels
    place = start.find(CODESTREAM)
    return 0 <= place < len(start) - DEPTH_AT and start[place + DEPTH_AT] % 128 >= 8


def alpha_of(image: Image.Image) -> Alpha:
    """Return what the fourth band may be, if there is one. In satellite images it is infrared."""
    return "claimed" if image.mode == "RGBA" else "none"


def read(image: Image.Image, file: BinaryIO) -> Raster:
    """Decode every bit of the file."""
    import imagecodecs

    file.seek(0)
    return Raster(imagecodecs.jpeg2k_decode(file.read()), alpha_of(image))
