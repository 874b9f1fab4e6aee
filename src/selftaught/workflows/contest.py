"""The candidates of `fit`, each trained and scored on the same folds of the labels."""

import io
import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from selftaught.atomic import PARTIAL, replacing
from selftaught.data.batches import Images, Mixed
from selftaught.engine import Budget
from selftaught.engine.loop import Diverged
from selftaught.engine.plan import usual_steps
from selftaught.engine.records import CHECKPOINT, METRICS, PREVIOUS
from selftaught.errors import UserError
from selftaught.evaluation import FewLabels, few_label_curve, fit_ridge
from selftaught.evaluation.duplicates import copies, fingerprints, join
from selftaught.evaluation.splits import assign_folds, group_units
from selftaught.method import Distill, Finetune
from selftaught.method.base import Origin
from selftaught.method.supervised.distill import DistillSettings
from selftaught.model import Model
from selftaught.workflows.exam import Marked, mark
from selftaught.workflows.labelled import Labelled, with_probe
from selftaught.workflows.request import Request
from selftaught.workflows.stage import OUTCOME, Stage

FOLDS = 3
ALL_LABELS = FOLDS  # a fold that holds nothing, so training without it uses every label
PLAN = "plan.json"  # only runs of 0.3.0 and earlier have one
# All that a candidate writes. The outcome goes first, since it vouches for the rest.
WRITTEN = OUTCOME, "model.json", "model.safetensors", CHECKPOINT, PREVIOUS, PLAN, METRICS, "events.out.tfevents.*"


class Entry(NamedTuple):
    encoder: Literal["native", "start", "pretrained"]
    training: Literal["frozen", "fine-tuned", "distilled"]

    @property
    def name(self) -> str:
        origin = "pretrained" if self.encoder == "pretrained" else "starting weights"
        return f"{origin}, {self.training}" + (" at native size" if self.encoder == "native" else "")


# Simplest first
ENTRIES = (
    Entry("native", "frozen"),
    Entry("start", "frozen"),
    Entry("start", "fine-tuned"),
    Entry("pretrained", "frozen"),
    Entry("pretrained", "fine-tuned"),
    Entry("pretrained", "distilled"),
)


