"""This module reads images with a class for every pixel, from a folder of images beside a folder of masks."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from selftaught.data.files import Files, Skipped, folded, scan, stem, visible_folders
from selftaught.data.formats.decode import upright_shape
from selftaught.data.parallel import read_all
from selftaught.errors import UserError, require

IGNORED = 255  # the class of a pixel that does not count
MASK_WORDS = "mask|label|annotation|segmentation|gt"
COLOUR = 2**24  # added to a colour's packed value, to tell it from a plain one


@dataclass(frozen=True)
class Masked:
    """This holds image files, each paired with the file of its mask."""

    files: Files
    masks: Files  # in the same order
    values: tuple[int, ...]  # that each class has in a mask
    binary: bool

    def take(self, rows: np.ndarray) -> "Masked":
        """Return the images at these rows, with their masks."""
        return Masked(self.files.take(rows), self.masks.take(rows), self.values, self.binary)

    @property
    def classes(self) -> tuple[str, ...]:
        """Return each class's name, which is its value or its colour in the masks."""
        return tuple(f"#{value - COLOUR:06x}" if value >= COLOUR else str(value) for value in self.values)

    def read(self, path: Path, side: int | None = None) -> np.ndarray:
        """Return each pixel's class in the mask at `path`, resized to a square if `side` is given."""
        found = read_mask(path, self.binary)
        places = np.searchsorted(self.values, found).clip(max=len(self.values) - 1)
        classes = np.where(np.array(self.values)[places] == found, places, IGNORED).astype(np.uint8)
        return np.asarray(Image.fromarray(classes).resize((side, side), Image.Resampling.NEAREST)) if side else classes


def read_mask(path: Path, binary: bool) -> np.ndarray:
    """Return a mask's palette indices, grey values or packed colours. `binary` makes all but black one class."""
    with Image.open(path, formats=("PNG", "TIFF", "BMP", "GIF")) as image:
        values = np.asarray(image.convert("RGBA") if len(image.getbands()) > 1 else image).astype(np.int32)
    if values.ndim == 3:
        values = values[..., :3] * (values[..., 3:] > 127)  # what is transparent is black
        values = np.where(np.ptp(values, axis=2) > 0, COLOUR + values @ (65536, 256, 1), values[..., 0])
    if image.mode == "1":
        values = np.where(values, IGNORED, 0)  # white, as in the same mask of 8 bits
    borders = (values == IGNORED) & (image.mode == "P")  # as Pascal VOC draws them
    return np.where(borders, IGNORED, values != 0) if binary else values


def _survey(path: Path, binary: bool) -> tuple[tuple[int, ...], list[int]]:
    mask = read_mask(path, binary)
    return mask.shape, np.unique(mask).tolist()


def read_masked(source: str | Path, binary: bool, like: Masked | None = None) -> Masked:
    """Pair and check a folder's images and masks.

    For a test set, `like` is the training set, which sets the classes.
    """
    folder = Path(source).expanduser()
    require(folder.is_dir(), f"{folder} is not a folder. Give one that holds two, such as images and masks.")
    inner = [found for path in visible_folders(folder) if len(found := scan(path))]
    mask_folders = [found for found in inner if re.search(MASK_WORDS, found.root.name.lower())]
    require(len(inner) == 2 and len(mask_folders) == 1, f"{folder} must hold two folders, such as images and masks.")
    images, masks = inner[::-1] if inner[0] is mask_folders[0] else inner
    stems = {name: stem(name) for name in masks}
    bare = {re.sub(f"(?i)[_.-]({MASK_WORDS})$", "", key): name for name, key in stems.items()}
    by_stem = bare | {key: name for name, key in stems.items()}
    by_letters = {folded(key): name for key, name in by_stem.items()}
    paired = {name: by_stem.get(stem(name)) or by_letters.get(folded(stem(name)), "") for name in images}
    for name, mask in paired.items():
        require(mask, f"{images.root / name} has no mask in {masks.root}. Name it as the image is named.")

    skipped = list(images.skipped)
    shapes = dict(read_all(upright_shape, images, skipped, "Reading images"))
    if not shapes:
        raise images.none_readable(skipped)
    images = Files(images.root, images.names[list(shapes)], skipped)
    masks = Files.of(masks.root, [paired[name] for name in images])
    values: set[int] = set()
    damaged: list[Skipped] = []
    surveys = read_all(partial(_survey, binary=binary), masks, damaged, "Reading masks")
    for (row, (shape, held)), size in zip(surveys, shapes.values(), strict=False):
        if damaged:
            break
        path = masks.root / masks.name(row)
        problem = f"The mask {path} is {shape[1]} x {shape[0]}, but its image is {size[1]} x {size[0]}."
        require(shape == size, f"{problem} Resize it.")
        new = {*held} - {*like.values, IGNORED} if like else {}
        require(not new, f"The mask {path} has values that no training mask has: {sorted(new)[:5]}.")
        values |= {*held}
        require(len(values) < IGNORED, f"With {path}, the masks have over 254 values. Save them unsmoothed, as PNG.")
    if damaged:
        raise UserError(f"Cannot read the mask {masks.root / damaged[0].path} ({damaged[0].reason}). Save it as PNG.")
    # Beside two or more classes, 255 marks borders and unlabelled pixels. In colour masks, it is white.
    values -= {IGNORED} if len(values) > 2 and max(values) < COLOUR else set()
    require(like or len(values) > 1, f"The masks in {masks.root} have only one value, so there is nothing to learn.")
    return Masked(images, masks, like.values if like else tuple(sorted(values)), binary)
