"""This module reads a user's synthetic renders, with their depth, normals and edges, to go beside real images."""

from pathlib import Path

import numpy as np

from selftaught.data.batches import Batch, Images
from selftaught.data.files import Files, find_images, stem
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.data.store import Store, open_store
from selftaught.data.survey import some_values, survey
from selftaught.errors import UserError, require

FOLDERS = {"render": "image", "depth": "depth", "normal": "normal", "edge": "edge"}
NO_SURFACE = 65_000  # renderers mark the sky with a depth beyond this, or with zero or NaN


class WithRenders(Images):
    """This source adds a random render to each real image. Item i + k * len(self) is the image i and the render k."""

    def __init__(self, real: Images, layers: dict[str, Store]) -> None:
        vars(self).update(vars(real))  # building them again would put a second copy on the GPU
        self.real = real
        self.layers = {name: Images(store, real.device) for name, store in layers.items()}

    def __reduce__(self) -> tuple[type, tuple]:
        return WithRenders, (self.real, {name: layer.store for name, layer in self.layers.items()})

    def order(self, rng: np.random.Generator) -> np.ndarray:
        return super().order(rng) + len(self) * rng.integers(len(self.layers["render"]), size=len(self))

    def batch(self, items: np.ndarray) -> Batch:
        renders, real = np.divmod(items, len(self))
        layers = {name: layer.batch(renders) for name, layer in self.layers.items()}
        images = {name: layer["images"] for name, layer in layers.items()}
        return super().batch(real) | images | {"render_aspect": layers["render"]["aspect"]}


def read_renders(folder: Path, side: int) -> dict[str, Store]:
    """Return a store for each layer in `folder`: render, depth, normal and perhaps edge.

    Files belong together if their paths agree but for the extension. Normals span -1 to 1 over the file's range.
    """
    needed = [name for name in ("image", "depth", "normal") if not (folder / name).is_dir()]
    require(not needed, f"{folder} lacks the folders {', '.join(needed)}. Renders need image, depth and normal.")
    found = {layer: find_images(folder / name) for layer, name in FOLDERS.items() if (folder / name).is_dir()}
    stems = [stem(name) for name in found["render"]]
    stores = {}
    for layer, files in found.items():
        names = {stem(name): name for name in files}
        for name in stems:
            require(name in names, f"{files.root} has no file for the render {name}. Add it, or remove the render.")
        files = Files.of(files.root, [names[name] for name in stems])
        stores[layer] = open_store(files, side, survey(files) if layer == "render" else _unstretched(files, layer))
        if skipped := stores[layer].files.skipped:
            raise UserError(f"Cannot read {files.root / skipped[0].path}: {skipped[0].reason}. Replace it.")
    return stores


def _unstretched(files: Files, layer: str) -> Pixels:
    """Return a rule for reading a layer that keeps zero at zero, as depths and normals need."""
    pixels = survey(files)
    require(layer != "normal" or pixels.channels == 3, f"The files in {files.root} must have three bands: x, y, z.")
    if not pixels.high:
        return pixels
    sample = [values for _, values in read_all(some_values, files.sample(64), [], "Reading values")]
    values = np.concatenate([values.ravel() for values, _, _ in sample])
    if layer == "normal":
        low = -1.0 if np.nanmin(values) < 0 else 0.0
        high = sample[0][1]  # the full scale of the files' type
    else:
        low = 0.0
        high = float(values[values < NO_SURFACE].max(initial=1e-6))
    return Pixels(pixels.channels, (low,) * pixels.channels, (high,) * pixels.channels, pixels.reads_8_bit)
