"""TIFFs that hold measurements: deep, or with many bands or pages."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from selftaught.data.raster import Header, Raster, upright, upright_size

if TYPE_CHECKING:
    import tifffile

ORIENTATION, GDAL_NODATA = 274, 42113


def header(path: Path) -> Header | None:
    """None for an ordinary picture, which Pillow reads."""
    with _open(path) as tiff:
        page = tiff.series[0].keyframe
        if any(series.keyframe.shape != page.shape for series in tiff.series):
            raise ValueError("its pages differ in size; save each as a file of its own")
        planes = sum(series.size for series in tiff.series) // (page.imagelength * page.imagewidth)
        deep, one_page = page.bitspersample > 8, planes == page.samplesperpixel
        measurements = page.photometric in (1, 2) and planes > (3 if page.photometric == 2 else 1)
        if one_page and not deep and not measurements:
            return None
        claimed = one_page and planes in (2, 4) and tuple(page.extrasamples) in ((1,), (2,))
        shape = upright_size(page.imagelength, page.imagewidth, page.tags.valueof(ORIENTATION))
        return Header(shape, planes - claimed, deep, "claimed" if claimed else "none")


def read(path: Path, found: Header) -> Raster:
    with _open(path) as tiff:
        page = tiff.series[0].keyframe
        stacks = [np.moveaxis(s.asarray(), (s.axes.index("Y"), s.axes.index("X")), (0, 1)) for s in tiff.series]
        stacks = [stack.reshape(*stack.shape[:2], -1) for stack in stacks]
        values = np.concatenate(stacks, axis=2) if len(stacks) > 1 else stacks[0]
        if page.bitspersample < 8:
            values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
        if page.photometric == 0 and values.dtype.kind == "u":  # zero is white
            values = 2 ** max(page.bitspersample, 8) - 1 - values
        values = values if found.deep else values.astype(np.uint8, copy=False)
        nodata = page.nodata if found.deep and GDAL_NODATA in page.tags else None
        return Raster(upright(values, page.tags.valueof(ORIENTATION)), found.alpha, nodata)


def _open(path: Path) -> "tifffile.TiffFile":
    import tifffile

    return tifffile.TiffFile(path)
