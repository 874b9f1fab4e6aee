"""This module turns labels that Python code holds, such as a DataFrame or a dict, into the columns of a sheet."""

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from selftaught.data.formats.memory import is_pixels
from selftaught.data.labels.columns import PLAIN_PATHS, key, names_a_file
from selftaught.errors import require

Table = dict[str, list]


def as_table(data: Any) -> Table | None:
    """Return the columns of a DataFrame, an Arrow table or a dict of lists, or None if `data` is none of those."""
    if hasattr(data, "to_pydict"):
        return data.to_pydict()
    if hasattr(data, "columns") and hasattr(data, "dtypes"):
        require(len(set(data.columns)) == len(data.columns), "Two columns of the DataFrame have one name. Rename one.")
        index = {"path": list(data.index)} if _indexed_by_files(data) else {}
        return index | {str(name): list(data[name]) for name in data.columns}
    if isinstance(data, Mapping) and data and all(map(_is_sequence, data.values())) and not _are_files(data):
        pictures = all(is_pixels(value) and value.ndim < 4 for value in data.values())
        return None if pictures else {str(name): list(values) for name, values in data.items()}
    return None


def image_column(table: Table, named: str | None) -> str | None:
    """Return the column that is `named`, or else the one with pixels or with the paths of images, if one stands out."""
    if named:
        return named if named in table else None
    pixels = [name for name, cells in table.items() if any(map(is_pixels, cells[:20]))]
    files = [name for name, cells in table.items() if _are_files(cells[:20])]
    usual = [name for plain_name in PLAIN_PATHS for name in table if key(name) == plain_name]
    if pixels:
        return next((name for name in usual if name in pixels), pixels[0])
    return usual[0] if usual else files[0] if len(files) == 1 else None


def label_table(labels: Any, name: str, given: list[str], path_column: str | None) -> Table:
    """Return the argument `name` as columns. `given` are the files of the command's images, if those came as data."""
    paths = path_column or "path"
    is_pair = isinstance(labels, tuple) and len(labels) == 2 and not isinstance(labels[1], str | int | float | None)
    if is_pair:
        images, labels = labels
        columns = as_table(images) or {}
        images = columns.get(image_column(columns, path_column) or "", images)
        require(_is_sequence(images), f"In {name}=(images, labels), give the images as a list or a batch.")
        table = {paths: list(images)} | (as_table(labels) or _label_column(labels, name))
    elif found := as_table(labels):
        table = found
    elif isinstance(labels, Mapping) or _indexed_by_files(labels):
        table = {paths: [image for image, _ in labels.items()], "label": [label for _, label in labels.items()]}
        if all(isinstance(image, int | np.integer) for image in table[paths]):
            within = all(0 <= place < len(given) for place in table[paths])
            require(within, f"The keys of {name} are numbers, so each must be a place in a list or a batch of images.")
            table[paths] = [given[place] for place in table[paths]]
    else:
        table = _label_column(labels, name)
        fix = f"Give {name}=(images, labels), a dict from paths to labels, or a DataFrame with a column of paths."
        require(given and name == "train", f"{name} has labels, but does not say of which images. {fix}")
    if given and name == "train" and not image_column(table, path_column):
        table = {paths: given} | table
    lengths = {column: len(cells) for column, cells in table.items()}
    listed = " and ".join(
        f"{count:,} of {'images' if column == paths else column}" for column, count in lengths.items()
    )
    require(len(set(lengths.values())) == 1, f"{name} has {listed}. Give a label, or None, for each image.")
    require(any(lengths.values()), f"{name} is empty. Label some images.")
    return table


def plain(cell: Any) -> Any:
    """Return a cell as JSON holds it, and None for each kind of missing value."""
    if isinstance(cell, np.generic | np.ndarray | torch.Tensor):
        cell = cell.tolist()
    pandas = sys.modules.get("pandas")
    is_missing = cell != cell if isinstance(cell, float) else pandas and (cell is pandas.NA or cell is pandas.NaT)
    return None if is_missing else cell


def _label_column(labels: Any, name: str) -> Table:
    fits = _is_sequence(labels) and not isinstance(labels, set | frozenset) and getattr(labels, "ndim", 1) == 1
    forms = "a path, a DataFrame, a dict from paths to labels, one label for each image, or (images, labels)"
    require(fits, f"{name} takes {forms}, but got {type(labels).__name__}. Several labels need named columns.")
    return {"label": list(labels)}


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Collection | torch.Tensor) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _are_files(cells: Any) -> bool:
    return any(isinstance(cell, os.PathLike) or (isinstance(cell, str) and names_a_file(cell)) for cell in cells)


def _indexed_by_files(data: Any) -> bool:
    return hasattr(data, "iloc") and _are_files(data.index[:20])
