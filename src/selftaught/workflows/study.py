"""Run one of the papers' experiments, or a grid of your own, on your images."""

import statistics
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from selftaught.atomic import read_sealed, write_json, write_sealed
from selftaught.console import counted, duration, say, warn
from selftaught.data.labels.classes import read_splits
from selftaught.data.tables import write_csv
from selftaught.devices import pick_device
from selftaught.engine import Budget
from selftaught.engine.loop import seconds_per_step
from selftaught.errors import Damaged, UserError, require
from selftaught.experiments.declaration import Cell, Study, read_study
from selftaught.experiments.findings import Judged, Result, judge
from selftaught.method import Method
from selftaught.reporting.study import write_study_page
from selftaught.settings import Overrides
from selftaught.workflows.marking import Marker
from selftaught.workflows.request import BUDGETS, Request, command_line
from selftaught.workflows.runs import open_run
from selftaught.workflows.sources import unlabelled_files
from selftaught.workflows.trials import TUNING_SHARE, Bench, Trial

SCORING_SECONDS = 3  # a probe, beside embedding
FAILURES = UserError, RuntimeError, ValueError, MemoryError  # that end a cell, but not the study


class Cost(NamedTuple):
    """A cell's, in seconds."""

    pace: float  # of pretraining, for an image
    each: float  # of all the stages that it does not share, for an image of the study's length
    scoring: float
    batch: int


@dataclass(frozen=True)
class Row:
    options: dict[str, str]
    accuracy: float | None  # the mean over seeds, on the test images
    deviation: float | None  # over seeds
    validation: float | None
    seeds: list[dict[str, float]]  # every measure
    errors: list[str]


@dataclass(frozen=True)
class Studied:
    out: str
    study: str
    cells: list[Row]
    findings: list[Judged]
    best: dict[str, str] | None  # the options that won on validation; their settings are in best.json
    test_images: int


def study(
    name: str | Path,
    images: str | Path,
    train: str | Path,
    test: str | Path,
    out: str | Path,
    *,
    minutes: float | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    seeds: int = 1,
    vary: Overrides | None = None,
    method: str | None = None,
    backbone: str | None = None,
    weights: str | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    domain: str | None = None,
    device: str | None = None,
    config: str | Path | None = None,
    set: Overrides | None = None,
) -> Studied:
    """Train and score every cell of the study `name`, or of a TOML file. The same call resumes, and retries failures.

    `minutes` is for the whole study; `epochs` are for each cell, and `steps` for the first, whose epochs the rest get.
    The other flags go to every cell.
    """
    arguments = dict(locals())
    request, declared = Request.read(arguments), read_study(name).varying(vary)
    require(0 < seeds <= 100, f"--seeds must be from 1 to 100, but is {seeds}.")
    asked = {
        key: value for key, value in request.identity().items() if value is not None and key not in (*BUDGETS, "seed")
    }
    asked |= request.overrides
    twice = min(asked.keys() & declared.varied(), default="")
    require(not twice, f"This study varies {twice}. Leave that out, or give its values with --vary {twice}=A,B.")
    if declared.varied() & {"method", "backbone", "width", "depth", "selective"} and "weights" not in declared.varied():
        asked = {"weights": declared.fixed.get("weights", "random")} | asked  # or only some cells would start trained
    known, tested = read_splits(train, test)
    assert tested

    with open_run(out, "study") as run:
        run.expect(
            request.identity() | {"cells": [cell.settings for cell in declared.cells()], "equal": declared.equal}
        )
        bench = Bench(run, unlabelled_files(run, images, Method), tested, pick_device(device))
        trials = [[Trial(bench, cell.settings | asked, seed) for cell in declared.cells()] for seed in range(seeds)]
        first = bench.start(trials[0][0].request.flags, trials[0][0].kind)
        marker = Marker.of(known, tested, first.store)
        run.expect_content("labels or test images", marker.train.digest() + marker.test.digest())
        costs = [Cost(*row) for row in run.choose("costs", lambda: _costs(trials[0], marker))]
        seen = run.choose("images seen", lambda: _share_out(declared, costs, request.budget, seeds, len(first.rows)))
        _announce(declared, trials, costs, seen, len(first.rows))
        run.begin()

        scores: list[list[dict[str, Any]]] = []
        for seed, row in enumerate(trials):
            scores.append([])
            for cell, trial, count in zip(declared.cells(), row, seen, strict=True):
                say(f"{cell.name}; seed {seed + 1} of {seeds}")
                scores[-1].append(_score(trial, count, marker, declared))
        results = [
            Result(cell, [s for s in column if "error" not in s])
            for cell, *column in zip(declared.cells(), *scores, strict=True)
        ]
        errors = [[s["error"] for s in column if "error" in s] for column in zip(*scores, strict=True)]
        require(any(result.seeds for result in results), f"Every cell failed. The first: {''.join(errors[0][:1])}")

        best = _best(results, trials[0], run.folder / "best.json")
        findings = [judge(finding, results, len(marker.test)) for finding in declared.findings]
        rows = list(map(_row, results, errors))
        done = Studied(str(run.folder), declared.name, rows, findings, best.options if best else None, len(marker.test))
        _write_table(run.folder / "results.csv", declared, scores)
        histories = [trial.history() if declared.curves else [] for trial in trials[0]]
        command = command_line("study", arguments)
        write_study_page(run.folder / "report.html", asdict(declared), asdict(done), histories, command)
        run.finish(asdict(done))
        return done


