"""The whole route under one budget: pretrain, compare the ways to a classifier, and keep what wins."""

import copy
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import nn

from selftaught.console import duration, say, warn
from selftaught.data.files import Skipped
from selftaught.data.labels.classes import read_splits
from selftaught.devices import pick_device
from selftaught.engine import Budget, Outcome
from selftaught.engine.distributed.worker import distributed
from selftaught.errors import UserError, require, unknown
from selftaught.method import Distill, Finetune, Method
from selftaught.model import Model, save
from selftaught.model.registry import native_size, stock_model
from selftaught.settings import Overrides
from selftaught.workflows import evidence, verdicts
from selftaught.workflows.contest import FOLDS, Contest
from selftaught.workflows.exam import Exam, all_skipped
from selftaught.workflows.labelled import Labelled, chosen_labels
from selftaught.workflows.pretrain import find_method, pretraining, starting_model
from selftaught.workflows.ranking import Candidate, Ranking
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import open_run
from selftaught.workflows.sources import unlabelled_files
from selftaught.workflows.stage import OUTCOME, Stage
from selftaught.workflows.start import start_from, store_like

CONTEST_SHARE = 0.6  # the candidates' training, against that of pretraining


@dataclass(frozen=True)
class Fitted:
    out: str
    verdict: str
    chosen: str
    candidates: list[Candidate]
    gain: float | None  # of the best candidate with pretraining over the best without
    gain_error: float | None
    measured_on: str | None  # "test" or "folds": where the next three come from
    accuracy: float | None
    balanced_accuracy: float | None
    recall: dict[str, float] | None
    classes: list[str]
    labels: int
    images: int
    kept_out: int  # unlabelled images that are copies of test images
    skipped: list[Skipped]
    warnings: list[str]


@distributed
def fit(
    images: str | Path,
    train: str | Path,
    out: str | Path,
    *,
    test: str | Path | None = None,
    labels_per_class: int | None = None,
    label_fraction: float | None = None,
    method: str | type[Method] | None = None,
    backbone: str | nn.Module | None = None,
    weights: str | Path | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    domain: str | None = None,
    tile: int | None = None,
    bands: str | Sequence[int] | None = None,
    seed: int | None = None,
    device: str | None = None,
    processes: int | None = None,
    config: str | Path | None = None,
    set: Overrides | None = None,
) -> Fitted:
    """The best classifier that `images` and the labels in `train` give, and a verdict on whether pretraining helped.

    `minutes` covers everything. `epochs` or `steps` set the pretraining, and the rest follows in proportion.
    Settings are pretraining's, unless written `finetune.KEY` or `distill.KEY`.
    """
    arguments = dict(locals())
    request = Request.read(arguments)
    kind = find_method(method or request.flags.method)
    if not issubclass(kind, Method):
        raise UserError(f"{kind.name} learns from text, and fit is for images. Use pretrain.")
    _check_settings(request, kind)
    known, asked = read_splits(train, test)
    known, where = chosen_labels(known, request.flags), pick_device(device)

    with open_run(out, "fit") as run:
        # Labels may change: that redoes only the stages that use them.
        run.expect(request.identity() | {"method": kind.name, "labels_per_class": None, "label_fraction": None})
        files = unlabelled_files(run, images, kind)
        start = start_from(run, files, request.flags, backbone, kind, where, asked.files if asked else None)
        require(
            not start.model.labelled,
            f"{start.weights} has learned from labels, which could then not score it. "
            "Start from the run that it was fine-tuned from: for a run of fit, its folder pretrained.",
        )
        data = Labelled.of(known, store_like(start.store, known.files), asked)
        data.require_classes()
        exam = Exam.of(asked, start.store)
        if run.finished(data, request, exam):
            return replace(run.result(Fitted), out=str(run.folder))

        data.announce()
        encoders = {"start": starting_model(start)}
        name = start.model.architecture.name
        if start.weights == "public" and native_size(name) != start.model.preprocessing.size:
            encoders["native"] = stock_model(name, True, start.store.pixels).place(where)
            encoders["native"].domain = start.model.domain
        stage, budget = pretraining(run, kind, start, request.part("")), request.budget
        if not (run.folder / "pretrained" / OUTCOME).exists():
            budget = _pretraining_budget(budget, encoders, len(data), len(exam.data) if exam else 0)
        outcome = stage.run(run.folder / "pretrained", budget)
        encoders["pretrained"] = copy.deepcopy(start.model).eval()
        encoders["pretrained"].cut_head(0)

        folder, work = (
            run.folder / "candidates" / f"{data.digest()}{request.digest()}",
            CONTEST_SHARE * _work(stage, outcome),
        )
        contest = Contest(folder, data, stage.images, encoders, start.origin, request, work)
        say(f"Comparing {len(contest.entries)} candidates on {FOLDS} folds of {len(data):,} labels.")
        ranking = Ranking(contest)
        winner = contest.model(ranking.chosen)
        winner.note_labelled(data.labels.files)
        tested = {ranking.chosen: exam.mark(winner)} if exam else {}
        for entry in contest.entries:
            if exam and entry.training == "frozen" and entry not in tested:
                tested[entry] = exam.mark(contest.model(entry))
        marked = (tested or ranking.held_out).get(ranking.chosen)
        save(winner, run.folder)

        done = Fitted(
            out=str(run.folder),
            verdict=verdicts.on_contest(ranking.gain, len(contest.scored)),
            chosen=ranking.chosen.name,
            candidates=[ranking.row(entry, tested.get(entry)) for entry in contest.entries],
            gain=ranking.gain.value if ranking.gain else None,
            gain_error=ranking.gain.error if ranking.gain else None,
            measured_on="test" if exam else "folds" if marked else None,
            accuracy=marked.scores.accuracy if marked else None,
            balanced_accuracy=marked.scores.balanced_accuracy if marked else None,
            recall=marked.scores.recall if marked else None,
            classes=list(known.classes),
            labels=len(data),
            images=len(start.rows),
            kept_out=len(start.store) - len(start.rows),
            skipped=all_skipped(start.store, data, exam),
            warnings=outcome.warnings + contest.warnings(),
        )
        compared = {"before": encoders["start"], "after": encoders["pretrained"]}
        evidence.publish(
            run,
            command_line("fit", arguments),
            done.verdict,
            evidence.of_training(stage, outcome, compared["before"], compared["after"]),
            evidence.of_marks(marked, "test images" if exam else "held-out labels"),
            evidence.of_curves(exam.curves(compared, data) if exam else contest.curves()),
            evidence.of_skipped(done.skipped),
            {"candidates": [asdict(row) for row in done.candidates], "chosen": done.chosen, "labels": len(data)},
        )
        contest.tidy(ranking.chosen)  # first, since a finished run never comes here again
        run.finish(asdict(done), data, request, exam)
        return done


