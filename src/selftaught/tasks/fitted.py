"""The result of `fit`, whatever the task."""

from dataclasses import dataclass, field

from selftaught.data.files import Skipped


@dataclass(frozen=True)
class CandidateScore:
    """One row of the table of candidates."""

    name: str
    size: int
    accuracy: float | None  # the task's metric, on held-out folds of the labels; None if no label can be held out
    error: float | None  # one standard error
    test_accuracy: float | None = None  # this and the next: of a classifier
    test_balanced_accuracy: float | None = None
    test_score: float | None = None  # the metric; for the chosen one, its rival, and those that need no training


@dataclass(frozen=True)
class Fitted:
    """The result of `fit`. What could not be measured is None."""

    out: str
    verdict: str
    chosen: str
    candidates: list[CandidateScore]
    classes: list[str]  # or the columns that were learned
    labels: int
    images: int  # unlabelled ones that were learned from
    kept_out: int  # unlabelled images that are copies of test images
    skipped: list[Skipped]
    warnings: list[str]
    left_out: list[Skipped] = field(default_factory=list)  # labelled copies of test images, or with two labels
    advice: str = ""  # on what more time might buy
    measured_on: str | None = None  # "test" or "folds": where all that follows comes from
    measured_images: int | None = None
    task: str = "classify"
    metric: str = "balanced accuracy"
    score: float | None = None  # the metric's value
    accuracy_error: float | None = None  # its standard error
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    recall: dict[str, float] | None = None
    gain: float | None = None  # in the metric, with the unlabelled images over the best candidate without them
    gain_error: float | None = None
    average_precision: dict[str, float] | None = None  # of each of several labels
    mean_absolute_error: float | None = None  # this and the next: of a number
    coverage: float | None = None  # the share of true values within their intervals
    threshold: float | None = None  # the probability from which the class of --recall is given
    false_alarms: float | None = None  # the share of the other images that are then given it
    suspects: int = 0  # rows of suspect-labels.csv
