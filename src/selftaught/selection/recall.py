"""`--recall`: a threshold that catches a share of one class on new images, and what it costs."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from selftaught.data.labels.classes import Labels
from selftaught.errors import UserError, require, unknown
from selftaught.evaluation.calibration import CONFIDENCE, labels_to_promise, promised_by, threshold_for
from selftaught.nets.readouts import OneClass
from selftaught.tasks.linear import Repeats

CURVE_POINTS = 60


@dataclass(frozen=True)
class Recall:
    """The share `wanted` of the class `name`, which has this `number`."""

    name: str
    number: int
    wanted: float

    @classmethod
    def read(cls, given: str | Mapping[str, float], labels: Labels) -> "Recall":
        """Read CLASS=R, or a dict of one class. It is refused if these labels are too few to promise it."""
        pairs: list[Any] = [given.rpartition("=")[::2]] if isinstance(given, str) else list(given.items())
        try:
            ((name, share),) = pairs
            name, wanted = unicodedata.normalize("NFC", str(name)), float(share)
        except (TypeError, ValueError):
            name, wanted = "", math.nan
        if not (name and 0 < wanted < 1):
            raise UserError(
                f"--recall takes one class and a share above 0 and below 1, as in defect=0.95, not {given}."
            )
        if name not in labels.classes:
            raise unknown("class in --recall", name, labels.classes)
        recall = cls(name, labels.classes.index(name), wanted)
        recall.require_enough(labels)
        return recall

    def digest(self) -> str:
        return f"{self.name}={self.wanted}"

    def require_enough(self, labels: Labels) -> None:
        """Refuse to promise more than these labels, which can all be held out, bear."""
        have, need = int((labels.targets == self.number).sum()), labels_to_promise(self.wanted)
        most = math.floor(100 * promised_by(have)) / 100
        require(
            have >= need,
            f"A recall of {self.wanted:g} needs at least {need:,} labels of {self.name} that can be held out, and "
            f"there are {have:,}. Label {need - have:,} more" + f", or ask for at most {most:g}" * (most > 0) + ".",
        )

    def readout(self, held_out: Repeats) -> OneClass:
        """Return the readout with the threshold that these calibrated predictions call for."""
        labels = held_out[0].data.labels
        own = np.stack([each.outputs[labels.targets == self.number, self.number] for each in held_out])
        # From one half on, the class is the likeliest in any case.
        return OneClass(labels.classes, self.number, min(0.5, threshold_for(self.wanted, own)))

    def section(self, repeats: Repeats, labels: Labels) -> dict[str, Any]:
        """Return the threshold that rests on these `labels`, and what it and others would do for these predictions."""
        readout: Any = repeats[0].readout
        low = repeats[0].outputs[:, self.number].clip(max=0.5)
        thresholds = np.unique([readout.threshold, *np.quantile(low, np.linspace(0, 1, CURVE_POINTS))]).tolist()
        recall, false_alarms = self._rates(repeats, readout.threshold)
        return {
            "class": self.name,
            "wanted": self.wanted,
            "value": readout.threshold,
            "recall": recall,
            "false_alarms": false_alarms,
            "labels": int((labels.targets == self.number).sum()),
            "curve": [[each, *self._rates(repeats, each)] for each in thresholds],
        }

    def text(self, section: dict[str, Any], on: str) -> str:
        """Say what the threshold promises and what it costs."""
        caught, cost = ("none" if section[key] is None else f"{section[key]:.1%}" for key in ("recall", "false_alarms"))
        return (
            f"An image is called {self.name} from a probability of {section['value']:.3g}. From {section['labels']:,} "
            f"labels, that is {CONFIDENCE:.0%} sure to catch {100 * self.wanted:g}% of new ones. Of the {on} it "
            f"catches {caught}, and raises a false alarm on {cost} of the others."
        )

    def _rates(self, repeats: Repeats, threshold: float) -> list[float | None]:
        """Return the recall and the share of false alarms at a threshold. Without images for one, it is None."""
        readout = OneClass(repeats[0].readout.names, self.number, threshold)
        called = np.mean([replace(each, readout=readout).answers["label"] == self.number for each in repeats], axis=0)
        own = repeats[0].data.labels.targets == self.number
        return [float(called[rows].mean()) if rows.any() else None for rows in (own, ~own)]
