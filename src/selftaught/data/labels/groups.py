"""This module tells which labelled images belong together, and so must stay on one side of every split."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from selftaught.atomic import file_hash
from selftaught.console import counted, say
from selftaught.data.files import Files
from selftaught.data.labels.hints import NO_GROUPS
from selftaught.data.labels.names import spelling
from selftaught.data.parts import file_of

OF_FILE = "#file="  # marks a group that stands for one file, which nobody named


def complete_groups(source: Path, files: Files, typed: list[str]) -> list[str]:
    """Return each image's group: the one typed for it, in one spelling, or else that of the file it is a part of."""
    spellings: dict[str, str] = {}
    usual = {group: spellings.setdefault(spelling(group), group) for group in sorted(set(typed))}
    groups = [usual[group] for group in typed]
    cut = _cut_files(files)
    if not cut:
        return groups
    rows = defaultdict(list)
    for row, name in enumerate(files):
        if (file := file_of(name)) in cut and not groups[row]:
            rows[file].append(row)
    named = defaultdict(set)
    for name, group in zip(files, groups, strict=True):
        named[file_of(name)].update([group] if group else [])
    for file, blank in rows.items():
        group = min(named[file]) if len(named[file]) == 1 else _group_of(files.root / file)
        for row in blank:
            groups[row] = group
    if rows:
        say(
            f"The tiles, frames or pages of each file in {source} are a group ({counted(len(rows), 'file')}): "
            f"they stay on one side of every split. A group column overrides that, as does --group-column {NO_GROUPS}."
        )
    return groups


def named_only(groups: np.ndarray) -> np.ndarray:
    """Return the groups, with a blank for each that only stands for a file."""
    return np.array(["" if OF_FILE in group else group for group in groups.tolist()], dtype=str)


def related(train: Files, train_groups: np.ndarray, test: Files, test_groups: np.ndarray) -> np.ndarray:
    """Tell which training images share a group with a test image, or a file that the user has not divided."""
    tested = {spelling(group) for group in set(test_groups.tolist()) - {""}}
    shared = np.isin(train_groups, [group for group in set(train_groups.tolist()) if spelling(group) in tested])
    if not (_cut_files(train) or _cut_files(test)):
        return shared
    train_files, test_files = _real_files(train), _real_files(test)
    undivided = np.isin(train_files, test_files[named_only(test_groups) == ""]) | (named_only(train_groups) == "")
    return shared | (np.isin(train_files, test_files) & undivided)


def _cut_files(files: Files) -> set[str]:
    """Return the files of which some tile, frame or page is listed."""
    if b"#" not in files.names.tobytes():
        return set()
    return {file for name in files if (file := file_of(name)) != name}


def _real_files(files: Files) -> np.ndarray:
    real = {file: os.path.realpath(files.root / file) for file in set(map(file_of, files))}
    return np.array([real[file_of(name)] for name in files])


def _group_of(file: Path) -> str:
    """Name a file's group by its content, so that the name survives a move and differs from a namesake's."""
    try:
        return f"{file.name}{OF_FILE}{file_hash(file)[:12]}"
    except OSError:  # decoding will name it
        return f"{file.name}{OF_FILE}"
