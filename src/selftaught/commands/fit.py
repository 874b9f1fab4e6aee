"""From images and a few labels to a model: compare the ways to one, keep what wins, and say how good it is."""

from dataclasses import asdict, replace
from pathlib import Path

from selftaught.commands import command
from selftaught.commands.options import FitOptions
from selftaught.console import say
from selftaught.engine.distributed.worker import distributed
from selftaught.errors import UserError, require
from selftaught.model import save
from selftaught.reporting import sections
from selftaught.runs.folder import open_run
from selftaught.runs.request import Request
from selftaught.selection import storage
from selftaught.selection.candidates import Candidate
from selftaught.selection.evidence import of_learning
from selftaught.selection.ladder import Ladder
from selftaught.selection.pretraining import Pretraining, checked_method
from selftaught.selection.ranking import Ranking
from selftaught.selection.recall import Recall
from selftaught.selection.verdict import Verdict
from selftaught.selection.winner import Winner
from selftaught.tasks import task_to_fit
from selftaught.tasks.base import SelfFitting
from selftaught.tasks.fitted import Fitted
from selftaught.tasks.label_order import keep_label_order
from selftaught.tasks.labelled import LabelledPredictions
from selftaught.tasks.splits import all_skipped
from selftaught.training.foundation import Foundation

TRAINING_FLAGS = ("method", "backbone", "weights", "steps", "epochs", "batch_size", "processes")
REPORTED = (
    *("task", "candidates", "chosen", "labels", "warnings", "advice"),
    *("metric", "score", "accuracy_error", "measured_on", "measured_images", "images", "gain", "gain_error"),
)


@command(FitOptions)
@distributed
def fit(options: FitOptions) -> Fitted:
    """Make the best model that `images` and the labels in `train` give, and say whether the images helped.

    It adapts a frozen foundation model in closed form, within `minutes`. Any option or setting of training, such as
    `method`, `backbone` or `steps`, pretrains a network instead. Settings are then pretraining's, unless written
    `finetune.KEY` or `distill.KEY`.
    """
    request = Request.read(options)
    task = task_to_fit(options.task)
    if isinstance(task, SelfFitting):
        return task.fit(request, Foundation.open)
    if options.train is None:
        raise UserError(f"--task {task.name} learns from labels. Give them as --train.")
    require(task.takes_recall or not options.recall, f"--recall is for classes, not for --task {task.name}.")
    kind, identity = _route_for(request)
    train_labels, test_labels = task.read(options.train, request)
    recall = Recall.read(options.recall, train_labels) if options.recall else None

    with open_run(options.out, options, identity | {"task": task.name}) as run:
        keep_label_order(run)
        route = kind(run, request, train_labels, test_labels)
        if earlier := run.earlier_result(Fitted, *route.inputs, *filter(None, [recall, route.train.grouping()])):
            return earlier
        train, test = route.train, route.test
        say(task.summary(train))
        folds = route.folds()
        if recall:
            recall.require_enough(train.labels.take(folds.scored))
        candidates = route.candidates(folds)
        say(f"Comparing {len(candidates)} candidates on held-out folds of {len(train):,} labels.")
        ranking = Ranking(*route.preference(candidates), folds, route.folder)
        winner = Winner(ranking, recall)
        winner.model.domain = request.options.domain or winner.model.domain
        save(winner.model, run.folder)

        on_test = test.predict(winner.model) if test else None
        tested = _tested(ranking, candidates, on_test) if on_test else {}
        verdict = Verdict(ranking, tested, [on_test] if on_test else winner.held_out, recall)
        result = Fitted(
            out=str(run.folder),
            verdict=verdict.text(),
            chosen=ranking.chosen.name,
            candidates=list(map(verdict.row, candidates)),
            classes=list(train.labels.classes),
            labels=len(train),
            images=route.images,
            kept_out=route.kept_out,
            skipped=all_skipped(route.store, train, test),
            warnings=route.warnings + task.unscored(train.labels, folds.scored),
            left_out=train.left_out + (test.left_out if test else []),
            advice=route.advice,
            task=task.name,
            metric=task.metric,
            suspects=len(winner.suspects),
            **verdict.measures(),
        )
        run.write_report(
            result.verdict,
            of_learning(route, verdict),
            verdict.section(),
            winner.write_mistakes(run.folder, on_test),
            sections.of_skipped(result.skipped),
            {key: value for key, value in asdict(result).items() if key in REPORTED},
        )
        if route.folder:  # what is kept lets a new test set be scored; a finished run never comes here again
            kept = [folder for c in (ranking.chosen, *ranking.rivals) for folder in c.folders(folds.all_labels)]
            storage.tidy(route.folder, candidates, kept)
        return run.finish(result)


def _route_for(request: Request[FitOptions]) -> tuple[type[Ladder] | type[Pretraining], dict]:
    """Return the route that the request asks for, and what must match to resume it. Labels may always change."""
    options = request.options
    identity = request.identity() | {"labels_per_class": None, "label_fraction": None}
    has_pretrained = Path(options.out, "pretrained").expanduser().is_dir()  # such a run carries on as it began
    has_settings = bool(request.overrides.keys() - {"precision"})
    if has_pretrained or has_settings or any(getattr(options, flag) is not None for flag in TRAINING_FLAGS):
        return Pretraining, identity | {"method": checked_method(request).name}
    return Ladder, identity | {"minutes": None}


def _tested(
    ranking: Ranking, candidates: list[Candidate], kept: LabelledPredictions
) -> dict[Candidate, LabelledPredictions]:
    """Predict the test images by the rivals, and by the candidates that need no training. No threshold applies."""
    chosen = replace(kept, readout=ranking.task.readout(ranking.folds.data.labels))
    others = [c for c in candidates if c is not ranking.chosen and (c in ranking.rivals or not c.cost())]
    return {ranking.chosen: chosen} | {c: kept.data.predict(c.model(ranking.folds.all_labels)) for c in others[::-1]}
