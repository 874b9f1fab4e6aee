"""What `fit` needs of a route: the way from the user's images to a list of candidates."""

from abc import ABC, abstractmethod
from pathlib import Path

from selftaught.data.store import Store
from selftaught.model import Model
from selftaught.reporting.sections import Section
from selftaught.runs.folder import Digestible
from selftaught.selection.candidates import Candidate, Encoder
from selftaught.selection.folds import Folds
from selftaught.tasks.labelled import Labelled


class Route(ABC):
    """Making a route decodes the images and checks them against the run. It learns nothing until `candidates`."""

    store: Store  # of the unlabelled images
    images: int  # that are learned from
    kept_out: int  # copies of test images among them
    train: Labelled
    test: Labelled | None
    inputs: tuple[Digestible | Store | str | None, ...]  # all that the result depends on
    warnings: list[str]
    advice: str = ""  # on what more time might buy
    folder: Path | None = None  # that keeps the held-out predictions of candidates that train
    before: Encoder  # the report compares these two
    after: Model

    @abstractmethod
    def folds(self) -> Folds:
        """Cut the labels into as many folds as this route can afford."""

    @abstractmethod
    def candidates(self, folds: Folds) -> list[Candidate]:
        """Learn from the unlabelled images, and list the ways to a classifier, cheapest first."""

    @abstractmethod
    def preference(self, candidates: list[Candidate]) -> tuple[list[Candidate], float]:
        """Order the candidates by which to keep in doubt. Also return the standard errors that overrule that order."""

    @abstractmethod
    def section(self) -> Section:
        """Return what the report shows of the learning from unlabelled images."""
