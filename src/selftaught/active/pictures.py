"""Images as a browser can show them, whatever their format, depth and number of bands."""

import io
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from selftaught.data.files import Files
from selftaught.data.formats.decode import upright_shape
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.errors import UserError, require

SIDE = 384  # pixels of a picture in the grid, which is enough for a dense screen
LARGEST = 8192  # at full detail; browsers refuse much more
MID_GREY = 0.4
MULTISPECTRAL = 7  # bands, from which the fourth, third and second are red, green and blue on the usual satellites


@dataclass(frozen=True)
class Picture:
    """A request for an image. `bands` names one or three of them, counted from 1, or is empty."""

    name: str
    bands: str = ""
    full: bool = False


class Pictures:
    """All the images are shown on the one scale that the model reads them on, so their brightness can be compared."""

    def __init__(self, files: Files, pixels: Pixels) -> None:
        self.root = files.root
        self.pixels = pixels
        some = files.take(np.arange(len(files))[:16])
        found = [image for _, image in read_all(partial(pixels.read, side=32, quick=True), some, [], "Reading")]
        self.shape = float(np.clip(np.median([aspect for _, aspect in found] or 1), 0.5, 2))
        self.gamma = 1.0
        if pixels.high and found:  # a few bright clouds or cells would leave all else nearly black
            middle = np.median([image[self._bands("")] for image, _ in found])
            self.gamma = min(1.0, math.log(MID_GREY) / math.log(np.clip(middle, 0.05, 0.9)))

    def encode(self, wanted: Picture) -> tuple[bytes, str]:
        """Return the picture's bytes and their media type."""
        bands = self._bands(wanted.bands)
        path = self.root / wanted.name
        try:
            shape = upright_shape(path)
            scale = (LARGEST if wanted.full else SIDE) / max(shape)
            smaller = (max(1, round(scale * shape[0])), max(1, round(scale * shape[1]))) if scale < 1 else None
            values = self.pixels.read(path, smaller, quick=True)[0][bands]  # (3, H, W)
        except Exception as error:  # decoders raise every kind of error on a file that has changed
            raise UserError(f"Cannot read {wanted.name}: {error}") from None
        if values.dtype != np.uint8:
            values = (255 * values.clip(0, 1) ** self.gamma).round().astype(np.uint8)
        kind = "png" if wanted.full else "jpeg"
        file = io.BytesIO()
        Image.fromarray(values.transpose(1, 2, 0)).save(file, kind, compress_level=1, quality=90, subsampling=0)
        return file.getvalue(), f"image/{kind}"

    def _bands(self, text: str) -> list[int]:
        """Return the channels to show as red, green and blue."""
        channels = self.pixels.channels
        usual = "4,3,2" if channels >= MULTISPECTRAL else "1,2,3" if channels >= 3 else "1"
        numbers = [number.strip() for number in (text or usual).split(",")]
        is_known = len(numbers) in (1, 3) and {*numbers} <= {str(band + 1) for band in range(channels)}
        require(is_known, f"Name one band or three, from 1 to {channels}, such as {usual}.")
        return [int(number) - 1 for number in numbers] * (3 // len(numbers))
