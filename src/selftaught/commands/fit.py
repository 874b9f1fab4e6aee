"""The whole route under one budget: pretrain, compare the ways to a classifier, and keep what wins."""

import copy
from dataclasses import asdict, dataclass

from selftaught.commands import command
from selftaught.commands.options import FitOptions
from selftaught.console import say
from selftaught.data.files import Skipped
from selftaught.engine.distributed.worker import distributed
from selftaught.errors import UserError, require, unknown
from selftaught.evaluation import few_label_curve
from selftaught.method import Distill, Finetune, Method
from selftaught.model import save
from selftaught.model.registry import stock_model, weights_digest
from selftaught.model.size import native_size
from selftaught.reporting import sections
from selftaught.runs.folder import open_run
from selftaught.runs.request import Request
from selftaught.selection import storage
from selftaught.selection.budget import CANDIDATES_SHARE, pretraining_budget
from selftaught.selection.candidates import Encoder, Workspace, propose
from selftaught.selection.folds import FOLDS, Folds
from selftaught.selection.ranking import CandidateScore, Ranking, verdict
from selftaught.tasks import CLASSIFY
from selftaught.tasks.labelled import Labelled, few_label_curves
from selftaught.tasks.splits import all_skipped
from selftaught.training import recipes
from selftaught.training.setup import Start, find_method, start_from, unlabelled_files
from selftaught.training.stage import saved_outcome


@dataclass(frozen=True)
class Fitted:
    """The result of `fit`."""

    out: str
    verdict: str
    chosen: str
    candidates: list[CandidateScore]
    classes: list[str]
    labels: int
    images: int
    kept_out: int  # unlabelled images that are copies of test images
    skipped: list[Skipped]
    warnings: list[str]
    gain: float | None = None  # of the best candidate with pretraining over the best without
    gain_error: float | None = None
    measured_on: str | None = None  # "test" or "folds": where the next three come from
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    recall: dict[str, float] | None = None


