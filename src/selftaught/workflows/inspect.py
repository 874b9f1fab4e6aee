"""What is in a folder of images, and what is wrong with it."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from selftaught.data.clips import find_frames
from selftaught.data.decode import read_header
from selftaught.data.files import Files, Skipped
from selftaught.data.labels import read_labels
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Pixels
from selftaught.data.raster import Header
from selftaught.data.store import Store, open_store
from selftaught.data.tiling import in_tiles
from selftaught.errors import UserError
from selftaught.evaluation.duplicates import copies, fingerprints, has_copy, join, sets_of
from selftaught.workflows.start import store_like

SIDE = 32  # enough to find copies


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
    headers = dict(read_all(read_header, files, skipped, "Reading headers"))
    stores = _stores(files, headers, skipped)
    if not stores:
        raise files.none_readable(skipped)
    readable = np.isin(files.names, np.concatenate([store.files.names for store in stores]))
    shapes = sorted((header.shape for row, header in headers.items() if readable[row]), key=np.prod)
    sizes = {"smallest": shapes[0], "median": shapes[len(shapes) // 2], "largest": shapes[-1]}
    kinds = Counter(_kind(header) for row, header in headers.items() if readable[row])
    if known:
        classes = Counter(known.classes[target] for target in known.targets)
    else:
        classes = Counter(name.partition("/")[0] for name in files.take(readable) if "/" in name)

    duplicates, prints = [], [fingerprints(store.images) for store in stores]
    for store, own in zip(stores, prints, strict=True):
        duplicates += sets_of(store.files, join(np.arange(len(store)), copies(own, own)))
    leaked: list[str] = []
    if asked:
        tested, among = store_like(stores[0], asked.files), prints[:1]
        among += [fingerprints(store_like(stores[0], known.files).images)] if known else []
        found = map(partial(has_copy, fingerprints(tested.images)), among)
        leaked = list(tested.files.take(np.any(list(found), axis=0)))

    warnings = []
    if len(stores) > 1:
        examples = ", ".join(f"{store.files.name(0)} has {store.pixels.channels}" for store in stores)
        warnings.append(
            f"The images differ in their bands: {examples}. Train on one kind at a time, or pick with --bands."
        )
    if min(sizes["median"]) > 4000:
        warnings.append("Whole images shrink to 224 px or less. If the detail matters, cut them up with --tile.")
    if known and max(classes.values()) > 10 * min(classes.values()):
        (most, many), *_, (least, few) = classes.most_common()
        warnings.append(f"The classes are uneven: {most!r} has {many:,} labels and {least!r} has {few:,}.")
    shown = {name: f"{width} x {height}" for name, (height, width) in sizes.items()}
    return Inspection(
        len(shapes),
        skipped,
        duplicates,
        shown,
        dict(kinds.most_common()),
        dict(classes.most_common()),
        leaked,
        warnings,
    )


def _kind(header: Header) -> str:
    bands = {1: "grey", 3: "3 bands"}.get(header.bands, f"{header.bands} bands")
    return f"{bands}, {'over ' * header.deep}8 bits"


def _stores(files: Files, headers: dict[int, Header], skipped: list[Skipped]) -> list[Store]:
    """One for each number of bands that can train together, the largest first."""
    rows, bands = np.array(list(headers), int), np.array([3 if h.bands == 1 else h.bands for h in headers.values()])
    stores = []
    for count in np.unique(bands):
        group = Files(files.root, files.names[rows[bands == count]])
        try:
            stores.append(open_store(group, SIDE))
            skipped += stores[-1].files.skipped
        except UserError:  # none of them decodes, so learn why for each
            if any(read_all(partial(Pixels(int(count)).read, side=SIDE), group, skipped, "Decoding")):
                raise
    return sorted(stores, key=len, reverse=True)
