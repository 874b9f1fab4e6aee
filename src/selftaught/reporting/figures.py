"""This module works out what the page shows beside its charts: the confused classes, and the places on the map."""

import math
from typing import Any

import numpy as np

from selftaught.reporting.headline import Run

PAIRS = 3  # that a sentence names


def confused_pairs(run: Run) -> list[tuple[str, str, int]]:
    """Return the mistakes that recur most, each as the true class, the class that it was taken for, and how often."""
    rows = run["confusion"]
    rounds = run["scores"].get("rounds", 1)  # one image alone may be wrong so often
    pairs = [
        (row["name"], other["name"], count)
        for row in rows
        for other, count in zip(rows, row["counts"], strict=True)
        if count > rounds and other is not row
    ]
    return sorted(pairs, key=lambda pair: -pair[2])[:PAIRS]


def map_grid(points: list[dict[str, Any]]) -> tuple[int, int, list[tuple[int, int, dict[str, Any]]]]:
    """Give each point a cell of its own, near its place. Return the rows, the columns, and (row, column, point)."""
    from scipy.optimize import linear_sum_assignment

    rows = math.ceil(math.sqrt(0.85 * len(points)))  # with the columns, about twice the cells, so that gaps remain
    columns = 2 * rows
    cells = np.indices((rows, columns)).reshape(2, -1).T
    wanted = np.array([(point["y"] * (rows - 1), point["x"] * (columns - 1)) for point in points])
    _, taken = linear_sum_assignment(np.square(wanted[:, None] - cells).sum(2))
    return rows, columns, [(*cells[taken[number]].tolist(), points[number]) for number in taken.argsort()]