@dataclass
class Contest:
    folder: Path
    data: Labelled
    unlabelled: Images
    encoders: dict[str, Model]
    origin: Origin  # of the starting weights
    request: Request
    work: float  # images' worth of training steps that all candidates share
    features: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        labels, prints = self.data.labels, fingerprints(self.data.store.images)[self.data.rows]
        self.units = join(group_units(labels.groups), copies(prints, prints))
        self.fold = assign_folds(labels.targets, self.units, FOLDS, self.request.flags.seed)
        self.scored = np.flatnonzero(self.fold >= 0)
        self.entries = [entry for entry in ENTRIES if entry.encoder in self.encoders]

    def held_out(self, entry: Entry) -> Marked:
        """Each label's prediction, by a model that did not learn from its fold."""
        path = self.folder / f"{entry.encoder}-{entry.training}.npy"
        if (kept := self._kept(path)) is None:
            probabilities = np.zeros((len(self.data), len(self.data.labels.classes)), np.float32)
            for number in np.unique(self.fold[self.scored]):
                probabilities[self.fold == number] = self._predict(entry, int(number))
            np.save(packed := io.BytesIO(), kept := probabilities[self.scored])  # on a file, it can miss a full disk
            with replacing(path) as partial:
                partial.write_bytes(packed.getvalue())
        return Marked(self.data.take(self.scored), kept)

    def model(self, entry: Entry, without: int = ALL_LABELS) -> Model:
        """The candidate, trained without one fold. Its teacher goes without the same fold."""
        kept = np.flatnonzero(self.fold != without)
        train, device = self.data.take(kept), self.unlabelled.device
        if entry.training == "frozen":
            return with_probe(self.encoders[entry.encoder], self.frozen_features(entry.encoder)[kept], train.labels)

        distilling = entry.training == "distilled"
        kind = Distill if distilling else Finetune
        source = Mixed(self.unlabelled, train.source(device)) if distilling else train.source(device)
        origin: Origin = "adapted" if entry.encoder == "pretrained" else self.origin
        config = self.request.part(kind.name).configure(kind, self.encoders["start"], len(source), origin, device, None)
        settings = config.settings
        model = self.model(entry._replace(training="frozen"), without)
        if isinstance(settings, DistillSettings):
            method: Finetune = Distill(
                model, settings, teacher=self.model(entry._replace(training="fine-tuned"), without)
            )
            affordable = 0.4 * self.work / (FOLDS + 1) / (4 / 3)  # the teacher's forward pass adds a third
        else:
            method, affordable = Finetune(model, settings), 0.6 * self.work / (2 * FOLDS + 1)
        steps = min(math.ceil(affordable / settings.batch_size), usual_steps(kind, len(source) // settings.batch_size))
        part = "all labels" if without == ALL_LABELS else f"fold {without + 1} of {FOLDS}"
        stage = Stage(f"{entry.name.capitalize()}, {part}", method, source, config.runtime, self.request.flags.seed)
        try:
            stage.run(self._folder(entry, without), Budget(steps=steps), watch=False)
        except Diverged as error:
            hint = f"For this stage write --set {kind.name}.lr or {kind.name}.batch_size; the pretraining is kept."
            raise UserError(f"{stage.title}: {error} {hint}") from error
        return model

    def frozen_features(self, encoder: str) -> Tensor:
        if encoder not in self.features:
            self.features[encoder] = self.data.features(self.encoders[encoder])
        return self.features[encoder]

    def warnings(self) -> list[str]:
        labels = self.data.labels
        names = ", ".join(repr(labels.classes[n]) for n in np.setdiff1d(labels.targets, labels.targets[self.scored]))
        advice = "Each needs labels on two images that are not copies and share no group. Check for typing errors."
        return [f"These classes are learned but could not be scored: {names}. {advice}"] if names else []

    def curves(self) -> dict[str, list[FewLabels]]:
        """Accuracy against number of labels before and after pretraining, scored on the first fold."""
        held, y = self.fold == 0, torch.from_numpy(self.data.labels.targets)
        features = {"before": self.frozen_features("start"), "after": self.frozen_features("pretrained")}
        return {
            name: few_label_curve(x[~held], y[~held], x[held], y[held]) for name, x in features.items() if held.any()
        }

    def tidy(self, chosen: Entry) -> None:
        """Delete the folds' models, and all that earlier labels left. What stays lets a new test set be scored."""
        kept = {self._folder(entry, ALL_LABELS) for entry in (chosen, chosen._replace(training="fine-tuned"))}
        for folder in {*self.folder.parent.glob("[0-9a-f]" * 24), *self.folder.glob("*-*-[0-9]")} - {
            self.folder,
            *kept,
        }:
            _delete_written(folder)

    def _kept(self, path: Path) -> np.ndarray | None:
        """Earlier predictions, unless they are missing or damaged."""
        with suppress(Exception):  # a damaged header raises errors of many kinds
            kept = np.load(path)
            if kept.shape == (len(self.scored), len(self.data.labels.classes)) and np.allclose(kept.sum(1), 1):
                return kept
        return None

    def _folder(self, entry: Entry, without: int) -> Path:
        return self.folder / f"{entry.encoder}-{entry.training}-{without}"

    def _predict(self, entry: Entry, number: int) -> np.ndarray:
        held = self.fold == number
        if entry.training != "frozen":
            return mark(self.model(entry, number), self.data.take(np.flatnonzero(held))).probabilities
        x, labels = self.frozen_features(entry.encoder), self.data.labels
        probe = fit_ridge(x[~held], torch.from_numpy(labels.targets[~held]), len(labels.classes))
        return probe(x[held]).softmax(1).numpy()


def _delete_written(folder: Path) -> None:
    """A file that the user put there stays, and so does its folder."""
    for name in (*WRITTEN, *(f"{entry.encoder}-{entry.training}.npy" for entry in ENTRIES), f"{PARTIAL}*"):
        for path in list(folder.rglob(name)):
            path.unlink()
    for path in (*sorted(folder.rglob("*/"), reverse=True), folder):
        with suppress(OSError):
            path.rmdir()
