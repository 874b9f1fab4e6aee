"""This module tells what kind of image a file holds from its first bytes."""

import re

START = 132  # bytes that tell
SIGNATURES = {
    # First, since it may begin as a TIFF does. Older scanners write no preamble, and begin with the first tag.
    "dicom": rb".{128}DICM|[\x02\x08]\0[\0-\x20]\0(?:[A-Z]{2}|[^\0]\0\0\0)",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "npy": rb"\x93NUMPY",
    "deep_png": rb"\x89PNG.{20}\x10",
    "png": rb"\x89PNG",
    "heic": rb".{4}ftyp(?!.{0,21}avi).{0,21}he[iv]",
    "picture": rb"\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|.{4}ftypavi",
}
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (kind.encode(), mark) for kind, mark in SIGNATURES.items()), re.DOTALL)


def kind_of(start: bytes) -> str | None:
    """Return the key in `SIGNATURES` that these bytes match. Formats with too short a signature give None too."""
    return match.lastgroup if (match := _ANY.match(start)) else None
