"""Apply a run's colouriser, filler or enlarger to new images, and write the pictures."""

from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import tifffile
import torch
from PIL import Image
from torch import Tensor

from selftaught.atomic import replacing
from selftaught.data.files import Files, Skipped, find_images
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.devices import tuned
from selftaught.errors import require
from selftaught.model.painters import Filler, Painter
from selftaught.views import unit_range
from selftaught.workflows.outputs import claim, remember, unedited

MOST_PIXELS = 2**26  # in a picture that is written


def paint_all(painter: Painter, files: Files, out: Path, masks: str | Path | None) -> tuple[int, list[Skipped]]:
    """Each picture goes below `out`, under its image's name. Returns how many there are, and the files left out."""
    require(not masks or isinstance(painter, Filler), "--masks is for a model of inpainting.")
    require(not out.is_file() and out.suffix.lower() != ".csv", "This model makes pictures. Give a folder as --out.")
    pixels, skipped = painter.net.preprocessing.pixels, list(files.skipped)
    suffix = ".png" if pixels.channels in (1, 3) and not pixels.high else ".tif"
    stems = Counter(map(_stem, files))
    targets = [
        claim(out / ((name if stems[_stem(name)] > 1 else _stem(name)) + suffix), [suffix], unedited) for name in files
    ]
    found = find_images(masks) if masks else Files.of(Path(), [])
    holes = {_stem(name): found.root / name for name in found}
    missing = [name for name in files if masks and _stem(name) not in holes]
    require(not missing, f"{masks} has no mask for {''.join(missing[:1])}. Name each mask as its image is named.")

    read, device = partial(_read, pixels=pixels, factor=painter.options.factor), painter.net.device
    written = 0
    with torch.no_grad(), tuned(device):
        for row, image in read_all(read, files, skipped, "Painting", chunk=1):
            x = unit_range(torch.tensor(image, device=device))[None]
            picture = painter.paint(x, _holes(holes.get(_stem(files.name(row))), x))[0]
            _write(targets[row], picture.cpu().numpy(), pixels)
            written += 1
    if not written:
        raise files.none_readable(skipped)
    return written, skipped


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _read(path: Path, pixels: Pixels, factor: int) -> np.ndarray:
    image, _ = pixels.read(path, None)
    if image[0].size * factor**2 > MOST_PIXELS:
        raise ValueError(f"its picture would have over {MOST_PIXELS:,} pixels; cut it up first")
    return image


def _holes(mask: Path | None, x: Tensor) -> Tensor:
    """Where the mask is not black; without one, the middle quarter."""
    height, width = x.shape[2:]
    if mask is None:
        holes = torch.zeros_like(x[:, :1], dtype=torch.bool)
        holes[..., height // 4 : height - height // 4, width // 4 : width - width // 4] = True
        return holes
    values, _ = Pixels(1, (0.0,), (255.0,)).read(mask, None)
    require(values.shape[1:] == (height, width), f"The mask {mask} must be {width} x {height}, as its image is.")
    return torch.tensor(values > values.max() / 2, device=x.device)[None]


def _write(path: Path, picture: np.ndarray, pixels: Pixels) -> None:
    """Deep images go back to the units that they came in, as floats."""
    values = picture.transpose(1, 2, 0)
    if pixels.high:
        values = (pixels.low + values * np.subtract(pixels.high, pixels.low or 0)).astype(np.float32)
    else:
        values = (255 * values).round().astype(np.uint8)
    values = values[..., 0] if pixels.channels == 1 else values
    with replacing(path) as part:
        if path.suffix == ".png":
            Image.fromarray(values).save(part, "PNG")
        else:
            tifffile.imwrite(
                part, values, photometric="minisblack", planarconfig="contig" if values.ndim == 3 else None
            )
    remember(path)
