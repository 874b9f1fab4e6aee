"""Run one of the papers' experiments, or a grid of your own, on your images."""

import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from selftaught.atomic import read_sealed, write_json, write_sealed
from selftaught.commands import command
from selftaught.commands.options import StudyOptions
from selftaught.console import say, warn
from selftaught.data.labels.classes import read_splits
from selftaught.data.survey import typical_side
from selftaught.data.tables import write_csv
from selftaught.devices import free_to_train
from selftaught.errors import Damaged, require
from selftaught.experiments.budget import FAILURES, Cost, announce, measure_costs, share_out
from selftaught.experiments.cells import StudyData, Trial
from selftaught.experiments.declaration import Study, read_study
from selftaught.experiments.findings import Judged, Result, judge
from selftaught.experiments.scoring import CellScorer
from selftaught.reporting.study import write_study_page
from selftaught.runs.folder import open_run
from selftaught.runs.request import BUDGETS, Request
from selftaught.tasks.label_order import keep_label_order
from selftaught.training.setup import unlabelled_files

Scores = dict[str, Any]  # a trial's measures, or its "error"


@dataclass(frozen=True)
class CellResult:
    """The scores of one cell over its seeds."""

    options: dict[str, str]
    accuracy: float | None  # the mean over seeds, on the test images
    deviation: float | None  # over seeds
    validation: float | None
    seeds: list[dict[str, float]]  # every measure
    errors: list[str]


@dataclass(frozen=True)
class Studied:
    """The result of `study`."""

    out: str
    study: str
    cells: list[CellResult]
    findings: list[Judged]
    best: dict[str, str] | None  # the options that won on validation; their settings are in best.json
    test_images: int


@command(StudyOptions)
@free_to_train()
def study(options: StudyOptions) -> Studied:
    """Train and score every cell of the study `name`, or of a TOML file. The same call resumes, and retries failures.

    `minutes` is for the whole study; `epochs` are for each cell, and `steps` for the first, whose epochs the rest get.
    The other flags go to every cell.
    """
    request = Request.read(options)
    declared = read_study(options.name).varying(options.vary)
    cells = declared.cells()
    common = _common_settings(request, declared)
    train, test = read_splits(options.train, options.test, hints=options.hints)
    assert test
    identity = request.identity() | {"cells": [cell.settings for cell in cells], "equal": declared.equal}

    with open_run(options.out, options, identity) as run:
        files = unlabelled_files(options.images)
        data = StudyData(run, files, typical_side(files), test.files, options.device)
        trials = [[Trial(data, cell.settings | common, seed) for cell in cells] for seed in range(options.seeds)]
        images = trials[0][0].start().images
        scorer = CellScorer.of(train, test, images.store, as_of_0_3=not keep_label_order(run))
        run.expect_content("labels or test images", scorer.train.digest() + scorer.test.digest())
        costs = [Cost(*row) for row in run.choose("costs", lambda: measure_costs(trials[0], scorer.images))]
        seen = run.choose("images seen", lambda: share_out(declared, costs, request.budget, options.seeds, len(images)))
        announce(declared, trials, costs, seen, len(images))
        run.begin()

        scores: list[list[Scores]] = [[] for _ in cells]  # for each cell, and each of its seeds
        for seed, row in enumerate(trials):
            for cell, trial, count, seeds in zip(cells, row, seen, scores, strict=True):
                say(f"{cell.name}; seed {seed + 1} of {options.seeds}")
                seeds.append(_train_and_score(trial, count, scorer, declared))
        results = [
            Result(cell, [s for s in seeds if "error" not in s]) for cell, seeds in zip(cells, scores, strict=True)
        ]
        require(any(result.seeds for result in results), f"Every cell failed. The first: {scores[0][0].get('error')}")

        best = _write_best(run.folder / "best.json", results, trials[0])
        findings = [judge(finding, results, len(scorer.test)) for finding in declared.findings]
        rows = list(map(_summarise, results, scores))
        result = Studied(str(run.folder), declared.name, rows, findings, best, len(scorer.test))
        _write_table(run.folder / "results.csv", declared, scores)
        histories = [trial.history() if declared.curves else [] for trial in trials[0]]
        write_study_page(run.folder / "report.html", asdict(declared), asdict(result), histories, run.command_line)
        return run.finish(result)


def _common_settings(request: Request, study: Study) -> dict[str, Any]:
    """Return the flags and settings that go to every cell."""
    flags = {key: value for key, value in request.identity().items() if key not in (*BUDGETS, "seed")}
    common = {key: value for key, value in flags.items() if value is not None} | request.overrides
    twice = min(common.keys() & study.varied(), default="")
    require(not twice, f"This study varies {twice}. Leave that out, or give its values with --vary {twice}=A,B.")
    if study.varied() & {"method", "backbone", "width", "depth", "selective"} and "weights" not in study.varied():
        return {"weights": study.fixed.get("weights", "random")} | common  # or only some cells would start trained
    return common


def _train_and_score(trial: Trial, images: float, scorer: CellScorer, study: Study) -> Scores:
    """Return a trial's scores, which are kept. A failure is not kept, so the next command tries again."""
    key = trial.key("projected", "labels", "head_layer", "distilled", "supervised")
    path = trial.data.run.folder / "scores" / f"{key}.json"
    with suppress(Damaged):  # or missing
        return read_sealed(path)
    try:
        model, outcome = trial.train(images, scorer.train, scorer.monitor if study.curves else None)
        write_sealed(path, scorer.scores(model, outcome, trial.route.projected, study.shows))
    except FAILURES as error:
        warn(f"This cell failed, and the study goes on. {error}")
        return {"error": str(error) or type(error).__name__}
    return read_sealed(path)


def _summarise(result: Result, seeds: list[Scores]) -> CellResult:
    accuracies = result.values("accuracy")
    return CellResult(
        options=result.cell.options,
        accuracy=statistics.mean(accuracies) if accuracies else None,
        deviation=statistics.stdev(accuracies) if len(accuracies) > 1 else None,
        validation=statistics.mean(result.values("validation")) if accuracies else None,
        seeds=result.seeds,
        errors=[scores["error"] for scores in seeds if "error" in scores],
    )


def _write_best(path: Path, results: list[Result], trials: list[Trial]) -> dict[str, str] | None:
    """Write the pretraining that wins on validation as `pretrain --config` takes it, and return its options."""
    pairs = [pair for pair in zip(results, trials, strict=True) if pair[0].seeds and not pair[1].route.supervised]
    if not pairs:
        return None
    result, trial = max(pairs, key=lambda pair: statistics.mean(pair[0].values("validation")))
    write_json(path, {key: value for key, value in trial.recipe.items() if "." not in key})
    return result.cell.options


def _write_table(path: Path, study: Study, scores: list[list[Scores]]) -> None:
    measures = list(dict.fromkeys(key for seeds in scores for found in seeds for key in found))
    rows = (
        [*cell.options.values(), seed, *(found.get(key, "") for key in measures)]
        for seed, row in enumerate(zip(*scores, strict=True))
        for cell, found in zip(study.cells(), row, strict=True)
    )
    write_csv(path, [*study.vary, "seed", *(f"final_{key}" if key in study.vary else key for key in measures)], rows)
