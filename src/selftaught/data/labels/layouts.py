"""This module recognises folders and files that are no classes: those of splits, and masks."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from selftaught.errors import UserError

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs"}
MASK = r"(?:mask|label|annotation|segmentation|seg|gt|ground.?truth)s?"
MASK_FOLDER = re.compile(rf"(?:.*[ _.-])?{MASK}(?:[ _.-].*|class|object)?", re.IGNORECASE)
MASK_AFFIX = re.compile(rf"[ _.-]{MASK}(?:[ _-]?\d+)?$|(?<![^/]){MASK}[ _-](?=[^/]*$)", re.IGNORECASE)
MASK_HINT = re.compile("mask|label|annotation|seg|gt|truth")
PICTURE_FOLDER = re.compile("image|img|original", re.IGNORECASE)
MASK_COLOURS = 32  # at most, where a photograph has thousands


def splits_named(name: str) -> set[str]:
    """Return the splits that a name speaks of, such as "train" for seg_train2017."""
    return {SPLITS[word] for word in _words(name) if word in SPLITS}


def refuse_splits(root: Path, names: Iterable[str]) -> None:
    """Refuse images that are sorted into training and test folders, above their classes or below."""
    children: dict[str, set[str]] = defaultdict(set)
    for folder in {posixpath.dirname(name) for name in names}:
        while folder:
            folder, _, child = folder.rpartition("/")
            children[folder].add(child)
    for parent in sorted(children):
        splits = _sibling_splits(children[parent]) or ([] if parent else _lone_split(children))
        if not splits:
            continue
        problem = f"{root / parent} holds splits ({', '.join(splits)}), not classes."
        train = next((name for name in splits if "train" in splits_named(name)), None)
        if parent and len(children[""]) > 1:
            raise UserError(f"{problem} Give --train and --test a folder of class folders each, or a sheet each.")
        if train is None and len(splits) < len(children[parent]):
            raise UserError(f"{problem} Move it out and give it to --test, or add --unlabelled {splits[0]!r}.")
        raise UserError(
            f"{problem} Give one to --train and one to --test, such as {root / parent / (train or splits[0])}."
        )


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return [word for word in re.findall(r"[^\W\d_]+", spaced) if word not in FILLERS]


def _sibling_splits(folders: set[str]) -> list[str]:
    """Return the folders whose names differ in nothing but the split."""
    alike = defaultdict(list)
    for name in sorted(filter(splits_named, folders)):
        alike[tuple(word for word in _words(name) if word not in SPLITS)].append(name)
    return next((names for names in alike.values() if len(set().union(*map(splits_named, names))) > 1), [])


def _lone_split(children: dict[str, set[str]]) -> list[str]:
    """Return a top folder that is a split on its own. Yet a train is a vehicle, and test and valid have opposites."""
    tops = children[""]
    has_opposite = any(re.search("control|invalid|not.?valid|reference", top, re.IGNORECASE) for top in tops)
    nested = [top for top in tops if len(children.get(top, ())) > 1]
    for top in sorted(tops):
        if len(_words(top)) != 1 or not (split := splits_named(top)):
            continue
        if len(tops) == 1 or nested == [top] or (split != {"train"} and not has_opposite):
            return [top]
    return []


def find_masks(root: Path, names: list[str]) -> set[str]:
    """Return the names that are masks of other images: x_mask.png beside x.png, or masks/x.png beside images/x.png."""
    hinted = [name for name in names if MASK_HINT.search(name.lower())]
    if not hinted:
        return set()
    stems = {posixpath.splitext(name)[0] for name in names}
    masks = set()
    in_folders = defaultdict(list)
    for name in hinted:
        stem = posixpath.splitext(name)[0]
        bare = MASK_AFFIX.sub("", stem)
        if bare != stem and bare in stems:
            masks.add(name)
        parts = bare.split("/")
        for depth, part in enumerate(parts[:-1], 1):
            if MASK_FOLDER.fullmatch(part):
                in_folders["/".join(parts[:depth])].append((name, "/".join(parts[depth:])))
    for folder, members in in_folders.items():
        if _holds_masks(root, folder, members, stems):
            masks.update(name for name, _ in members)
    return masks


def _holds_masks(root: Path, folder: str, members: list[tuple[str, str]], stems: set[str]) -> bool:
    """Tell whether a folder's files, given with their stems within it, mostly have a picture in a folder beside it."""
    parent = posixpath.dirname(folder)
    for sibling in (path.name for path in (root / parent).iterdir() if path.is_dir()):
        start = posixpath.join(parent, sibling)
        paired = [name for name, stem in members if f"{start}/{stem}" in stems]
        if MASK_FOLDER.fullmatch(sibling) or 2 * len(paired) <= len(members):
            continue
        # Faces with a mask and without may be numbered alike too, so the folders' names alone do not always tell.
        if PICTURE_FOLDER.search(sibling) or all(_is_flat(root / name) for name in paired[:3]):
            return True
    return False


def _is_flat(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.convert("RGB").getcolors(MASK_COLOURS) is not None
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
