"""This module reads labels from a folder: its class folders, or the sheet that a data set keeps inside it."""

from collections.abc import Sequence
from pathlib import Path

from selftaught.console import say
from selftaught.data.files import Files, Skipped, find_images
from selftaught.data.labels.columns import NoLabelColumn
from selftaught.data.labels.hints import Hints
from selftaught.data.labels.layouts import find_masks, refuse_splits
from selftaught.data.labels.listing import Listing
from selftaught.data.labels.names import placeholders
from selftaught.data.labels.sheets import ROBOFLOW, read_sheet
from selftaught.errors import UserError, require

INNER_SHEETS = ("metadata.csv", "metadata.jsonl", ROBOFLOW)
SEGMENT = "To learn from masks, use finetune --task segment, with a folder that holds images/ and masks/."


def read_folder(folder: Path, classes: Sequence[str] | None, hints: Hints) -> Listing:
    """Read the folder's own sheet if it has one that adds to its class folders, and else those."""
    found = find_images(folder)
    sheet = next((folder / name for name in INNER_SHEETS if (folder / name).is_file()), None)
    if sheet is None:
        named = hints.group_column and not hints.ungrouped
        require(not named or classes, f"{folder} has no sheet, and so no column for --group-column. Give a sheet.")
        return _class_folders(found, classes, hints)
    has_folders = len({_top(name) for name in found} - {""}) > 1
    try:
        listing = read_sheet(sheet, classes, hints)
    except NoLabelColumn:  # it may hold captions
        if not has_folders:
            raise
        return _class_folders(found, classes, hints)
    if has_folders and _repeats_folders(listing):
        return _class_folders(found, classes, hints)
    say(f"The labels are read from {sheet}.")
    return listing


def _top(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _repeats_folders(listing: Listing) -> bool:
    """Tell whether a sheet has no groups, and just one label of its own for each top folder."""
    pairs = set(zip(map(_top, listing.files), listing.labels, strict=True))
    tops, labels = map(set, zip(*pairs, strict=True))
    return len(pairs) == len(tops - {""}) == len(labels) and not any(listing.groups)


def _class_folders(found: Files, classes: Sequence[str] | None, hints: Hints) -> Listing:
    folder = found.root
    names = list(found)
    unlabelled = placeholders(folder, list(map(_top, names)), classes, hints.unlabelled, typed=False)
    names = [name for name in names if _top(name) not in unlabelled]
    refuse_splits(folder, names)
    masks = find_masks(folder, names)
    labelled = [name for name in names if "/" in name and name not in masks]
    labels = list(map(_top, labelled))
    if masks and (not labelled or set(map(_top, masks)) - {"", *labels}):
        raise UserError(f"{folder} holds images and their masks, such as {min(masks)}, not classes. {SEGMENT}")
    require(labelled, f"{folder} has no class folders. Put each class in a folder, or give a CSV of path and label.")
    if classes is None and len(set(labels)) == 1 and all(name.count("/") > 1 for name in labelled):
        raise UserError(
            f"{folder} has only the class {labels[0]!r}. If that holds the classes, give {folder / labels[0]}."
        )
    loose = [Skipped(name, "not in a class folder") for name in names if "/" not in name]
    aside = [Skipped(name, "the mask of another image; see --task segment") for name in sorted(masks) if "/" in name]
    return Listing(Files.of(folder, labelled, found.skipped + loose + aside), labels, [""] * len(labelled))