def _pace(trial: Trial) -> tuple[float, float, int]:
    """Seconds to pretrain on an image and to embed one, and the batch. A failure comes again in its turn."""
    try:
        stage, start = trial.pretraining()
        size, batch = start.model.preprocessing.size, stage.method.settings.batch_size
        began = time.perf_counter()
        start.model.features([torch.zeros(64, start.model.architecture.channels, size, size)])
        embedding = (time.perf_counter() - began) / 64
        return seconds_per_step(stage.method, stage.source, start.model.device, stage.runtime) / batch, embedding, batch
    except FAILURES:
        return 0.0, 0.0, 64


def _costs(trials: list[Trial], marker: Marker) -> list[Cost]:
    paces: dict[str, tuple[float, float, int]] = {}
    costs, pretrained = [], set[str]()
    for trial in trials:
        route, key = trial.route, trial.key()
        pace, embedding, batch = paces[key] = paces.get(key) or _pace(trial)
        own = not route.supervised and key not in pretrained
        pretrained |= {key} if own else set()
        passes = 1 if route.supervised else TUNING_SHARE * (bool(route.labels) + route.distilled)
        each = own * pace + 3 * embedding * passes  # a step on labels costs about three passes forward
        costs.append(Cost(pace, each * route.length, SCORING_SECONDS + embedding * marker.images, batch))
    return costs


def _share_out(study: Study, costs: list[Cost], budget: Budget, seeds: int, epoch: int) -> list[float]:
    """The images that each cell's pretraining sees, before its own `length`. Equal time is the first cell's."""
    first = next((cost.pace for cost in costs if cost.pace), 1.0)
    shares = [first / (cost.pace or first) if study.equal == "time" else 1.0 for cost in costs]
    if budget.steps or budget.epochs:
        unit = budget.steps * costs[0].batch if budget.steps else (budget.epochs or 0) * epoch
    else:
        left = budget.seconds_left() / seeds
        training = max(left - sum(cost.scoring for cost in costs), left / 4, 1e-3)
        unit = training / (sum(cost.each * share for cost, share in zip(costs, shares, strict=True)) or 1)
        unit = unit if budget.minutes else min(unit, Method.epochs * epoch)
    return [unit * share for share in shares]


def _announce(study: Study, trials: list[list[Trial]], costs: list[Cost], seen: list[float], epoch: int) -> None:
    seconds = len(trials) * sum(cost.each * count + cost.scoring for cost, count in zip(costs, seen, strict=True))
    seen = [count * trial.route.length for count, trial in zip(seen, trials[0], strict=True)]
    epochs = " to ".join(dict.fromkeys(f"{extreme(seen) / epoch:.3g}" for extreme in (min, max)))
    grid = f"{counted(len(costs), 'cell')} x {counted(len(trials), 'seed')}"
    say(f"{study.question}\n{grid} x {epochs} epochs: about {duration(seconds)}.")
    if min(count / cost.batch for cost, count in zip(costs, seen, strict=True)) < 100:
        warn("Some cells get under 100 steps, which shows little. Give more --minutes, or a smaller --backbone.")


def _score(trial: Trial, images: float, marker: Marker, study: Study) -> dict[str, Any]:
    """Scores are kept. A failure is not, so the next command tries again."""
    path = (
        trial.bench.run.folder
        / "scores"
        / f"{trial.key('projected', 'labels', 'head_layer', 'distilled', 'supervised')}.json"
    )
    with suppress(Damaged):  # or missing
        return read_sealed(path)
    try:
        model, outcome = trial.train(images, marker.train, marker.glance if study.curves else None)
        write_sealed(path, marker.scores(model, outcome, trial.route.projected, study.shows))
    except FAILURES as error:
        warn(f"This cell failed, and the study goes on. {error}")
        return {"error": str(error) or type(error).__name__}
    return read_sealed(path)


def _row(result: Result, errors: list[str]) -> Row:
    values = result.values("accuracy")
    accuracy, validation = (
        statistics.mean(result.values(name)) if values else None for name in ("accuracy", "validation")
    )
    return Row(
        result.cell.options,
        accuracy,
        statistics.stdev(values) if len(values) > 1 else None,
        validation,
        result.seeds,
        errors,
    )


def _best(results: list[Result], trials: list[Trial], path: Path) -> Cell | None:
    """The pretraining that wins on validation, written as `pretrain --config` takes it."""
    pairs = [pair for pair in zip(results, trials, strict=True) if pair[0].seeds and not pair[1].route.supervised]
    if not pairs:
        return None
    result, trial = max(pairs, key=lambda pair: statistics.mean(pair[0].values("validation")))
    write_json(path, {key: value for key, value in trial.recipe.items() if "." not in key})
    return result.cell


def _write_table(path: Path, study: Study, scores: list[list[dict[str, Any]]]) -> None:
    measures = list(dict.fromkeys(key for row in scores for found in row for key in found))
    rows = (
        [*cell.options.values(), seed, *(found.get(key, "") for key in measures)]
        for seed, row in enumerate(scores)
        for cell, found in zip(study.cells(), row, strict=True)
    )
    write_csv(path, [*study.vary, "seed", *(f"final_{key}" if key in study.vary else key for key in measures)], rows)
