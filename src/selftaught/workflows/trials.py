"""One cell of a study, for one seed: the stages that it trains, which cells share where they can."""

import copy
import hashlib
import json
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from selftaught.data.batches import Images, Mixed
from selftaught.data.files import Files
from selftaught.data.labels.classes import Labels
from selftaught.data.survey import typical_side
from selftaught.engine import Budget, Outcome, Runtime
from selftaught.engine.monitors import Row
from selftaught.engine.plan import usual_steps
from selftaught.errors import UserError, require
from selftaught.method import MAE, Distill, Finetune, Method
from selftaught.method.base import Origin
from selftaught.method.supervised.distill import DistillSettings
from selftaught.model import Model
from selftaught.nets.backbones import is_plain_vit
from selftaught.settings import flatten, override, within
from selftaught.views import Views
from selftaught.workflows.labelled import Labelled, chosen_rows, with_probe
from selftaught.workflows.pretrain import find_method, pretraining_stage
from selftaught.workflows.request import BUDGETS, Flags, Request
from selftaught.workflows.runs import Run
from selftaught.workflows.stage import Score, Stage, saved_outcome
from selftaught.workflows.start import DEFAULT_BACKBONE, Start, start_from

TUNING_SHARE = 0.5  # the images that fine-tuning or distilling sees, against pretraining


@dataclass(frozen=True)
class Route:
    """A cell's settings that are not pretraining's own."""

    length: float = 1.0  # of pretraining, against the study's
    width: float = 1.0  # this and the next three change the backbone
    depth: int | None = None
    selective: bool = False
    transformer: bool = False
    projected: bool = False  # score the head's output, not the backbone's
    labels: float | None = None  # fine-tune on this share of the labels, in place of a linear probe
    head_layer: int = 0
    distilled: bool = False  # and then distil
    supervised: bool = False  # train on the labels alone, in place of pretraining

    def __post_init__(self) -> None:
        within(self, 1e-3, 100, "length", "width")
        within(self, 1e-9, 1, "labels")
        require(
            self.labels or not (self.distilled or self.head_layer), "distilled and head_layer need labels, a share."
        )

    def backbone(self, base: str, side: int) -> str:
        if self.transformer and not is_plain_vit(base):
            return MAE.default_backbone(side)
        if (self.width, self.depth, self.selective) == (1, None, False):
            return base
        if tiny := re.fullmatch(r"tiny(?:_([\d.]+)x)?", base):
            if not (self.depth or self.selective):
                return f"tiny_{self.width * float(tiny[1] or 1):g}x".removesuffix("_1x")
            base = "resnet10_0.25x"  # it stands in for `tiny`, which has only one depth
        match = re.fullmatch(r"resnet(\d\d+)(?:_([\d.]+)x)?", base)
        if not match:
            raise UserError(f"This study changes the backbone's size, which {base} lacks. Use tiny or resnet18.")
        return f"resnet{self.depth or match[1]}_{self.width * float(match[2] or 1):g}x" + "_sk" * self.selective


@dataclass
class Bench:
    """What a study's trials share."""

    run: Run
    files: Files
    test: Labels
    device: torch.device
    starts: dict[tuple, Start] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.side = typical_side(self.files)

    def start(self, flags: Flags, kind: type[Method]) -> Start:
        """A fresh copy. Finding the images and the test images' copies is done once for each kind of start."""
        key = flags.backbone, flags.weights, flags.size, flags.seed, kind.public_start
        if key not in self.starts:
            plain = replace(flags, domain=None)
            self.starts[key] = start_from(self.run, self.files, plain, None, kind, self.device, self.test.files)
            require(
                not self.starts[key].model.labelled,
                f"{flags.weights} has learned from labels, which could not then score it.",
            )
        model = copy.deepcopy(self.starts[key].model)
        model.domain = flags.domain or model.domain
        return replace(self.starts[key], model=model)