def _check_settings(request: Request, kind: type[Method]) -> None:
    stages = {"": kind, Finetune.name: Finetune, Distill.name: Distill}
    for key in request.overrides:
        if key.rpartition(".")[0] not in stages:
            raise unknown("stage", key.rpartition(".")[0], (Finetune.name, Distill.name))
    for prefix, method in stages.items():
        request.part(prefix).check(method)
    layers = [key for key in request.overrides if key.endswith(".head_layer")]
    require(not layers, "fit always fine-tunes from the backbone. For head_layer, use finetune on RUN/pretrained.")


def _pretraining_budget(budget: Budget, encoders: dict[str, Model], labels: int, tests: int) -> Budget:
    """Pretraining's share of the time that scoring the candidates leaves."""
    if budget.steps or budget.epochs:
        return budget
    # Each of the four other candidates reads every label once. The report, and starting each stage, cost some more.
    passes = {"start": 5 * labels + 3 * tests + 2500, "native": labels + tests}
    scoring, left = sum(passes[name] * _pace(net) for name, net in encoders.items()), budget.seconds_left()
    if scoring > 0.6 * left:
        warn(
            f"Scoring these labels takes about {duration(scoring)}, so the run will overshoot. Give it more --minutes."
        )
    return budget.cut_to(max(left - scoring, 0.4 * left, 1) / (1 + CONTEST_SHARE))


def _pace(model: Model) -> float:
    """Seconds to embed one image."""
    size = model.preprocessing.size
    batch = torch.zeros(model.batch_size(), model.architecture.channels, size, size)
    model.features([batch])
    began = time.perf_counter()
    model.features([batch])
    return (time.perf_counter() - began) / len(batch)


def _work(stage: Stage, outcome: Outcome) -> float:
    """Pretraining's cost, in whole images through the network. It needs no clock, so a budget of steps repeats."""
    settings, size = stage.method.settings, stage.method.model.preprocessing.size
    main, local = ((side / size) ** 2 for side in stage.method.sides)
    return outcome.steps * settings.batch_size * (settings.augment.views * main + settings.augment.local_views * local)
