"""This module lays out line charts for the templates to draw as SVG."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Run = dict[str, Any]
LEFT, RIGHT, TOP, BOTTOM = 44, 324, 10, 166  # the plot, within a view of 340 x 204
MEASURES = {
    "loss": ("Loss", "Lower is better."),
    "knn": ("kNN accuracy", "On a sample of the held-out images."),
    "accuracy": ("Task accuracy", "How often the method's own question is answered rightly."),
    "gradient_peak": ("First layers' largest gradient", "A spike often comes before a dip in accuracy."),
    "critic": ("The critic's loss", "1.39 if it cannot tell made from real; near 0 if it always can."),
    "stability": ("Cluster agreement", "Normalised mutual information with the epoch before."),
    "output_rank": ("Rank of the projections", "Near 1, the method has collapsed."),
    "spread": ("Feature spread", "Near 0, all images look alike to the model."),
    "rank": ("Effective rank", "How many directions the features use."),
}


class Series(NamedTuple):
    """A series is one line of a chart, with error bars."""

    name: str
    colour: int
    points: list[tuple[float, float, float]]  # x, y and the error of y
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart holds all that a template needs to draw it. Each tick is a position and its text."""

    title: str
    note: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]  # in the view's coordinates


def of_training(runs: list[Run], measures: Iterable[str] = MEASURES) -> list[Chart]:
    """Return a chart over the training steps for each of `measures` that some run recorded."""
    charts = []
    for key in measures:
        title, note = MEASURES[key]
        series = [
            Series(run["name"] if len(runs) > 1 else "", colour, points)
            for colour, run in enumerate(runs)
            if (points := [(row["step"], row[key], 0.0) for row in run["history"] if key in row])
        ]
        if key == "loss" and series and len(runs) == 1 and (chance := runs[0].get("chance")):
            series.append(Series("chance", -1, [(0, chance, 0), (series[0].points[-1][0], chance, 0)], dashed=True))
        if series:
            charts.append(_lay_out(title, note, "step", series, percent=key in ("knn", "accuracy")))
    return charts


def of_labels(runs: list[Run]) -> Chart | None:
    """Return the chart of accuracy against labels per class, or None if no run measured it."""
    series = [
        Series(
            f"{run['name']}, {when}" if len(runs) > 1 else f"{when} learning from your images",
            colour,
            [(point["labels_per_class"], point["mean"], point["std"]) for point in curve],
            dashed=when == "before",
        )
        for colour, run in enumerate(runs)
        for when, curve in run.get("curves", {}).items()
    ]
    return _lay_out("Accuracy", "", "labels per class", series, percent=True, log=True) if series else None


def of_options(axis: str, options: list[str], lines: dict[str, list[tuple[float, float, float]]]) -> Chart:
    """Return the chart of accuracy over the options of a study's axis. A point's x is its option's place."""
    series = [Series(name, colour, points) for colour, (name, points) in enumerate(lines.items())]
    return _lay_out("Accuracy", "", axis.replace("_", " "), series, percent=True, names=options)


def _lay_out(
    title: str,
    note: str,
    x_title: str,
    series: list[Series],
    percent: bool,
    log: bool = False,
    names: Sequence[str] = (),
) -> Chart:
    points = [point for line in series for point in line.points]
    xs = sorted({x for x, _, _ in points})
    x_ticks = xs if log or names else [tick for tick in _ticks(0, max(4, xs[-1])) if tick <= xs[-1]]
    low = min(y - error for _, y, error in points)
    high = max(y + error for _, y, error in points)
    y_ticks = _ticks(max(0, low), min(1, high)) if percent else _ticks(min(0, low), high)
    warp: Callable[[float], float] = math.log if log else float
    first = warp(x_ticks[0])
    span = warp(xs[-1]) - first
    scale = (BOTTOM - TOP) / (y_ticks[-1] - y_ticks[0])

    def across(x: float) -> float:
        return round(LEFT + 6 + (RIGHT - LEFT - 12) * ((warp(x) - first) / span if span else 0.5), 1)

    def down(y: float) -> float:
        return round(BOTTOM - scale * (y - y_ticks[0]), 1)

    return Chart(
        title,
        note,
        x_title,
        [(across(x), names[int(x)] if names else f"{x:,.0f}") for x in x_ticks],
        [(down(y), f"{100 * y:g}%" if percent else f"{y:g}") for y in y_ticks],
        [line._replace(points=[(across(x), down(y), scale * error) for x, y, error in line.points]) for line in series],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers that enclose `low` to `high`."""
    low = min(low, high - 0.02)
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [round(step * number, 10) for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
