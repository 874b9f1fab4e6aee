"""A user's renders, with their depth, normals and edges, dealt out beside the real images."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from selftaught.data.batches import Batch, Images
from selftaught.data.files import Files, find_images
from selftaught.data.store import Store, open_store
from selftaught.data.survey import survey
from selftaught.errors import require

FOLDERS = {"render": "image", "depth": "depth", "normal": "normal", "edge": "edge"}


class WithRenders(Images):
    """Item i + k * len(self) is the real image i and the render k."""

    def __init__(self, real: Images, layers: dict[str, Store]) -> None:
        super().__init__(real.store, real.device, real.rows)
        self.real, self.layers = real, {name: Images(store, real.device) for name, store in layers.items()}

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
    """Files belong together if their paths agree but for the extension. Normals span -1 to 1 over the file's range."""
    needed = [name for name in ("image", "depth", "normal") if not (folder / name).is_dir()]
    require(not needed, f"{folder} lacks the folders {', '.join(needed)}. Renders need image, depth and normal.")
    found = {layer: find_images(folder / name) for layer, name in FOLDERS.items() if (folder / name).is_dir()}
    stems, stores = [_stem(name) for name in found["render"]], {}
    for layer, files in found.items():
        names = {_stem(name): name for name in files}
        missing = [stem for stem in stems if stem not in names]
        require(
            not missing,
            f"{files.root} has no file for the render {''.join(missing[:1])}. Add it, or remove the render.",
        )
        files = Files.of(files.root, [names[stem] for stem in stems])
        pixels = survey(files)
        require(layer != "normal" or pixels.channels == 3, f"The files in {files.root} must have three bands: x, y, z.")
        if pixels.low and pixels.high and layer != "render":  # zero must stay zero, which stretching would not leave it
            top = max(pixels.high)
            span = (
                (0.0, top)
                if layer != "normal"
                else (-1.0, 1.0)
                if min(pixels.low) < 0
                else (0.0, 65535.0 if top > 2 else 1.0)
            )
            pixels = replace(pixels, low=span[:1] * pixels.channels, high=span[1:] * pixels.channels)
        stores[layer] = open_store(files, side, pixels)
        for item in stores[layer].files.skipped:
            require(False, f"Cannot read {files.root / item.path}: {item.reason}. Replace it, or remove the render.")
    return stores


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))
