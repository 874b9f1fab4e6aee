"""From images and a few labels to a classifier: compare the ways to one, keep what wins, and say how good it is."""

from dataclasses import asdict
from pathlib import Path

from selftaught.commands import command
from selftaught.commands.options import FitOptions
from selftaught.console import say
from selftaught.engine.distributed.worker import distributed
from selftaught.errors import UserError
from selftaught.evaluation import few_label_curve
from selftaught.model import save
from selftaught.reporting import sections
from selftaught.runs.folder import open_run
from selftaught.runs.request import Request
from selftaught.selection import storage
from selftaught.selection.folds import Folds
from selftaught.selection.ladder import Ladder
from selftaught.selection.pretraining import Pretraining, checked_method
from selftaught.selection.ranking import Ranking
from selftaught.selection.route import Route
from selftaught.selection.verdict import Verdict
from selftaught.tasks import CLASSIFY, task_to_fit
from selftaught.tasks.base import SelfFitting
from selftaught.tasks.fitted import Fitted
from selftaught.tasks.label_order import keep_label_order
from selftaught.tasks.labelled import few_label_curves
from selftaught.tasks.splits import all_skipped

TRAINING_FLAGS = ("method", "backbone", "weights", "steps", "epochs", "batch_size", "processes")


@command(FitOptions)
@distributed
def fit(options: FitOptions) -> Fitted:
    """Make the best classifier that `images` and the labels in `train` give, and say whether the images helped.

    It adapts a frozen foundation model in closed form, within `minutes`. Any option or setting of training, such as
    `method`, `backbone` or `steps`, pretrains a network instead. Settings are then pretraining's, unless written
    `finetune.KEY` or `distill.KEY`.
    """
    request = Request.read(options)
    task = task_to_fit(options.task)
    if isinstance(task, SelfFitting):
        return task.fit(request)
    if options.train is None:
        raise UserError(f"--task {task.name} learns from labels. Give them as --train.")
    kind, identity = _route_for(request)
    train_labels, test_labels = CLASSIFY.read(options.train, request)

    with open_run(options.out, options, identity) as run:
        keep_label_order(run)
        route = kind(run, request, train_labels, test_labels)
        if earlier := run.earlier_result(Fitted, *route.inputs):
            return earlier
        train, test = route.train, route.test
        say(train.summary())
        folds = route.folds()
        candidates = route.candidates(folds)
        say(f"Comparing {len(candidates)} candidates on held-out folds of {len(train):,} labels.")
        ranking = Ranking(*route.preference(candidates), folds, route.folder)
        winner = ranking.chosen.model(folds.all_labels)
        winner.domain = request.options.domain or winner.domain
        winner.note_labelled(train.labels.files)
        winner.labelled |= train.marks()
        save(winner, run.folder)

        others = [c for c in candidates if c is not ranking.chosen and (c in ranking.rivals or not c.cost())]
        tested = {ranking.chosen: test.predict(winner)} if test else {}
        tested |= {other: test.predict(other.model(folds.all_labels)) for other in others[::-1] if test}
        verdict = Verdict(ranking, tested)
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
            warnings=route.warnings + folds.warnings(),
            left_out=train.left_out + (test.left_out if test else []),
            advice=route.advice,
            **verdict.measures(),
        )
        predictions = tested.get(ranking.chosen) or next(iter(ranking.held_out.get(ranking.chosen, ())), None)
        summary = ("candidates", "chosen", "labels", "warnings", "advice", "metric", "score", "accuracy_error")
        run.write_report(
            result.verdict,
            route.section(),
            predictions.section(verdict.on) if predictions else {},
            _curves(route, folds),
            sections.of_skipped(result.skipped),
            {key: value for key, value in asdict(result).items() if key in summary},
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


def _curves(route: Route, folds: Folds) -> sections.Section:
    """Measure accuracy against the number of labels: on the test images, or else on the first fold."""
    encoders = {"before": route.before.model, "after": route.after}
    if route.test:
        return sections.of_curves(few_label_curves(encoders, folds.data, route.test))
    targets = folds.data.targets
    curves = {}
    for fold in folds.repeats[0][:1]:
        for name, x in (("before", route.before.features), ("after", folds.data.features(route.after))):
            curves[name] = few_label_curve(x[fold.train], targets[fold.train], x[fold.held_out], targets[fold.held_out])
    return sections.of_curves(curves)