class Trial:
    def __init__(self, bench: Bench, settings: dict[str, Any], seed: int) -> None:
        own = {key: settings[key] for key in flatten(Route()) if key in settings}
        self.bench, self.route, self.seed = bench, override(Route(), own), seed
        self.recipe = {key: value for key, value in settings.items() if key not in own}
        require(not {*BUDGETS, "seed"} & self.recipe.keys(), "A cell has no budget or seed of its own. Vary length.")
        kind = find_method(self.recipe.get("method"))
        if not issubclass(kind, Method) or kind.reads != "images":
            raise UserError(f"Studies are of methods on images, which {kind.name} is not.")
        drawn = {"label_fraction", "labels_per_class"} & self.recipe.keys()
        require(not drawn, "To train a cell on a share of the labels, give it labels, such as 0.01.")
        self.kind, earlier = kind, Path(str(self.recipe.get("weights")), "model.json").is_file()
        if not earlier:  # a run brings its own backbone
            base = self.recipe.get("backbone") or kind.default_backbone(bench.side) or DEFAULT_BACKBONE
            self.recipe["backbone"] = self.route.backbone(str(base), bench.side)
        resized = (self.route.width, self.route.depth, self.route.selective) != (1, None, False)
        require(not (earlier and resized), "This study changes the backbone's size. Leave --weights out.")
        blank = dict.fromkeys(flatten(Flags())) | {"config": None, "seed": seed}
        self.request = Request.read(blank | {"set": self.recipe})
        self.request.part("").check(kind)
        for key in self.request.overrides:
            require(
                key.rpartition(".")[0] in ("", "finetune"), f"Unknown setting {key!r}. Only finetune.KEY has a prefix."
            )
        self.request.part("finetune").check(Finetune)

    def key(self, *route: str) -> str:
        """Names a stage by all that it depends on."""
        recipe = {key: value for key, value in self.recipe.items() if key not in flatten(Runtime())}
        content = recipe, self.seed, self.route.length, [getattr(self.route, name) for name in route]
        return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:12]

    def pretraining(self) -> tuple[Stage, Start]:
        start = self.bench.start(self.request.flags, self.kind)
        return pretraining_stage(self.kind, start, self.request.part(""), None), start

    def train(self, images: float, data: Labelled, score: Score | None) -> tuple[Model, Outcome]:
        """The finished model, and how its first stage went.

        Pretraining sees so many `images`, times its length, and is monitored if there is a `score`.
        """
        route, (stage, start) = self.route, self.pretraining()
        asked = self.request.flags.batch_size or 0
        require(asked <= len(stage.source), f"A batch of {asked:,} is more than the {len(stage.source):,} images.")
        images, unlabelled, model = images * route.length, stage.images, start.model
        if not route.supervised:
            outcome = self.run(stage, self.key(), images, score=score)
            if not route.labels:
                return model, outcome
        data = data.take(chosen_rows(data.labels, Flags(label_fraction=route.labels, seed=self.seed)))
        source, key = data.source(model.device), self.key("supervised", "labels", "head_layer")
        if route.supervised:  # with the views that the cell asks for
            model = self.bench.start(self.request.flags, self.kind).model
            model.set_classes(data.labels.classes)
            views = {k: v for k, v in self.request.overrides.items() if k in flatten(Views()) and k != "views"}
            return model, self.run(self.stage(Finetune, model, source, start.origin, views), key, images)

        model.cut_head(route.head_layer)
        tuned = with_probe(model, data.stored_features(model), data.labels)
        self.run(self.stage(Finetune, tuned, source, "adapted", {}), key, TUNING_SHARE * images, capped=True)
        if not route.distilled:
            return tuned, outcome
        student = with_probe(model, data.stored_features(model), data.labels)
        distilling = self.stage(Distill, student, Mixed(unlabelled, source), "adapted", {}, teacher=tuned)
        self.run(distilling, f"{key}-distilled", TUNING_SHARE * images)
        return student, outcome

    def stage(
        self,
        kind: type[Finetune],
        model: Model,
        source: Images | Mixed,
        origin: Origin,
        views: dict,
        teacher: Any = None,
    ) -> Stage:
        own = self.request.part("finetune")
        request = replace(own, overrides=views | own.overrides)
        config: Any = request.configure(kind, model, len(source), origin, model.device, None)
        distilling = isinstance(config.settings, DistillSettings)
        method = Distill(model, config.settings, teacher) if distilling else Finetune(model, config.settings)
        return Stage("Distilling" if distilling else "Training on labels", method, source, config.runtime, self.seed)

    def run(self, stage: Stage, key: str, images: float, capped: bool = False, score: Score | None = None) -> Outcome:
        batch = stage.method.settings.batch_size
        most = usual_steps(type(stage.method), len(stage.source) // batch) if capped else math.inf
        budget = Budget(steps=int(min(math.ceil(images / batch), most)))
        return stage.run(self.folder(key), budget, watch=bool(score), score=score)

    def history(self) -> list[Row]:
        """Of pretraining; empty if that failed."""
        outcome = saved_outcome(self.folder(self.key()))
        return outcome.history if outcome else []

    def folder(self, key: str) -> Path:
        return self.bench.run.folder / "models" / key
