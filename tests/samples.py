"""Small pictures and models for tests."""

import csv
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from selftaught.data.pixels import Pixels
from selftaught.model.starts import new_model

CLASSES = ("across", "down", "spots")
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def pattern(kind, seed, side=16, bands=3):
    """Stripes or spots of random phase, pitch and tint: (side, side, bands) from 0 to 1."""
    rng = np.random.default_rng([CLASSES.index(kind), seed])
    y, x = (np.sin(axis * rng.uniform(0.7, 1.4) + rng.uniform(0, 6)) for axis in np.mgrid[:side, :side])
    wave = {"across": y, "down": x, "spots": x * y}[kind]
    return (0.5 + wave[..., None] * rng.uniform(0.2, 0.4, bands) + rng.normal(0, 0.05, (side, side, bands))).clip(0, 1)


def write_image(path, values):
    """8-bit for 1 and 3 bands; otherwise 12 bits in a 16-bit TIFF. Returns the path written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.shape[2] in (1, 3):
        path = path.with_name(path.name + ".png")
        Image.fromarray((values * 255).astype(np.uint8).squeeze()).save(path)
    else:
        path = path.with_name(path.name + ".tif")
        tifffile.imwrite(path, (values * 4095).astype(np.uint16), photometric="minisblack", planarconfig="contig")
    return path


def write_classes(folder, count, first=0, names=CLASSES, **shape):
    """`count` images in all, dealt over class folders."""
    for number in range(first, first + count):
        kind = number % len(names)
        write_image(folder / names[kind] / f"{number:03}", pattern(CLASSES[kind], number, **shape))
    return folder


def untrained(backbone="tiny", size=16, channels=3):
    return new_model(backbone, False, size, Pixels(channels), None, seed=0)


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def write_labels(path, rows, header=("path", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
