"""Apply a segmenter or a detector to image files, at each file's own size."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor

from selftaught.atomic import replacing
from selftaught.data.files import Files, Skipped
from selftaught.data.formats.decode import upright_shape
from selftaught.data.parallel import read_all
from selftaught.data.tables import write_csv
from selftaught.devices import tuned
from selftaught.model import Preprocessing
from selftaught.model.dense import Detector, Locator, Segmenter
from selftaught.views import unit_range
from selftaught.workflows.outputs import claim, claim_pictures, remember, unedited

CONFIDENT = 0.4  # the least confidence of a box that is written or drawn


@torch.no_grad()
def locate(net: Locator, files: Files, skipped: list[Skipped]) -> Iterator[tuple[int, np.ndarray]]:
    """Each readable file's row, and what the network finds in it."""
    read, device = partial(_read, steps=net.net.preprocessing), net.net.device
    net.eval()
    with tuned(device):
        for row, (image, shape) in read_all(read, files, skipped, "Reading images", 8):
            yield row, net.find(unit_range(torch.tensor(image, device=device))[None], shape).cpu().numpy()


def write_masks(net: Segmenter, files: Files, out: Path, skipped: list[Skipped]) -> dict[int, np.ndarray]:
    """PNGs with the values, or colours, that the training masks had. Returns the classes in each."""
    targets, names, held = claim_pictures(out, files, ".png"), net.options.classes, {}
    if any(name.startswith("#") for name in names):
        values = np.array([ImageColor.getrgb(name) if name[0] == "#" else [int(name)] * 3 for name in names], np.uint8)
    elif names == ("0", "1"):  # it would look black
        values = np.array([0, 255], np.uint8)
    else:
        values = np.array(list(map(int, names)), np.uint8 if max(map(int, names)) < 256 else np.uint16)
    for row, mask in locate(net, files, skipped):
        with replacing(targets[row]) as part:
            Image.fromarray(values[mask]).save(part, "PNG")
        remember(targets[row])
        held[row] = np.unique(mask)
    return held


def write_boxes(net: Detector, files: Files, out: Path, skipped: list[Skipped]) -> dict[int, np.ndarray]:
    """A CSV with a row for each box, in pixels. Returns the classes of each image's boxes."""
    path = claim(out, [".csv"], unedited)
    found = {row: boxes[boxes[:, 5] >= CONFIDENT] for row, boxes in locate(net, files, skipped)}
    rows = (
        (files.name(row), net.options.classes[int(label)], round(confidence, 4), *(round(value, 1) for value in box))
        for row, boxes in found.items()
        for *box, label, confidence in boxes.tolist()
    )
    if found:
        write_csv(path, ("path", "label", "confidence", "x", "y", "width", "height"), rows)
        remember(path)
    return {row: boxes[:, 4].astype(int) for row, boxes in found.items()}


def _read(path: Path, steps: Preprocessing) -> tuple[np.ndarray, tuple[int, int]]:
    return steps.pixels.read(path, steps.size)[0], upright_shape(path)
