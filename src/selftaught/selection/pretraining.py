"""The route of `fit` that trains: pretrain a backbone, then compare the ways from it to a classifier."""

import copy

import numpy as np
import torch

from selftaught.console import duration, warn
from selftaught.data.labels.classes import Labels
from selftaught.engine import Budget
from selftaught.errors import UserError, require, unknown
from selftaught.features.adaptation import changed_pairs
from selftaught.features.plan import MOST_VIEWS
from selftaught.features.summaries import WORD_IMAGES, with_words
from selftaught.method import Distill, Finetune, Method
from selftaught.model.network import weights_digest
from selftaught.model.registry import stock_model
from selftaught.model.size import native_size
from selftaught.model.timing import seconds_per_image
from selftaught.reporting.sections import Section
from selftaught.runs.folder import Run
from selftaught.runs.request import Request
from selftaught.selection import storage
from selftaught.selection.candidates import Candidate, Encoder, Frozen
from selftaught.selection.folds import Folds
from selftaught.selection.route import Route
from selftaught.selection.spread import Spread, change_chooser
from selftaught.selection.trained import Distilled, FineTuned, Workspace
from selftaught.tasks import SupervisedTask
from selftaught.tasks.labelled import Labelled
from selftaught.training import recipes
from selftaught.training.foundation import in_pool_order
from selftaught.training.setup import find_method, start_from, unlabelled_files
from selftaught.training.stage import saved_outcome

FOLDS = 3
CANDIDATES_SHARE = 0.6  # the candidates' training, against that of pretraining
POOL_SHARE = 0.15  # the images that labels are spread over, against those that pretraining sees
POOL_LIMITS = (128, 20_000)
REPORT_IMAGES = 3000  # that the report, the closed form and the start of each stage pass through the network


class Pretraining(Route):
    """The pretraining is kept in the run's folder `pretrained`, so new labels redo only what follows it."""

    def __init__(self, run: Run, request: Request, train: Labels, test: Labels | None) -> None:
        self.run = run
        self.request = request
        self.method = checked_method(request)
        files = unlabelled_files(request.options.images, self.method)
        self.start = start_from(run, files, request, self.method, test.files if test else None)
        self.start.require_no_labels()
        self.store = self.start.store
        self.images = len(self.start.images)
        self.kept_out = len(self.store) - self.images
        self.train = Labelled.of(train, self.store, test).with_every_class()
        self.test = Labelled.of(test, self.store) if test else None
        self.inputs = self.train, request, self.test

    def folds(self) -> Folds:
        return Folds(self.train, self.request.seed, FOLDS)

    def candidates(self, folds: Folds) -> list[Candidate]:
        run, request, start, train = self.run, self.request, self.start, self.train
        self.before = Encoder("start", "starting weights, {}", start.baseline(), start.origin, train)
        native = self._at_native_size()
        self.stage = recipes.pretraining(self.method, start, request.for_stage(""), run)
        self.stage.announce(start.weights)
        run.begin()
        finished = saved_outcome(run.folder / "pretrained")
        self.outcome = self.stage.run(run.folder / "pretrained", request.budget if finished else self._budget(native))
        self.warnings = self.outcome.warnings
        self.after = copy.deepcopy(self.stage.model).eval()
        self.after.cut_head(0)

        # In whole images through the network. It needs no clock, so a budget of steps repeats.
        work = self.outcome.steps * self.stage.method.settings.batch_size * self.stage.method.cost()
        digests = train.digest(), train.grouping(), request.digest(), weights_digest(self.after)
        self.folder = storage.folder_for(run.folder, *digests)
        workspace = Workspace(self.folder, request, start.images)
        pretrained = Encoder("pretrained", "pretrained, {}", self.after, "adapted", train, pretrained=True)
        starting: list[Candidate] = [Frozen(encoder) for encoder in (native, self.before) if encoder]
        closed_form = [self._spread(pretrained, work), Frozen(pretrained)]
        if not isinstance(pretrained.task, SupervisedTask):  # it has no loss to train a network with
            return [*starting, *closed_form]
        teacher = FineTuned(pretrained, workspace)
        candidates = [*starting, FineTuned(self.before, workspace), *closed_form, teacher, Distilled(teacher)]
        workspace.images = CANDIDATES_SHARE * work / (FOLDS + 1) / sum(candidate.cost() for candidate in candidates)
        return candidates

    def preference(self, candidates: list[Candidate]) -> tuple[list[Candidate], float]:
        return candidates, 1.0  # a short pretraining can do harm, so it has to prove itself

    def section(self) -> Section:
        return self.stage.section(self.outcome, self.before.model)

    def _at_native_size(self) -> Encoder | None:
        """Return public weights at the size that they were trained at, if that is not the working size."""
        start = self.start
        name = start.model.architecture.name
        if start.weights != "public" or native_size(name) == start.model.preprocessing.size:
            return None
        model = stock_model(name, True, start.store.pixels, native_size(name)).place(start.model.device)
        model.domain = start.model.domain
        return Encoder("native", "starting weights, {} at native size", model, start.origin, self.train)

    def _spread(self, encoder: Encoder, work: float) -> Spread:
        count = int(np.clip(POOL_SHARE * work, *POOL_LIMITS))
        pool = in_pool_order(self.store.files.take(self.start.images.rows), self.request.seed, count)
        model = with_words(encoder.model, pool.take(np.arange(len(pool))[:WORD_IMAGES]))
        files = self.train.labels.files
        labelled, summaries = (torch.from_numpy(model.summaries(f).require_all(f).vectors) for f in (files, pool))
        changes, choose = change_chooser(encoder.model, self.train, self.request.options.domain)
        pairs = changed_pairs(model, pool.take(np.arange(len(pool))[: min(MOST_VIEWS, count // 2)]), summaries, changes)
        adapted = Encoder(encoder.key, encoder.title, model, encoder.origin, self.train, pretrained=True)
        return Spread(adapted, labelled, summaries, pairs, choose)

    def _budget(self, native: Encoder | None) -> Budget:
        """Return pretraining's share of the time that scoring the candidates leaves."""
        budget = self.request.budget
        if budget.steps or budget.epochs:
            return budget
        labels, tests = len(self.train), len(self.test or ())
        # Each candidate reads every label once, and each fine-tuning reads its own twice more as it starts.
        scoring = (20 * labels + 4 * tests + REPORT_IMAGES) * seconds_per_image(self.before.model)
        scoring += (labels + tests) * seconds_per_image(native.model) if native else 0
        left = budget.seconds_left()
        needed = f"Scoring these labels takes about {duration(scoring)}, so"
        if budget.minutes:
            minutes = int(scoring / 0.6 / 60) + 1
            require(scoring < 0.6 * left, f"{needed} this needs at least --minutes {minutes} on this machine.")
        elif scoring > 0.6 * left:
            warn(f"{needed} the run will take over {budget.limit:g} minutes.")
        return budget.cut_to(max(left - scoring, 0.4 * left) / (1 + CANDIDATES_SHARE + POOL_SHARE / 3))


def checked_method(request: Request) -> type[Method]:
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
