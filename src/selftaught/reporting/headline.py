"""This module says in plain words how good a run's model is, and how sure that is."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

Run = dict[str, Any]


class Wording(NamedTuple):
    """This is how the page speaks of one task's metric."""

    title: str  # with {} for the score
    meaning: str
    is_share: bool  # shown in percent
    chance: float | None = None  # what a model that knows nothing scores


WORDINGS = {
    "classify": Wording("It names the right class {} of the time", "Each class counts the same, however rare.", True),
    "multilabel": Wording(
        "It finds the labels with an average precision of {}",
        "Rank the images by one label's probability: this is the share that truly have the label, averaged down that "
        "list and over the labels.",
        True,
    ),
    "regress": Wording(
        "It explains {} of the variation",
        "R² is 1 if every estimate is exact, and 0 for always answering the mean.",
        False,
        chance=0,
    ),
    "anomaly": Wording(
        "It ranks an anomaly above a good image {} of the time",
        "That is how often, of one anomaly and one good image, the anomaly gets the higher score.",
        True,
        chance=0.5,
    ),
}


@dataclass(frozen=True)
class Headline:
    """The one figure that a report leads with. All else on the page is measured on the same images, or says so."""

    wording: Wording
    metric: str
    value: float
    error: float  # one standard error
    images: int | None
    on: str  # what the images are called
    chance: float | None

    @property
    def title(self) -> str:
        return self.wording.title.format(whole_percent(self.value)) if self.value > 0 else "It has learned nothing"

    @property
    def likely(self) -> tuple[float, float]:
        """This range, of two standard errors each way, holds the true figure about 19 times in 20."""
        low = self.value - 2 * self.error
        return max(0, low) if self.wording.is_share else low, min(1, self.value + 2 * self.error)

    @property
    def beats_chance(self) -> bool:
        return self.chance is None or self.likely[0] > self.chance

    def exact(self, value: float) -> str:
        """Write a value of the metric for a table."""
        return f"{value:.1%}" if self.wording.is_share else f"{value:.3f}"

    def rough(self, value: float) -> str:
        """Write a value of the metric for a sentence."""
        return whole_percent(value) if self.wording.is_share else f"{value:.2f}"

    def margin(self, error: float) -> str:
        """Write a standard error, to follow a value."""
        return f"± {100 * error:.1f}" if self.wording.is_share else f"± {error:.3f}"


def headline_of(run: Run) -> Headline | None:
    """Return the run's headline, or None if it measured nothing that has an error."""
    scores = run.get("scores") or {}
    wording = WORDINGS[run.get("task", "classify")]
    images = run.get("measured_images") or scores.get("images")
    on = {"test": "test images", "folds": "held-out labels"}.get(run.get("measured_on", ""), scores.get("on", "images"))
    if run.get("score") is not None:
        chance = _chance(run, wording)
        return Headline(wording, run["metric"], run["score"], run.get("accuracy_error") or 0, images, on, chance)
    if "accuracy" not in scores:
        return None
    # Other commands, and fit up to 0.3.0, give the plain accuracy. Two imagined images each way keep its error above 0.
    smoothed = (scores["accuracy"] * scores["images"] + 2) / (scores["images"] + 4)
    error = math.sqrt(smoothed * (1 - smoothed) / (scores["images"] + 4))
    chance = max(row["images"] for row in run["confusion"]) / scores["images"]
    wording = wording._replace(meaning="Each image counts the same, so common classes weigh most.")
    return Headline(wording, "accuracy", scores["accuracy"], error, images, on, chance)


def _chance(run: Run, wording: Wording) -> float | None:
    if recall := (run.get("scores") or {}).get("recall"):
        return 1 / len(recall)
    rows = [row for row in run.get("per_label", ()) if row["average_precision"] is not None]
    return sum(row["positives"] / row["labels"] for row in rows) / len(rows) if rows else wording.chance


def whole_percent(share: float) -> str:
    """Round to a whole percentage, but never up to 100%."""
    return f"{math.floor(1000 * share) / 10:g}%" if 0.995 <= share < 1 else f"{share:.0%}"


def doubt_about(runs: list[Run]) -> str:
    """Say why these runs' scores may not be compared, or return "" if they can."""
    measured = [(found, run) for run in runs if (found := headline_of(run))]
    digests = [run.get("scored") for _, run in measured]
    if len({(found.images, found.on) for found, _ in measured}) > 1 or len({*digests} - {None}) > 1:
        return "These runs were scored on different images, so a higher figure need not be the better model."
    if len({found.metric for found, _ in measured}) > 1:
        return "These runs were scored by different measures, so a higher figure need not be the better model."
    if len(measured) > 1 and None in digests:
        return (
            "Not every run recorded which images it was scored on. Compare their figures only if those were the same."
        )
    return ""
