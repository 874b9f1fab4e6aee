"""The order of the labels, which every seeded draw, fold and batch follows. No class's name has a part in it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from selftaught.atomic import read_sealed
from selftaught.data.files import Files
from selftaught.data.labels.classes import Labels
from selftaught.data.parts import file_of
from selftaught.errors import Damaged
from selftaught.runs.folder import RECORD, SPARE, Run

CHOICE = "neutral_label_order"  # its key among a run's choices


def in_neutral_order(labels: Labels) -> Labels:
    """Sort the labels by their files' names, without the folders, and equal names by the files' size and content."""
    paths = [file_of(name) for name in labels.files]
    keys: dict[str, tuple] = {path: (path.rpartition("/")[2],) for path in paths}
    for measure in (_sizes, Files.hashes):  # each only for the files that are still tied, since reading them is slow
        counts = Counter(keys.values())
        tied = Files.of(labels.files.root, (path for path, key in keys.items() if counts[key] > 1))
        keys |= {path: (*keys[path], value) for path, value in zip(tied, measure(tied), strict=True)}
    return labels.take(np.array(sorted(range(len(paths)), key=lambda row: keys[paths[row]])))


def _sizes(files: Files) -> Iterator[int]:
    for name in files:
        try:
            yield (files.root / name).stat().st_size
        except OSError:
            yield 0


def in_order_for(out: str | Path, labels: Labels) -> Labels:
    """Return the labels in the order that the run in the folder `out` uses, whether it has begun or not."""
    return in_neutral_order(labels) if _is_neutral(Path(out).expanduser()) else labels


def keep_label_order(run: Run) -> bool:
    """Record in the run whether its order is neutral, and return that."""
    return run.choose(CHOICE, lambda: _is_neutral(run.folder))


def _is_neutral(folder: Path) -> bool:
    """Runs of releases up to 0.3.0 have no such choice. They keep the order of the paths, and so their labels."""
    for name in (RECORD, SPARE):
        with suppress(OSError, Damaged):
            return bool(read_sealed(folder / name).get("chosen", {}).get(CHOICE))
    return True