@command(FitOptions)
@distributed
def fit(options: FitOptions) -> Fitted:
    """Make the best classifier that `images` and the labels in `train` give, and say whether pretraining helped.

    `minutes` covers everything. `epochs` or `steps` set the pretraining, and the rest follows in proportion.
    Settings are pretraining's, unless written `finetune.KEY` or `distill.KEY`.
    """
    request = Request.read(options)
    kind = _checked_method(request)
    train_labels, test_labels = CLASSIFY.read(options.train, request)
    # Labels may change: that redoes only the stages that use them.
    identity = request.identity() | {"method": kind.name, "labels_per_class": None, "label_fraction": None}

    with open_run(options.out, options, identity) as run:
        files = unlabelled_files(options.images, kind)
        start = start_from(run, files, request, kind, test_labels.files if test_labels else None)
        start.require_no_labels()
        train = Labelled.of(train_labels, start.store, test_labels).with_every_class()
        test = Labelled.of(test_labels, start.store) if test_labels else None
        if earlier := run.earlier_result(Fitted, train, request, test):
            return earlier
        say(train.summary())

        before = Encoder("start", "starting weights, {}", start.baseline(), start.origin, train)
        native = _at_native_size(start, train)
        stage = recipes.pretraining(kind, start, request.for_stage(""), run)
        stage.announce(start.weights)
        run.begin()
        budget = request.budget
        if not saved_outcome(run.folder / "pretrained"):
            budget = pretraining_budget(
                budget, before.model, native.model if native else None, len(train), len(test or ())
            )
        outcome = stage.run(run.folder / "pretrained", budget)
        after = Encoder("pretrained", "pretrained, {}", copy.deepcopy(stage.model).eval(), "adapted", train, True)
        after.model.cut_head(0)

        folder = storage.folder_for(run.folder, train.digest(), request.digest(), weights_digest(after.model))
        work = outcome.steps * stage.method.settings.batch_size * stage.method.cost()  # no clock, so steps repeat
        candidates = propose(native, before, after, Workspace(folder, request, start.images, CANDIDATES_SHARE * work))
        say(f"Comparing {len(candidates)} candidates on {FOLDS} folds of {len(train):,} labels.")
        folds = Folds(train, request.seed)
        ranking = Ranking(candidates, folds, folder)
        winner = ranking.chosen.model(folds.all_labels)
        winner.note_labelled(train.labels.files)
        save(winner, run.folder)

        free = [candidate for candidate in candidates if candidate is ranking.chosen or not candidate.cost()]
        tested = {candidate: test.predict(candidate.model(folds.all_labels)) for candidate in free if test}
        predictions = (tested or ranking.held_out).get(ranking.chosen)
        result = Fitted(
            out=str(run.folder),
            verdict=verdict(ranking.gain, len(folds.scored)),
            chosen=ranking.chosen.name,
            candidates=[ranking.row(candidate, tested.get(candidate)) for candidate in candidates],
            classes=list(train.labels.classes),
            labels=len(train),
            images=len(start.images),
            kept_out=len(start.store) - len(start.images),
            skipped=all_skipped(start.store, train, test),
            warnings=outcome.warnings + folds.warnings(),
            gain=ranking.gain.value if ranking.gain else None,
            gain_error=ranking.gain.error if ranking.gain else None,
            measured_on="test" if test else "folds" if predictions else None,
            **(asdict(predictions.scores) if predictions else {}),
        )
        run.write_report(
            result.verdict,
            stage.section(outcome, before.model),
            predictions.section("test images" if test else "held-out labels") if predictions else {},
            _curves({"before": before, "after": after}, folds, test),
            sections.of_skipped(result.skipped),
            {"candidates": [asdict(row) for row in result.candidates], "chosen": result.chosen, "labels": len(train)},
        )
        # What is kept lets a new test set be scored. This comes first, since a finished run never comes here again.
        storage.tidy(folder, candidates, kept=ranking.chosen.folders(folds.all_labels))
        return run.finish(result)


def _checked_method(request: Request[FitOptions]) -> type[Method]:
    """Return the pretraining method, once the settings of every stage have been checked."""
    kind = find_method(request.options.method)
    if not issubclass(kind, Method):
        raise UserError(f"{kind.name} learns from text, and fit is for images. Use pretrain.")
    stages = {"": kind, Finetune.name: Finetune, Distill.name: Distill}
    for prefix in {key.rpartition(".")[0] for key in request.overrides} - stages.keys():
        raise unknown("stage", prefix, (Finetune.name, Distill.name))
    for prefix, method in stages.items():
        request.for_stage(prefix).check(method)
    layers = [key for key in request.overrides if key.endswith(".head_layer")]
    require(not layers, "fit always fine-tunes from the backbone. For head_layer, use finetune on RUN/pretrained.")
    return kind


def _at_native_size(start: Start, train: Labelled) -> Encoder | None:
    """Return public weights at the size that they were trained at, if that is not the working size."""
    name = start.model.architecture.name
    if start.weights != "public" or native_size(name) == start.model.preprocessing.size:
        return None
    model = stock_model(name, True, start.store.pixels, native_size(name)).place(start.model.device)
    model.domain = start.model.domain
    return Encoder("native", "starting weights, {} at native size", model, start.origin, train)


def _curves(encoders: dict[str, Encoder], folds: Folds, test: Labelled | None) -> sections.Section:
    """Measure accuracy against the number of labels: on the test images, or else on the first fold."""
    if test:
        models = {name: encoder.model for name, encoder in encoders.items()}
        return sections.of_curves(few_label_curves(models, folds.data, test))
    targets = folds.data.targets
    curves = {
        name: few_label_curve(x[fold.train], targets[fold.train], x[fold.held_out], targets[fold.held_out])
        for fold in folds.each[:1]
        for name, x in ((name, encoder.features) for name, encoder in encoders.items())
    }
    return sections.of_curves(curves)
