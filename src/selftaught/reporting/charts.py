"""This module lays out charts for the templates to draw as SVG."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from selftaught.reporting.headline import Run, headline_of

LEFT, RIGHT, TOP, BOTTOM = 44, 324, 10, 166  # the plot, within a view of 340 x 204
MORE_LABELS = "Would more labels help?"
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
    style: str = "line"  # or "dots" for a cloud, or "mark" for the point that the reader should find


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
            if (points := [(row["step"], row[key], 0.0) for row in run.get("history", ()) if key in row])
        ]
        if key == "loss" and series and len(runs) == 1 and (chance := runs[0].get("chance")):
            series.append(Series("chance", -1, [(0, chance, 0), (series[0].points[-1][0], chance, 0)], dashed=True))
        if series:
            charts.append(_lay_out(title, note, "step", series, percent=key in ("knn", "accuracy")))
    return charts


def of_labels(run: Run) -> Chart | None:
    """Return the chart of the score against the number of labels, or None if the run did not measure it."""
    curves = run.get("curves") or {}
    headline = headline_of(run)
    if not any(len(curve) > 1 for curve in curves.values()):
        return None
    if headline and "rivals" in run:
        series = _label_series(curves, "labels", "error")
        series.append(Series("this model", 2, [(run["labels"], headline.value, headline.error)], style="mark"))
        note = "The lines follow a quick, simple model as it gets more labels. Whiskers are one standard error."
        return _lay_out(MORE_LABELS, note, "labels", series, percent=headline.wording.is_share, log=True)
    if headline and headline.on != "test images":
        return None  # up to 0.3.0, fit drew it from one fold, where it strayed far from the headline
    series = _label_series(curves, "labels_per_class", "std")
    if headline:
        counts = [x for line in series for x, _, _ in line.points]
        series.append(Series("this model", 2, [(x, headline.value, 0) for x in (min(counts), max(counts))]))
    note = "A quick classifier on the network's features. Whiskers show how it varies with the labels drawn."
    return _lay_out(MORE_LABELS, note, "labels for each class", series, percent=True, log=True)


def _label_series(curves: dict[str, list[dict]], x: str, error: str) -> list[Series]:
    before = "without your unlabelled images" if "after" in curves else "before training"
    return [
        Series(
            "with them" if when == "after" else before,
            0 if when == "after" else -1,
            [(point[x], point["mean"], point[error]) for point in curve],
            dashed=when == "before",
        )
        for when, curve in curves.items()
        if curve
    ]


def of_threshold(run: Run) -> Chart | None:
    """Return the chart of recall against false alarms, with the saved threshold marked, if the run has one."""
    chosen = run.get("threshold") or run.get("anomaly") or {}
    if chosen.get("recall") is None or chosen.get("false_alarms") is None:  # one of the two kinds had no images
        return None
    if "curve" in chosen:
        points = [(false_alarms, recall) for _, recall, false_alarms in chosen["curve"]]
    else:
        good, bad = np.array(chosen["good_scores"]), np.array(chosen["bad_scores"])
        cuts = np.quantile(np.concatenate([good, bad]), np.linspace(0, 1, 200))
        points = [(0, 0), *((float((good >= cut).mean()), float((bad >= cut).mean())) for cut in cuts)]
    series = [
        Series("other thresholds", 0, [(x, y, 0) for x, y in sorted(points)]),
        Series("this model's threshold", 1, [(chosen["false_alarms"], chosen["recall"], 0)], style="mark"),
    ]
    title = "Share caught (recall) against false alarms"
    return _lay_out(
        title, "A lower threshold catches more, and raises more alarms.", "false alarms", series, True, x="%"
    )


def of_estimates(run: Run) -> Chart | None:
    """Return the chart of each estimate against the true value, if the run learned a number."""
    if not (points := (run.get("regression") or {}).get("points")):
        return None
    truths = [truth for truth, *_ in points]
    series = [
        Series("an image", 0, [(truth, value, 0) for truth, value, _, _ in points], style="dots"),
        Series("exact", -1, [(end, end, 0) for end in (min(truths), max(truths))], dashed=True),
    ]
    column = run["regression"]["column"]
    return _lay_out("Estimate against truth", "", f"true {column}", series, percent=False, x="number")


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
    x: str = "count",  # or "%", or "number", which need not start at 0
) -> Chart:
    points = [point for line in series for point in line.points]
    xs = sorted({place for place, _, _ in points})
    if log or names:
        x_ticks = xs
    elif x == "count":
        x_ticks = [tick for tick in _ticks(0, max(4, xs[-1])) if tick <= xs[-1]]
    else:
        x_ticks = _ticks(xs[0], xs[-1])
    low = min(y - error for _, y, error in points)
    high = max(y + error for _, y, error in points)
    if percent:
        y_ticks = _ticks(max(0, min(low, high - 0.02)), min(1, max(high, 0.02)))
    else:
        y_ticks = _ticks(low if x == "number" else min(0, low), high)
    x_text = {"count": "{:,.0f}", "%": "{:.0%}", "number": "{:g}"}[x].format
    warp: Callable[[float], float] = math.log if log else float
    first = warp(x_ticks[0])
    span = warp(max(xs[-1], x_ticks[-1])) - first
    scale = (BOTTOM - TOP) / (y_ticks[-1] - y_ticks[0])

    def across(x: float) -> float:
        return round(LEFT + 6 + (RIGHT - LEFT - 12) * ((warp(x) - first) / span if span else 0.5), 1)

    def down(y: float) -> float:
        return round(BOTTOM - scale * (y - y_ticks[0]), 1)

    return Chart(
        title,
        note,
        x_title,
        [(across(tick), names[int(tick)] if names else x_text(tick)) for tick in x_ticks],
        [(down(y), f"{100 * y:g}%" if percent else f"{y:g}") for y in y_ticks],
        [line._replace(points=[(across(x), down(y), scale * error) for x, y, error in line.points]) for line in series],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers that enclose `low` to `high`."""
    low = low if high - low > 1e-9 * max(1e-20, abs(high)) else high - 0.02 * max(1, abs(high))
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [float(f"{step * number:.12g}") for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
