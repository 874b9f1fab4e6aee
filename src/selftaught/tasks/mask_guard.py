"""The two candidates for a segmenter: a head on the frozen backbone's patches, and the fine-tuned network.

Only training masks take part in choosing between them, never a test image.
"""

import copy
import statistics
from dataclasses import dataclass

import numpy as np

from selftaught.console import counted, say
from selftaught.data.labels.masks import Masked
from selftaught.evaluation.dense import overlaps
from selftaught.evaluation.duplicates import Pictures, copy_units
from selftaught.features.patch_head import MaskedPatches
from selftaught.model import Model, save
from selftaught.model.dense import Locator, PatchSegmenter, Segmenter
from selftaught.model.task_nets import reload_task_net, save_task_net
from selftaught.nets.backbones import patch_size, reads_any_size
from selftaught.runs.folder import Run
from selftaught.tasks.base import Guard
from selftaught.tasks.dense import DenseSplit, locate

MOST_HELD_OUT = 20  # masks; otherwise a tenth of them, and at least one
HEAD_MASKS = 32  # at most; the head gains little from more, and must be quick
HEAD_PATCHES = 24  # along a side, at least


@dataclass(frozen=True, kw_only=True)
class MaskGuard(Guard):
    """This holds some masks out, and fits the head first, so that its time counts against the budget."""

    judges: Masked  # the held-out masks, or else those that both candidates learn from
    head_score: float  # the mean IoU on those
    head: PatchSegmenter  # fitted to them too

    @classmethod
    def of(cls, labels: DenseSplit, run: Run) -> "MaskGuard":
        """Divide the masks, and fit and score the head."""
        held = np.array(run.choose("held-out masks", lambda: _to_hold_out(labels)), int)
        train = np.setdiff1d(np.arange(len(labels)), held)
        taught = _with_every_class(labels, train)
        some = labels.take(np.concatenate([taught, held]))
        patches = MaskedPatches(
            _encoder(labels), some.labels.files, lambda row: some.targets[some.rows[row]], some.labels.classes
        )
        judges = labels.take(held if len(held) else taught[:MOST_HELD_OUT]).labels
        score = run.choose("head's score", lambda: _mean_iou(patches.head(np.arange(len(taught))), judges))
        held_out = labels.take(held) if len(held) else None
        head = patches.head(np.arange(len(some)))
        guard = cls(labels, labels.take(train), held_out, judges=judges, head_score=score, head=head)
        say(f"A head on the frozen backbone's patches has a mean IoU of {score:.1%} on {guard._on}.")
        return guard

    def keep_the_better(self, tuned: Model, before: Model, run: Run) -> str:
        if objection := run.choose("objection", lambda: self._objection(tuned, run)):
            run.begin()  # the choice is written first, since the fine-tuned weights are about to go
            tuned.load_state_dict(before.state_dict())
            self.head.net.labelled = tuned.labelled
            save_task_net(self.head, run.folder)
            save(tuned, run.folder)
        return objection

    def _objection(self, tuned: Model, run: Run) -> str:
        score = _mean_iou(reload_task_net(run.folder, [Segmenter], tuned), self.judges)
        if score >= self.head_score:
            return ""
        return (
            f"Fine-tuning reached a mean IoU of {score:.1%} on {self._on}, below the {self.head_score:.1%} of a head "
            "on the frozen backbone's patches, so that head is kept."
        )

    @property
    def _on(self) -> str:
        return counted(len(self.held_out), "held-out mask") if self.held_out else "the masks that it learned from"


def _encoder(labels: DenseSplit) -> Model:
    """Return a copy of the model for the head. Without training, there is time for a transformer to see more detail."""
    model = copy.deepcopy(labels.model)
    name = model.architecture.name
    if reads_any_size(name) and not labels.size_given:
        model.set_size(max(model.preprocessing.size, HEAD_PATCHES * patch_size(name)))
    return model.eval()


def _classes_in(labels: DenseSplit) -> np.ndarray:
    """Tell which classes (masks, classes) each mask has."""
    count = len(labels.labels.classes)
    return np.stack([np.bincount(labels.targets[row].ravel(), minlength=count)[:count] > 0 for row in labels.rows])


def _to_hold_out(labels: DenseSplit) -> list[int]:
    """Choose the masks to hold out. Copies go together, and two masks and every class stay to learn from."""
    units = copy_units(Pictures.of(labels.store, labels.rows), labels.labels.files.units_by_file())
    has = _classes_in(labels)
    wanted = int(np.clip(len(labels) // 10, 1, MOST_HELD_OUT))
    held = np.zeros(len(labels), bool)
    shuffled = np.random.default_rng(0).permutation(len(labels))
    varied_first = shuffled[np.argsort(has[shuffled].sum(1) < 2, kind="stable")]  # an empty mask tells little
    for row in varied_first:
        more = held | (units == units[row])
        if (~more).sum() >= max(2, len(labels) / 2) and (has[~more].any(0) == has.any(0)).all():
            held = more
        if held.sum() >= wanted:
            break
    return np.flatnonzero(held).tolist()


def _with_every_class(labels: DenseSplit, rows: np.ndarray) -> np.ndarray:
    """Return a sample of these rows that is small enough for the head, with a mask of each class."""
    rows = np.random.default_rng(0).permutation(rows)
    return np.union1d(rows[:HEAD_MASKS], rows[_classes_in(labels)[rows].argmax(0)])


def _mean_iou(net: Locator, labels: Masked) -> float:
    found = locate(net, labels.files, [])
    pairs = ((labels.read(labels.masks.root / labels.masks.name(row)), mask) for row, mask in found)
    return statistics.mean(overlaps(pairs, labels.classes).values())
