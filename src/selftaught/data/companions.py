"""This module tells which files only accompany the images of a folder: masks, and stray arrays or previews."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from selftaught.data.formats.decode import decode
from selftaught.data.formats.raster import Raster
from selftaught.data.parts import VIDEO_SUFFIXES

ARRAYS = ".npy"
WORDS = ("mask", "label", "annotation", "seg", "gt", "truth")  # of which every name below has one
MASK = r"(?:masks?|labels?|annotations?|segmentations?|segs?|gt|ground[ _-]?truths?)"
MASK_FILE = re.compile(rf"(?:(.+?)([ _.-]{MASK})(?:[ _-]?\d+)?|({MASK}[ _-])(.+))")
MASK_FOLDER = re.compile(rf"[ _-]?(?:masks?|segmentations?|(?<![a-z]){MASK}(?![a-z]))[ _-]?")
IMAGE_FOLDER = re.compile(r"image|img|photo|picture|rgb|frames|scans")
LOOKED_AT = 6  # files of each kind of name
FLAT = 0.7  # of a mask's pixels equal their neighbour, even after lossy saving


def strays(names: list[str]) -> dict[str, str]:
    """Return the reason to skip each file of the rarer kind, where a folder has both pictures and arrays.

    An array that is named as a picture is, such as its mask or its embedding, does not count towards the arrays.
    """
    arrays = [name for name in names if name.lower().endswith(ARRAYS)]
    pictures = [name for name in names if not name.lower().endswith((ARRAYS, *VIDEO_SUFFIXES))] if arrays else []
    if len(arrays) == len(names) or not arrays:
        return {}
    stems = set(map(_stem, pictures))
    alone = sum(not _has_owner(_stem(name), stems) for name in arrays)
    advice = "to use it, move it to a folder of its own"
    if alone > len(names) - len(arrays):
        return dict.fromkeys(pictures, f"a picture among more {ARRAYS} arrays, taken for a preview; {advice}")
    return dict.fromkeys(arrays, f"a {ARRAYS} array beside pictures, taken for a mask or embeddings; {advice}")


def masks(root: Path, names: list[str]) -> dict[str, str]:
    """Return the reason to skip each file that is named as the mask of another, and that looks like a mask."""
    text = "\n".join(names).lower()
    if not any(word in text for word in WORDS):
        return {}
    kinds = defaultdict(list)
    for kind, name in (*_in_mask_folders(names), *_named_as_masks(names)):
        kinds[kind].append(name)
    reason = "the mask of another image; finetune --task segment learns from masks"
    return {name: reason for alike in kinds.values() if _look_like_masks(root, alike) for name in alike}


def _in_mask_folders(names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the files below `masks` beside `images`, or below `train_masks` beside `train`, with that folder's name."""
    inside = defaultdict(set)  # folder -> the folders in it
    folders = {name.rpartition("/")[0] for name in names}
    for parts in (folder.lower().split("/") for folder in folders):
        for depth, part in enumerate(parts):
            inside[tuple(parts[:depth])].add(part)
    with_images = {path for path, inner in inside.items() if any(map(_of_images, inner))}
    kinds = {}
    for folder in folders:
        parts = folder.lower().split("/")
        for depth, part in enumerate(parts):
            above = tuple(parts[:depth])
            if MASK_FOLDER.search(part) and (above in with_images or MASK_FOLDER.sub("", part) in inside[above] - {""}):
                kinds[folder] = f"{part}/"
    if kinds:
        yield from ((kind, name) for name in names if (kind := kinds.get(name.rpartition("/")[0])))


def _of_images(folder: str) -> bool:
    return bool(IMAGE_FOLDER.search(folder)) and not MASK_FOLDER.search(folder)


def _named_as_masks(names: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the files such as `x_mask.png` or `mask_x.png` where there is an image `x`, with the word that they add."""
    marked = re.compile("|".join(WORDS))
    lower = (name.rpartition("/")[2].lower() for name in names)
    matches = {
        name: match
        for name, file in zip(names, lower, strict=True)
        if marked.search(file) and (match := MASK_FILE.fullmatch(_stem(name)))
    }
    stems = set(map(_stem, names)) if matches else set()
    yield from ((match[2] or match[3], name) for name, match in matches.items() if (match[1] or match[4]) in stems)


def _look_like_masks(root: Path, names: list[str]) -> bool:
    """Tell masks from photos, such as those of faces in masks. If no file can be read, the names decide."""
    flat = []
    for name in names[:: math.ceil(len(names) / LOOKED_AT)]:
        try:
            picture = decode(root / name)
        except Exception:  # decoders raise every kind of error on damaged files
            continue
        values = picture.values if isinstance(picture, Raster) else np.atleast_3d(np.asarray(picture))
        rows = values[:: math.ceil(len(values) / 64)]
        flat.append(np.count_nonzero((rows[:, 1:] != rows[:, :-1]).any(2)) <= (1 - FLAT) * rows[..., 0].size)
    return bool(2 * sum(flat) >= len(flat))


def _has_owner(stem: str, stems: set[str]) -> bool:
    return stem in stems or re.sub(r"[ _.-][a-z]+$", "", stem) in stems


def _stem(name: str) -> str:
    return os.path.splitext(name.rpartition("/")[2])[0].lower()  # noqa: PTH122 - a Path each is slow
