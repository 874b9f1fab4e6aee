"""The pictures of `predict --heatmaps`: each image at its own size, under its heat map."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from selftaught.atomic import replacing
from selftaught.console import progress_bar
from selftaught.data.files import Files
from selftaught.data.pixels import Pixels
from selftaught.runs.outputs import claim_pictures, remember
from selftaught.views.heat import with_heat


def claim_heatmaps(folder: str | Path | None, files: Files) -> dict[str, Path]:
    """Return where each file's picture goes, by the file's name, or nothing if no `folder` is given."""
    paths = claim_pictures(Path(folder).expanduser(), files, ".png", "--heatmaps") if folder else []
    return dict(zip(files, paths, strict=False))


def write_heatmaps(pictures: dict[str, Path], files: Files, maps: Iterable[np.ndarray], pixels: Pixels) -> None:
    """Draw each file under its map, whose values run from 0, which stays clear, to 1."""
    with progress_bar() as bar:
        for name, heat in bar.track(zip(files, maps, strict=True), len(files), description="Drawing heat maps"):
            image = torch.tensor(pixels.read(files.root / name, None)[0])
            drawn = with_heat(image, heat).mul_(255).round_().byte().permute(1, 2, 0).numpy()
            with replacing(pictures[name]) as part:
                Image.fromarray(drawn).save(part, "PNG", compress_level=1)
            remember(pictures[name], "predict")
