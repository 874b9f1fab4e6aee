"""Restoration: a picture for each image, from a run's colouriser, filler or enlarger."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from PIL import Image
from torch import Tensor

from selftaught.atomic import replacing
from selftaught.data.files import Files, find_images, stem
from selftaught.data.labels.masks import read_mask
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.devices import tuned
from selftaught.errors import UserError, require
from selftaught.model.painters import Colouriser, Enlarger, Filler, Painter
from selftaught.runs.outputs import claim_pictures, remember
from selftaught.tasks.base import Task, Written
from selftaught.views import unit_range

MOST_PIXELS = 2**26  # in a picture that is written


class Restore(Task):
    """The targets are the images themselves, so pretraining learns this task and there are no labels to read."""

    nets = (Colouriser, Filler, Enlarger)
    predict_options = ("masks",)

    @torch.no_grad()
    def predict(self, net: Painter, files: Files, out: Path, **options: Any) -> Written:
        """Write a picture below `out` for each image, under its name."""
        require(not options or isinstance(net, Filler), "--masks is for a model of inpainting.")
        pixels = net.net.preprocessing.pixels
        paths = claim_pictures(out, files, ".png" if pixels.channels in (1, 3) and not pixels.high else ".tif")
        masks = _masks_for(files, options["masks"]) if options else {}
        read = partial(_read, pixels=pixels, factor=net.options.factor)
        skipped = list(files.skipped)
        with tuned(net.net.device):
            for row, image in read_all(read, files, skipped, "Painting", chunk=1):
                x = unit_range(torch.tensor(image, device=net.net.device))[None]  # (1, channels, height, width)
                picture = net.paint(x, _holes(masks.get(stem(files.name(row))), x))[0]
                _write(paths[row], picture.cpu().numpy(), pixels)
        return Written(len(files) + len(files.skipped) - len(skipped), Counter(), skipped)


def _masks_for(files: Files, folder: str | Path) -> dict[str, Path]:
    found = find_images(folder)
    masks = {stem(name): found.root / name for name in found}
    missing = next((name for name in files if stem(name) not in masks), None)
    require(not missing, f"{folder} has no mask for {missing}. Name each mask as its image is named.")
    return masks


def _read(path: Path, pixels: Pixels, factor: int) -> np.ndarray:
    image, _ = pixels.read(path, None)
    if image[0].size * factor**2 > MOST_PIXELS:
        raise ValueError(f"its picture would have over {MOST_PIXELS:,} pixels; cut it up first")
    return image


def _holes(mask: Path | None, x: Tensor) -> Tensor:
    """Mark where the mask is neither black nor transparent; without a mask, the middle quarter."""
    height, width = x.shape[2:]
    if mask is None:
        holes = torch.zeros_like(x[:, :1], dtype=torch.bool)
        holes[..., height // 4 : height - height // 4, width // 4 : width - width // 4] = True
        return holes
    try:
        values = read_mask(mask, binary=True)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the mask {mask} ({error}). Save it as PNG.") from error
    require(values.shape == (height, width), f"The mask {mask} must be {width} x {height}, as its image is.")
    return torch.tensor(values > 0, device=x.device)[None, None]


def _write(path: Path, picture: np.ndarray, pixels: Pixels) -> None:
    """Write a picture. A deep one goes back to the units that it came in, as floats."""
    values = picture.transpose(1, 2, 0)
    values = pixels.in_units(picture).transpose(1, 2, 0) if pixels.high else (255 * values).round().astype(np.uint8)
    values = values[..., 0] if pixels.channels == 1 else values
    with replacing(path) as part:
        if path.suffix == ".png":
            Image.fromarray(values).save(part, "PNG")
        else:
            tifffile.imwrite(
                part, values, photometric="minisblack", planarconfig="contig" if values.ndim == 3 else None
            )
    remember(path, "predict")
