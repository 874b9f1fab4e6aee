"""What is in a folder of images, and what is wrong with it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from selftaught.commands import command
from selftaught.commands.options import InspectOptions
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, Skipped
from selftaught.data.formats.decode import read_header
from selftaught.data.labels.classes import Labels, read_labels
from selftaught.data.parallel import read_all
from selftaught.data.parts import file_of
from selftaught.data.pixels import Pixels
from selftaught.data.store import Store, open_store
from selftaught.data.tiling import in_tiles
from selftaught.errors import UserError
from selftaught.evaluation.duplicates import Pictures, copy_units, has_copy, sets_of
from selftaught.tasks.labelled import TWO_LABELS, contradicted
from selftaught.tasks.splits import named, store_like

SIDE = 32  # enough to find copies
HEADER = [("height", "i4"), ("width", "i4"), ("bands", "i2"), ("deep", "?"), ("left_out", "?")]


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`."""

    images: int
    skipped: list[Skipped]
    duplicates: list[list[str]]
    sizes: dict[str, str]  # the smallest, the median and the largest, as width x height
    kinds: dict[str, int]  # images of each number of bands and depth
    classes: dict[str, int]  # of `train`; without it, of the top folders
    test_copies: list[str]  # test images that are also among the images, or the training labels
    warnings: list[str]


@command(InspectOptions)
def inspect(options: InspectOptions) -> Inspection:
    """Describe a folder of images. Every file is decoded, so that what training would skip is known beforehand."""
    files = in_tiles(find_frames(options.images), options.tile)
    train = read_labels(options.train, hints=options.hints) if options.train else None
    test = read_labels(options.test, train.classes if train else None, options.hints) if options.test else None
    skipped = list(files.skipped)
    headers = np.zeros(len(files), HEADER)  # no bands where the header cannot be read
    for row, found in read_all(read_header, files, skipped, "Reading headers", chunk=512):
        headers[row] = (*found.shape, found.bands, found.deep or found.measured, found.left_out)
    stores = _stores(files, headers["bands"], skipped)
    if not stores:
        raise files.none_readable(skipped)
    readable = np.isin(files.names, np.concatenate([store.files.names for store in stores]))
    files, headers = files.take(readable), headers[readable]

    by_area = headers[np.argsort(headers["height"].astype(np.int64) * headers["width"], kind="stable")]
    sizes = {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}
    held, counts = np.unique(headers[["bands", "deep"]], return_counts=True)
    kinds = Counter({_kind(*kind): count for kind, count in zip(held.tolist(), counts.tolist(), strict=True)})
    folders = (name.partition("/")[0] for name in files if "/" in name)
    classes = Counter((train.classes[target] for target in train.targets) if train else folders)
    pictures = [Pictures.of(store) for store in stores]
    duplicates = [names for own in pictures for names in sets_of(own.files, copy_units(own))]

    warnings: list[str] = []
    train_store = _labelled(train.files, stores[0], "training", warnings) if train else None
    test_store = _labelled(in_tiles(test.files, options.tile), stores[0], "test", warnings) if test else None
    labelled = Pictures.of(train_store) if train_store else None
    warnings += _contradictions(train, labelled) if train and labelled else []
    warnings += _label_warnings(train, test, classes) if train else []
    warnings += _image_warnings(files, headers, stores, sizes["median"])
    return Inspection(
        images=len(files),
        skipped=skipped,
        duplicates=duplicates,
        sizes={name: f"{size['width']} x {size['height']}" for name, size in sizes.items()},
        kinds=dict(kinds.most_common()),
        classes=dict(classes.most_common()),
        test_copies=_test_copies(test_store, pictures[0], labelled) if test_store else [],
        warnings=warnings,
    )


def _test_copies(test: Store, unlabelled: Pictures, train: Pictures | None) -> list[str]:
    pictures = Pictures.of(test)
    copied = has_copy(pictures, unlabelled) | (has_copy(pictures, train) if train else False)
    return list(test.files.take(copied))


def _contradictions(train: Labels, pictures: Pictures) -> Iterator[str]:
    if names := pictures.files.take(contradicted(train.only(pictures.files), pictures)):
        yield f"{TWO_LABELS}, which training leaves out: {named(names)}."


def _image_warnings(files: Files, headers: np.ndarray, stores: list[Store], median: np.ndarray) -> Iterator[str]:
    if headers["left_out"].any():
        example = file_of(files.name(int(headers["left_out"].argmax())))
        yield f"Some TIFFs, such as {example}, also hold thumbnails, overviews or masks. Those are not read."
    if len(stores) > 1:
        examples = ", ".join(f"{store.files.name(0)} has {store.pixels.channels}" for store in stores)
        yield f"The images differ in their bands: {examples}. Train on one kind at a time, or pick with --bands."
    short, long = sorted((median["height"], median["width"]))
    if short > 4000 or long > max(2048, 3 * short):
        yield "Whole images shrink to 224 px or less. If the detail matters, cut them up with --tile."


def _label_warnings(train: Labels, test: Labels | None, classes: Counter[str]) -> Iterator[str]:
    if test and (shared := sorted({*train.groups.tolist()} & {*test.groups.tolist()} - {""})):
        yield f"Groups with both training and test labels, such as {shared[0]!r}: {len(shared):,}."
    (most, many), *_, (least, few) = classes.most_common()
    if many > 10 * few:
        yield f"The classes are uneven: {most!r} has {many:,} labels and {least!r} has {few:,}."


def _kind(bands: int, deep: bool) -> str:
    return f"{'grey' if bands == 1 else f'{bands} bands'}, {'over ' * deep}8 bits"


def _labelled(files: Files, like: Store, kind: str, warnings: list[str]) -> Store | None:
    """Decode labelled images as the unlabelled ones are."""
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
    """Decode the files into one store for each number of bands that can train together, the largest first."""
    bands = np.where(bands == 1, 3, bands)
    stores = []
    for count in np.unique(bands[bands > 0]):
        group = Files(files.root, files.names[bands == count])
        try:
            stores.append(open_store(group, SIDE))
            skipped += stores[-1].files.skipped
        except UserError:  # none of them decodes, so learn why for each
            if any(read_all(partial(Pixels(int(count)).read, side=SIDE), group, skipped, "Decoding")):
                raise
    return sorted(stores, key=len, reverse=True)
