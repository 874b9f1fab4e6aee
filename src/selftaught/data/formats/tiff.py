"""This module tells which pages of a TIFF are pictures, and reads those that are deep or have many bands or pages."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from selftaught.data.formats.raster import Alpha, Header, Picture, Raster, scale_of, upright, upright_size

ORIENTATION, GDAL_METADATA, GDAL_NODATA = 274, 42112, 42113
WHITE_IS_ZERO, GREY, RGB, CMYK, LAB = 0, 1, 2, 5, 8
COLOUR_MODES = {(CMYK, 4): "CMYK", (LAB, 3): "LAB"}  # photometric and samples -> Pillow's mode
SIGNED, PREMULTIPLIED, STRAIGHT = 2, (1,), (2,)
THUMBNAIL = 256  # the longest side of one that is not marked as such


class Tiff:
    """This is one image of an open TIFF: all its pages as bands, or else the page of that `number`, counted from 1.

    A `plain` one ignores GDAL's scale and offset.
    """

    def __init__(self, file: Any, number: int | None, plain: bool) -> None:
        self.stacks = _pictures(file.series)
        left_out = len(self.stacks) < sum(len(series.levels) for series in file.series)
        if number is not None:
            pages = _pages(self.stacks)
            if not 1 <= number <= len(pages):
                raise ValueError(f"it has {len(pages)} pages, so no page {number}")
            self.stacks = [pages[number - 1].aspage()]
        if not _alike(self.stacks):
            raise ValueError("its pages differ in size; name each in a CSV, as in a.tif#page=1, or save them apart")
        self.page = page = self.stacks[0].keyframe
        planes = sum(stack.size for stack in self.stacks) // (page.imagelength * page.imagewidth)
        deep = page.bitspersample > 8 or page.sampleformat == SIGNED
        one_page = planes == page.samplesperpixel
        measurements = page.photometric in (GREY, RGB) and planes > (3 if page.photometric == RGB else 1)
        self.scale = None if plain or page.photometric not in (GREY, RGB) else self._scale(planes)
        scaled = self.scale is not None
        self.for_pillow = one_page and not (deep or measurements or scaled or page.is_subifd)
        self.mode = COLOUR_MODES.get((page.photometric, planes)) if one_page and page.dtype == np.uint16 else None
        claimed = one_page and planes in (2, 4) and tuple(page.extrasamples) in (PREMULTIPLIED, STRAIGHT)
        shape = upright_size(page.imagelength, page.imagewidth, page.tags.valueof(ORIENTATION))
        bands = 3 if self.mode else planes - claimed  # CMYK and Lab become 8-bit RGB
        self.header = Header(shape, bands, deep and not self.mode, "claimed" if claimed else "none", left_out, scaled)

    def read(self) -> Picture:
        """Decode the image, and set it upright."""
        page = self.page
        # By default tifffile holds hundreds of megabytes of the file beside the result.
        stacks = [
            np.moveaxis(stack.asarray(buffersize=2**24), (stack.axes.index("Y"), stack.axes.index("X")), (0, 1))
            for stack in self.stacks
        ]
        stacks = [stack.reshape(*stack.shape[:2], -1) for stack in stacks]
        values = np.concatenate(stacks, axis=2) if len(stacks) > 1 else stacks[0]
        values = upright(values, page.tags.valueof(ORIENTATION))
        if self.mode:  # colours for print are no measurements
            return Image.frombytes(self.mode, values.shape[1::-1], (values >> 8).astype(np.uint8).tobytes())
        if page.bitspersample < 8:
            values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
        if page.photometric == WHITE_IS_ZERO and values.dtype.kind == "u":
            values = 2 ** max(page.bitspersample, 8) - 1 - values
        values = values if self.header.deep else values.astype(np.uint8, copy=False)
        return Raster(values, self._alpha(values), self._nodata(), self.scale)

    def _alpha(self, values: np.ndarray) -> Alpha:
        """No premultiplied colour exceeds its alpha, which tells it from a band that is marked so."""
        marked = self.header.alpha == "claimed" and tuple(self.page.extrasamples) == PREMULTIPLIED
        return "premultiplied" if marked and (values <= values[..., -1:]).all() else self.header.alpha

    def _scale(self, planes: int) -> np.ndarray | None:
        """Read each band's scale and offset from GDAL's metadata. Every page describes its own samples."""
        if GDAL_METADATA not in self.page.tags:
            return None
        found = {"scale": [1.0] * planes, "offset": [0.0] * planes}
        samples = self.page.samplesperpixel
        pages = [self.page] if planes == samples else [page.aspage() for page in _pages(self.stacks)]
        for number, page in enumerate(pages):
            for attributes, text in re.findall(r"<Item\b([^>]*)>([^<]*)</Item>", page.tags.valueof(GDAL_METADATA, "")):
                item = dict(re.findall(r"""(\w+)=["']([^"']*)""", attributes))
                if item.get("role") in found and (sample := int(item.get("sample", 0))) < samples:
                    found[item["role"]][number * samples + sample] = float(text.replace(",", "."))
        return scale_of(found["scale"], found["offset"])

    def _nodata(self) -> float | None:
        """Read GDAL's no-data tag. tifffile's `nodata` gives 0 for the lowest float, and for -9999.0 among integers."""
        if not (self.header.deep or self.header.measured):
            return None
        try:
            return float(self.page.tags.valueof(GDAL_NODATA).replace(",", "."))
        except (AttributeError, ValueError):  # no such tag, or no number in it
            return None


@contextmanager
def open_tiff(file: BinaryIO, number: int | None, plain: bool = False) -> Iterator[Tiff]:
    """Open the page `number` of a TIFF, or all its pages as one image."""
    with _open(file) as tiff:
        yield Tiff(tiff, number, plain)


def separate_pages(path: Path) -> int:
    """Return how many images a TIFF's pages make if they cannot be the bands of one, and otherwise 0."""
    try:
        with _open(path) as tiff:
            stacks = _pictures(tiff.series)
            return 0 if _alike(stacks) else len(_pages(stacks))
    except Exception:  # decoding will say what is wrong
        return 0


def _pictures(series: list[Any]) -> list[Any]:
    """Return the series that are not thumbnails, overviews, masks or photos of a slide's label."""
    if not series:
        raise ValueError("it has no picture, or is cut short")
    if _alike(series):
        return series
    largest = max((stack.keyframe for stack in series), key=lambda page: page.imagelength * page.imagewidth)
    return [stack for stack in series if stack.keyframe is largest or not _accessory(stack, largest)]


def _accessory(stack: Any, largest: Any) -> bool:
    page = stack.keyframe
    if page.is_reduced or page.is_mask or stack.name in ("Thumbnail", "Label", "Macro"):
        return True
    scale = page.imagewidth / largest.imagewidth
    small = scale <= 1 / 4 and max(page.imagelength, page.imagewidth) <= THUMBNAIL
    in_proportion = abs(page.imagelength - scale * largest.imagelength) < 2
    return small and in_proportion and len(stack) == 1 and page.bitspersample <= 8


def _alike(stacks: list[Any]) -> bool:
    return len({stack.keyframe.shape for stack in stacks}) == 1


def _pages(stacks: list[Any]) -> list[Any]:
    return sorted((page for stack in stacks for page in stack.pages), key=lambda page: page.treeindex)


def _open(source: Path | BinaryIO) -> Any:
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.ERROR)  # it remarks on tags that play no part here
    return tifffile.TiffFile(source)
