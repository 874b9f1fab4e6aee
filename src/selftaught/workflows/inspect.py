"""What is in a folder of images, and what is wrong with it."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from selftaught.data.clips import find_frames
from selftaught.data.files import Files, Skipped
from selftaught.data.formats.decode import read_header
from selftaught.data.labels.classes import read_labels
from selftaught.data.parallel import read_all
from selftaught.data.parts import file_of
from selftaught.data.pixels import Pixels
from selftaught.data.store import Store, open_store
from selftaught.data.tiling import in_tiles
from selftaught.errors import UserError
from selftaught.evaluation.duplicates import copies, fingerprints, has_copy, join, sets_of
from selftaught.workflows.start import store_like

SIDE = 32  # enough to find copies
HEADER = [("height", "i4"), ("width", "i4"), ("bands", "i2"), ("deep", "?"), ("left_out", "?")]


@dataclass(frozen=True)
class Inspection:
    images: int
    skipped: list[Skipped]
    duplicates: list[list[str]]
    sizes: dict[str, str]  # the smallest, the median and the largest, as width x height
    kinds: dict[str, int]  # images of each number of bands and depth
    classes: dict[str, int]  # of `train`; without it, of the top folders
    test_copies: list[str]  # test images that are also among the images, or the training labels
    warnings: list[str]


def inspect(
    images: str | Path, *, train: str | Path | None = None, test: str | Path | None = None, tile: int | None = None
) -> Inspection:
    """Decodes every file, so that what training would skip is known beforehand."""
    files, known = in_tiles(find_frames(images), tile), read_labels(train) if train else None
    asked, skipped = read_labels(test, known.classes if known else None) if test else None, list(files.skipped)
    headers = np.zeros(len(files), HEADER)  # no bands where the header cannot be read
    for row, found in read_all(read_header, files, skipped, "Reading headers", chunk=512):
        headers[row] = (*found.shape, found.bands, found.deep, found.left_out)
    stores = _stores(files, headers["bands"], skipped)
    if not stores:
        raise files.none_readable(skipped)
    readable = np.isin(files.names, np.concatenate([store.files.names for store in stores]))
    files, headers = files.take(readable), headers[readable]
    by_area = headers[np.argsort(headers["height"].astype(np.int64) * headers["width"], kind="stable")]
    sizes = {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}
    held, counts = np.unique(headers[["bands", "deep"]], return_counts=True)
    kinds = Counter({_kind(*kind): count for kind, count in zip(held.tolist(), counts.tolist(), strict=True)})
    if known:
        classes = Counter(known.classes[target] for target in known.targets)
    else:
        classes = Counter(name.partition("/")[0] for name in files if "/" in name)

    duplicates, prints = [], [fingerprints(store.images) for store in stores]
    for store, own in zip(stores, prints, strict=True):
        duplicates += sets_of(store.files, join(np.arange(len(store)), copies(own, own)))
    warnings: list[str] = []
    taught = _labelled(known.files, stores[0], "training", warnings) if known else None
    leaked: list[str] = []
    if asked and (tested := _labelled(in_tiles(asked.files, tile), stores[0], "test", warnings)):
        among = prints[:1] + ([fingerprints(taught.images)] if taught else [])
        copied = map(partial(has_copy, fingerprints(tested.images)), among)
        leaked = list(tested.files.take(np.any(list(copied), axis=0)))

    if known and asked and (shared := sorted({*known.groups.tolist()} & {*asked.groups.tolist()} - {""})):
        warnings.append(f"Groups with both training and test labels, such as {shared[0]!r}: {len(shared):,}.")
    if headers["left_out"].any():
        example = file_of(files.name(int(headers["left_out"].argmax())))
        warnings.append(f"Some TIFFs, such as {example}, also hold thumbnails, overviews or masks. Those are not read.")
    if len(stores) > 1:
        examples = ", ".join(f"{store.files.name(0)} has {store.pixels.channels}" for store in stores)
        warnings.append(
            f"The images differ in their bands: {examples}. Train on one kind at a time, or pick with --bands."
        )
    if min(sizes["median"]["height"], sizes["median"]["width"]) > 4000:
        warnings.append("Whole images shrink to 224 px or less. If the detail matters, cut them up with --tile.")
    if known and max(classes.values()) > 10 * min(classes.values()):
        (most, many), *_, (least, few) = classes.most_common()
        warnings.append(f"The classes are uneven: {most!r} has {many:,} labels and {least!r} has {few:,}.")
    shown = {name: f"{size['width']} x {size['height']}" for name, size in sizes.items()}
    return Inspection(
        len(files),
        skipped,
        duplicates,
        shown,
        dict(kinds.most_common()),
        dict(classes.most_common()),
        leaked,
        warnings,
    )


def _kind(bands: int, deep: bool) -> str:
    return f"{'grey' if bands == 1 else f'{bands} bands'}, {'over ' * deep}8 bits"


def _labelled(files: Files, like: Store, kind: str, warnings: list[str]) -> Store | None:
    """Labelled images, read as the unlabelled ones are."""
    try:
        store = store_like(like, files)
    except UserError as error:
        warnings.append(str(error))
        return None
    if bad := store.files.skipped:
        warnings.append(
            f"Unusable files among the {kind} labels: {len(bad):,}, such as {bad[0].path} ({bad[0].reason})."
        )
    return store


def _stores(files: Files, bands: np.ndarray, skipped: list[Skipped]) -> list[Store]:
    """One for each number of bands that can train together, the largest first."""
    bands, stores = np.where(bands == 1, 3, bands), []
    for count in np.unique(bands[bands > 0]):
        group = Files(files.root, files.names[bands == count])
        try:
            stores.append(open_store(group, SIDE))
            skipped += stores[-1].files.skipped
        except UserError:  # none of them decodes, so learn why for each
            if any(read_all(partial(Pixels(int(count)).read, side=SIDE), group, skipped, "Decoding")):
                raise
    return sorted(stores, key=len, reverse=True)
