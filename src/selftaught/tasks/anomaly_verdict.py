"""How good an anomaly model is: on the good images that were held out, and on the test images."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from selftaught.data.files import Skipped
from selftaught.data.labels.classes import Labels
from selftaught.data.pixels import Pixels
from selftaught.evaluation.comparison import Estimate
from selftaught.model.anomaly import GOOD, Anomalies
from selftaught.reporting.sections import Section
from selftaught.tasks.splits import left_out, named
from selftaught.views.heat import with_heat
from selftaught.views.thumbnails import thumbnail

METRIC = "AUROC"
EXAMPLES = 4  # of each kind
SIDE = 256  # of an example
CLEAR = 0.7  # of the threshold, below which heat is not drawn


def against_threshold(heat: np.ndarray, threshold: float) -> np.ndarray:
    """Scale a heat map for drawing: 0 well below the threshold, a half at it, and 1 well above it."""
    return 0.5 + (heat / threshold - 1) / (2 * (1 - CLEAR))


def auroc(good: np.ndarray, bad: np.ndarray) -> Estimate:
    """Return how often a bad image scores above a good one, with DeLong's standard error."""
    bad_placed, good_placed = _share_below(good, bad), _share_below(bad, good)
    variance = sum(placed.var() / max(1, len(placed) - 1) for placed in (bad_placed, good_placed))
    return Estimate(float(bad_placed.mean()), math.sqrt(variance))


@dataclass(frozen=True)
class Findings:
    """What `fit` found. `held_out` scores each good image without the patches of its unit."""

    held_out: Anomalies
    units: np.ndarray
    suspects: np.ndarray  # (N,) true for a good image that was set aside
    wanted: float  # the share of false alarms that was asked for
    expected: float  # and the share that the threshold gives
    tested: Anomalies | None = None
    labels: Labels | None = None  # of the tested images

    @property
    def skipped(self) -> list[Skipped]:
        return self.tested.files.skipped if self.tested else []

    def measures(self) -> dict[str, Any]:
        """Return the fields of `fit`'s result that hold figures."""
        threshold = self.held_out.threshold
        measures = {"metric": METRIC, "threshold": threshold, "false_alarms": self.expected}
        good, bad = self._test_scores()
        if not (self.tested and self.labels and len(good) and len(bad)):
            return measures
        right = (self.tested.scores > threshold) == self._is_bad()
        classes, targets = self.labels.classes, self.labels.targets
        area = auroc(good, bad)
        return measures | {
            "measured_on": "test",
            "measured_images": len(self.labels),
            "score": area.value,
            "accuracy_error": area.error,
            "false_alarms": float(np.mean(good > threshold)),
            "accuracy": float(right.mean()),
            "balanced_accuracy": float(np.mean(good <= threshold) + np.mean(bad > threshold)) / 2,
            "recall": {classes[number]: float(right[targets == number].mean()) for number in np.unique(targets)},
        }

    def verdict(self) -> str:
        threshold = self.held_out.threshold
        good, bad = self._test_scores()
        if not (len(good) and len(bad)):
            return (
                f"By {len(self.units):,} held-out good images, about {self.expected:.0%} of new ones will score above "
                f"the threshold of {threshold:.3f}. To measure how many anomalies it catches, give --test."
            )
        area = auroc(good, bad)
        text = (
            f"On {len(good) + len(bad):,} test images, AUROC is {area.value:.1%} ± {100 * area.error:.1f}. "
            f"The threshold of {threshold:.3f} catches {np.mean(bad > threshold):.0%} of the anomalies, "
            f"and flags {np.mean(good > threshold):.0%} of the good images."
        )
        strangers = auroc(self.held_out.scores, bad).value
        if len(np.unique(self.units)) < 0.9 * len(self.units) and strangers < area.value - 2 * area.error:
            text += (
                " The good images show some objects more than once, and the test images may show those again. "
                f"Against good images of objects that it had not seen, AUROC is {strangers:.1%}."
            )
        return text

    def warnings(self) -> list[str]:
        found = []
        if self.suspects.any():
            unlike = named(self.held_out.files.take(self.suspects))
            alarms = self.expected + (1 - self.expected) * self.suspects.mean()
            found.append(
                f"Good images so unlike the others that they may be bad, and are not learned from: {unlike}. "
                f"If they are good, expect about {alarms:.0%} false alarms."
            )
        if self.expected > self.wanted + 1e-9:
            found.append(
                f"With so few good images, expect {self.expected:.1%} false alarms. "
                f"For {100 * self.wanted:g}%, it takes at least {math.ceil(1 / self.wanted - 1 - 1e-9):,}."
            )
        return found

    def set_aside(self) -> list[Skipped]:
        return left_out(self.held_out.files.take(self.suspects), "unlike the other good images")

    def section(self, pixels: Pixels) -> Section:
        """Return what the report shows: the scores, and the images that are most worth a look."""
        measures = self.measures()
        good, bad = self._test_scores()
        return {
            "auroc": measures.get("score"),
            "threshold": measures["threshold"],
            "false_alarms": measures["false_alarms"],
            "recall": float(np.mean(bad > measures["threshold"])) if len(bad) else None,
            "good_scores": (good if len(good) else self.held_out.scores).astype(float).round(4).tolist(),
            "bad_scores": bad.astype(float).round(4).tolist(),
            "examples": self._examples(pixels),
        }

    def _examples(self, pixels: Pixels) -> list[Section]:
        """Show the clearest anomalies, the faintest ones, and the good images that score highest."""
        found = self.tested or self.held_out
        names = [self.labels.classes[n] for n in self.labels.targets] if self.labels else [GOOD] * len(found.files)
        order = np.argsort(-found.scores, kind="stable")
        is_bad = self._is_bad()[order] if self.tested else np.zeros(len(order), bool)
        rows = [*order[is_bad][:EXAMPLES], *order[is_bad][-EXAMPLES:], *order[~is_bad][:EXAMPLES]]
        examples = []
        for row in dict.fromkeys(rows):
            array, aspect = pixels.read(found.files.root / found.files.name(row), SIDE, quick=True)
            image = torch.tensor(array)
            drawn = with_heat(image, against_threshold(found.heat[row], found.threshold))
            pictures = {"image": thumbnail(image, aspect, SIDE), "heat": thumbnail(drawn, aspect, SIDE)}
            examples.append({"name": found.files.name(row), "label": names[row], "score": float(found.scores[row])})
            examples[-1] |= pictures
        return examples

    def _is_bad(self) -> np.ndarray:
        assert self.labels
        return np.array([name.lower() != GOOD for name in self.labels.classes])[self.labels.targets]

    def _test_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of the good test images, and of the others."""
        if not self.tested:
            return np.zeros(0), np.zeros(0)
        return self.tested.scores[~self._is_bad()], self.tested.scores[self._is_bad()]


def _share_below(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the share of the values that lie below each limit. A tie counts as a half."""
    ordered = np.sort(values)
    return (ordered.searchsorted(limits, "left") + ordered.searchsorted(limits, "right")) / (2 * len(values))
