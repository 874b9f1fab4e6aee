"""Training one cell of a study with one seed. Cells share the stages that they have in common."""

import copy
import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from selftaught.data.files import Files
from selftaught.engine import Budget, Outcome
from selftaught.engine.monitors import Row
from selftaught.errors import UserError, require
from selftaught.experiments.route import Route
from selftaught.method import Finetune, Method
from selftaught.model import Model
from selftaught.runs.folder import Run
from selftaught.runs.options import PretrainingOptions
from selftaught.runs.request import BUDGETS, ENGINE_SETTINGS, Request
from selftaught.settings import flatten, override
from selftaught.tasks.labelled import Labelled, draw_labels
from selftaught.training import recipes
from selftaught.training.setup import DEFAULT_BACKBONE, Start, find_method, start_from
from selftaught.training.stage import Score, Stage, saved_outcome
from selftaught.views import Views

TUNING_VERSION = 2  # raise it when fine-tuning changes, so that no study mixes the scores of two recipes
TUNING_SHARE = 0.5  # the images that fine-tuning or distilling sees, against pretraining


@dataclass
class StudyData:
    """The run and the images that all of a study's trials share."""

    run: Run
    files: Files
    side: int  # of a typical image
    test: Files
    device: str | None
    starts: dict[tuple, Start] = field(default_factory=dict)

    def start(self, request: Request[PretrainingOptions], kind: type[Method]) -> Start:
        """Return a trial's start. The images, and copies of test images, are found once for each kind of start."""
        options = request.options
        key = options.backbone, options.weights, options.size, request.seed, kind.public_start
        if key not in self.starts:
            any_domain = replace(request, options=replace(options, domain=None))
            self.starts[key] = start_from(self.run, self.files, any_domain, kind, self.test)
            self.starts[key].require_no_labels()
        model = copy.deepcopy(self.starts[key].model)
        model.domain = options.domain or model.domain
        return replace(self.starts[key], model=model)


class Trial:
    """One cell with one seed. Making it checks the cell's settings, so mistakes show before any training."""

    def __init__(self, data: StudyData, settings: dict[str, Any], seed: int) -> None:
        self.data = data
        self.route = override(Route(), {key: settings[key] for key in flatten(Route()) if key in settings})
        self.recipe = {key: value for key, value in settings.items() if key not in flatten(Route())}
        require(not {*BUDGETS, "seed"} & self.recipe.keys(), "A cell has no budget or seed of its own. Vary length.")
        drawn = {"label_fraction", "labels_per_class"} & self.recipe.keys()
        require(not drawn, "To train a cell on a share of the labels, give it labels, such as 0.01.")
        kind = find_method(self.recipe.get("method"))
        if not issubclass(kind, Method) or kind.reads != "images":
            raise UserError(f"Studies are of methods on images, which {kind.name} is not.")
        self.kind = kind
        if Path(str(self.recipe.get("weights")), "model.json").is_file():  # a run brings its own backbone
            require(not self.route.resizes, "This study changes the backbone's size. Leave --weights out.")
        else:
            base = self.recipe.get("backbone") or kind.default_backbone(data.side) or DEFAULT_BACKBONE
            self.recipe["backbone"] = self.route.backbone(str(base), data.side)
        self.request = Request.read(PretrainingOptions(seed=seed, device=data.device, set=self.recipe))
        self.request.for_stage("").check(kind)
        for key in self.request.overrides:
            has_stage = key.rpartition(".")[0] in ("", "finetune")
            require(has_stage, f"Unknown setting {key!r}. Only finetune.KEY has a prefix.")
        self.request.for_stage("finetune").check(Finetune)

    def key(self, *route: str) -> str:
        """Name a stage by all that it depends on: the pretraining, and these settings of the route."""
        recipe = {key: value for key, value in self.recipe.items() if key not in ENGINE_SETTINGS}
        content: tuple = recipe, self.request.seed, self.route.length, [getattr(self.route, name) for name in route]
        if route and (self.route.labels or self.route.supervised):
            content += (TUNING_VERSION,)
        return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:12]

    def start(self) -> Start:
        """Return the model that this trial starts from, with the study's images."""
        return self.data.start(self.request, self.kind)

    def pretraining(self) -> Stage:
        """Return this trial's pretraining, not yet run."""
        return recipes.pretraining(self.kind, self.start(), self.request.for_stage(""))

    def train(self, images: float, labelled: Labelled, score: Score | None) -> tuple[Model, Outcome]:
        """Return the finished model, and how its first stage went.

        Pretraining sees so many `images`, times the route's length, and is monitored if there is a `score`.
        """
        route, start = self.route, self.start()
        batch_size = self.request.options.batch_size or 0
        require(
            batch_size <= len(start.images), f"A batch of {batch_size:,} is more than the {len(start.images):,} images."
        )
        images *= route.length
        train = labelled.take(draw_labels(labelled.labels, None, route.labels, self.request.seed))
        key = self.key("supervised", "labels", "head_layer")
        if route.supervised:  # with the views that the cell asks for
            views = {k: v for k, v in self.request.overrides.items() if k in flatten(Views()) and k != "views"}
            stage = recipes.finetuning(start.model, start.origin, train, self._tuning(views))
            return stage.model, self._run(stage, key, images)

        pretraining = self.pretraining()
        outcome = self._run(pretraining, self.key(), images, score=score)
        if not route.labels:
            return pretraining.model, outcome
        tuning = recipes.finetuning(pretraining.model, "adapted", train, self._tuning({"head_layer": route.head_layer}))
        student = copy.deepcopy(tuning.model)  # the pretrained encoder, under a linear probe
        self._run(tuning, key, TUNING_SHARE * images, most=tuning.usual_steps)
        if not route.distilled:
            return tuning.model, outcome
        distilling = recipes.distillation(student, "adapted", tuning.model, start.images, train, self._tuning({}))
        self._run(distilling, f"{key}-distilled", TUNING_SHARE * images)
        return distilling.model, outcome

    def history(self) -> list[Row]:
        """Return the metrics of pretraining, or none if that failed."""
        outcome = saved_outcome(self._folder(self.key()))
        return outcome.history if outcome else []

    def _tuning(self, settings: dict[str, Any]) -> Request:
        request = self.request.for_stage("finetune")
        return replace(request, overrides=settings | request.overrides)

    def _run(
        self, stage: Stage, key: str, images: float, most: float = math.inf, score: Score | None = None
    ) -> Outcome:
        steps = min(math.ceil(images / stage.method.settings.batch_size), most)
        return stage.run(self._folder(key), Budget(steps=int(steps)), watch=bool(score), score=score)

    def _folder(self, key: str) -> Path:
        return self.data.run.folder / "models" / key
