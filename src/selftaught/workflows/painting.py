"""Apply a run's colouriser, filler or enlarger to new images, and write the pictures."""

from functools import partial
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image
from torch import Tensor

from selftaught.atomic import replacing
from selftaught.data.files import Files, Skipped, find_images, stem
from selftaught.data.labels.masks import read_mask
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.devices import tuned
from selftaught.errors import UserError, require
from selftaught.model.painters import Painter
from selftaught.views import unit_range
from selftaught.workflows.outputs import claim_pictures, remember

MOST_PIXELS = 2**26  # in a picture that is written


def paint_all(painter: Painter, files: Files, out: Path, masks: str | Path | None, skipped: list[Skipped]) -> int:
    """Each picture goes below `out`, under its image's name. Returns how many there are."""
    pixels = painter.net.preprocessing.pixels
    suffix = ".png" if pixels.channels in (1, 3) and not pixels.high else ".tif"
    targets = claim_pictures(out, files, suffix)
    found = find_images(masks) if masks else Files.of(Path(), [])
    holes = {stem(name): found.root / name for name in found}
    missing = [name for name in files if masks and stem(name) not in holes]
    require(not missing, f"{masks} has no mask for {''.join(missing[:1])}. Name each mask as its image is named.")

    read, device = partial(_read, pixels=pixels, factor=painter.options.factor), painter.net.device
    written = 0
    with torch.no_grad(), tuned(device):
        for row, image in read_all(read, files, skipped, "Painting", chunk=1):
            x = unit_range(torch.tensor(image, device=device))[None]
            picture = painter.paint(x, _holes(holes.get(stem(files.name(row))), x))[0]
            _write(targets[row], picture.cpu().numpy(), pixels)
            written += 1
    return written


def _read(path: Path, pixels: Pixels, factor: int) -> np.ndarray:
    image, _ = pixels.read(path, None)
    if image[0].size * factor**2 > MOST_PIXELS:
        raise ValueError(f"its picture would have over {MOST_PIXELS:,} pixels; cut it up first")
    return image


def _holes(mask: Path | None, x: Tensor) -> Tensor:
    """Where the mask is neither black nor transparent; without one, the middle quarter."""
    height, width = x.shape[2:]
    if mask is None:
        holes = torch.zeros_like(x[:, :1], dtype=torch.bool)
        holes[..., height // 4 : height - height // 4, width // 4 : width - width // 4] = True
        return holes
    try:
        marked = read_mask(mask, binary=True)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the mask {mask} ({error}). Save it as PNG.") from error
    require(marked.shape == (height, width), f"The mask {mask} must be {width} x {height}, as its image is.")
    return torch.tensor(marked > 0, device=x.device)[None, None]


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
