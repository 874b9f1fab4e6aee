"""This module reads images with boxes from a COCO JSON file."""

import json
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selftaught.data.files import Files, Skipped, file_finder
from selftaught.data.formats.decode import upright_shape
from selftaught.data.parallel import read_all
from selftaught.errors import UserError, require

SLACK = 1.5  # pixels that a box may overhang by, from rounding


@dataclass(frozen=True)
class Boxed:
    """This holds image files with the boxes of their objects, in pixels."""

    files: Files
    classes: tuple[str, ...]
    shapes: np.ndarray  # (N, 2): height and width
    boxes: list[np.ndarray]  # for each image (M, 6): x, y, width, height, class, and 1 for a crowd

    def take(self, rows: np.ndarray) -> "Boxed":
        """Return the images at these rows, with their boxes."""
        return Boxed(self.files.take(rows), self.classes, self.shapes[rows], [self.boxes[row] for row in rows])

    def padded(self) -> np.ndarray:
        """Return all boxes but crowds as (N, most boxes, 5), padded with -1.

        A box is its left, top, right and bottom as fractions of the image, and its class.
        """
        table = np.full((len(self.boxes), max(1, *map(len, self.boxes)), 5), -1, np.float32)
        for row, boxes, shape in zip(table, self.boxes, self.shapes, strict=True):
            boxes = boxes[boxes[:, 5] == 0]
            corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]]) / np.tile(shape[::-1], 2)
            row[: len(boxes)] = np.hstack([corners, boxes[:, 4:5]])
        return table


def read_coco(source: str | Path, like: Boxed | None = None) -> Boxed:
    """Read and check a COCO JSON file. For a test set, `like` is the training set, whose classes it matches by name."""
    path = Path(source).expanduser()
    require(path.is_file(), f"{path} is not a file. For detection, give a COCO JSON file.")
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        names = {item["id"]: unicodedata.normalize("NFC", str(item["name"])) for item in content["categories"]}
        images: dict[Any, dict] = {item["id"]: item | {"boxes": []} for item in content["images"]}
        for item in content["annotations"]:
            x, y, width, height = map(float, item["bbox"])
            box = x, y, width, height, names[item["category_id"]], int(item.get("iscrowd", 0))
            images[item["image_id"]]["boxes"].append(box)
        listed = [str(image["file_name"]).replace("\\", "/") for image in images.values()]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not COCO JSON with images, annotations and categories ({error!r}).") from None
    used = sorted({box[4] for image in images.values() for box in image["boxes"]})
    require(used, f"{path} has no boxes.")
    classes = like.classes if like else tuple(used)
    unknown = ", ".join(repr(name) for name in used if name not in classes)
    require(not unknown, f"{path} has classes that the training boxes lack: {unknown}. Classes match by name.")

    files = _images(path, listed)
    skipped: list[Skipped] = []
    shapes = dict(read_all(upright_shape, files, skipped, "Reading images"))
    if not shapes:
        raise files.none_readable(skipped)
    records = list(images.values())
    boxes = [_boxes(records[row], shape, classes, f"{path}, {listed[row]}") for row, shape in shapes.items()]
    return Boxed(Files(files.root, files.names[list(shapes)], skipped), classes, np.array(list(shapes.values())), boxes)


def _boxes(record: dict[str, Any], shape: tuple[int, int], classes: tuple[str, ...], where: str) -> np.ndarray:
    """Check one image's record against its true shape, and return its boxes (M, 6)."""
    height, width = shape
    size = f"{width} x {height}"
    stated = record.get("width", width), record.get("height", height)
    require(stated == (width, height), f"{where}: upright, the image is {size}, not {stated[0]} x {stated[1]}.")
    for x, y, w, h, *_ in record["boxes"]:
        margin = min(x, y, width - x - w, height - y - h)
        inside = margin >= -SLACK and w >= 0 and h >= 0 and np.isfinite([x, y]).all()
        require(inside, f"{where}: the box {[x, y, w, h]} leaves the {size} image. Boxes are x, y, width, height.")
    rows = [(*place, classes.index(name), crowd) for *place, name, crowd in record["boxes"]]
    return np.array(rows, float).reshape(-1, 6)


def _images(path: Path, names: list[str]) -> Files:
    """Find the listed images beside the JSON file, or where COCO and labelling tools keep them."""
    split = path.stem.rpartition("_")[2]
    bases = path.parent, path.absolute().parent.parent
    folders = [base / inner for base in bases for inner in ("", split, f"images/{split}", "images")]
    folder = max(folders, key=lambda folder: sum(map(bool, map(file_finder(folder), names[:20]))))
    found = [name or "" for name in map(file_finder(folder), names)]
    for name, spelled in zip(names, found, strict=True):
        require(spelled, f"{path} lists {name}, which is not in {folder}. Paths are relative to it.")
    return Files.of(folder, found)
