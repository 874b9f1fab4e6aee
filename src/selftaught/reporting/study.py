"""This module writes a study's page: the paper's findings beside those here, the figure, and every score."""

import statistics
from pathlib import Path
from typing import Any

from selftaught.reporting import charts
from selftaught.reporting.page import render


def write_study_page(
    path: Path, study: dict[str, Any], done: dict[str, Any], histories: list[list[dict[str, float]]], command: str
) -> None:
    """Write the page of a declared `study` from its results, `done`, and each cell's training history."""
    cells = done["cells"]
    axes = {axis: list(options) for axis, options in study["vary"].items()}
    for cell in cells:
        shown = {name: [seed[name] for seed in cell["seeds"] if name in seed] for name in ("knn", *study["shows"])}
        cell["means"] = {name: statistics.mean(values) for name, values in shown.items() if values}
    scored = [cell for cell in cells if cell["seeds"]]
    chart = None
    figure = "bars" if study["figure"] == "matrix" and len(axes) != 2 else study["figure"]
    if figure == "lines":
        across = next(iter(axes))
        lines: dict[str, list[tuple[float, float, float]]] = {}
        for cell in scored:
            name = ", ".join(option for axis, option in cell["options"].items() if axis != across)
            point = axes[across].index(cell["options"][across]), cell["accuracy"], cell["deviation"] or 0
            lines.setdefault(name, []).append(point)
        chart = charts.of_options(across, axes[across], lines)
    runs = [
        {"name": ", ".join(cell["options"].values()), "history": history}
        for cell, history in zip(cells, histories, strict=True)
    ]
    curves = charts.of_training(runs, study["curves"])
    figures = {"figure": figure, "chart": chart, "curves": curves}
    render(path, "study.html.jinja", study=study, done=done, scored=scored, axes=axes, command=command, **figures)
