"""What the commands need of a task."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from selftaught.data.files import Files, Skipped
from selftaught.devices import pick_device
from selftaught.method import Finetune
from selftaught.model import Model
from selftaught.model.folder import saved_record
from selftaught.model.registry import ModelName
from selftaught.model.task_nets import TaskNet, load_task_net
from selftaught.reporting.sections import Section
from selftaught.runs.folder import Run
from selftaught.runs.options import Network, SupervisedOptions
from selftaught.runs.request import Request
from selftaught.tasks.fitted import Fitted
from selftaught.tasks.splits import AnyLabels, Split

if TYPE_CHECKING:
    from selftaught.training.foundation import Foundation

OpenFoundation = Callable[[Run, str | Path, Request], "Foundation"]  # a task may not import the package that has it


@dataclass(frozen=True)
class Written:
    """What a task wrote for `predict`."""

    images: int
    counts: Counter[str]  # images with each label
    skipped: list[Skipped]
    unfamiliar: int | None = None  # images, if the model can tell


@dataclass(frozen=True)
class Assessment:
    """How well a fine-tuned model does on the test images, and what the report shows of that."""

    verdict: str
    metrics: dict[str, Any] = field(default_factory=dict)  # fields of the command's result
    section: Section = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    left_out: list[Skipped] = field(default_factory=list)  # readable test images that would mislead


@dataclass(frozen=True)
class Guard:
    """A guard may hold some `labels` out of fine-tuning, and undo one that did harm. This one does neither."""

    labels: Split
    train: Split
    held_out: Split | None = None

    def keep_the_better(self, tuned: Model, before: Model, run: Run) -> str:
        """Put the model from `before` in place of a tuned one that does worse, and return the reason; or else ""."""
        return ""


class Task(ABC):
    """A kind of target that a saved model predicts."""

    name: ClassVar[str]  # as `--task` takes it
    nets: ClassVar[tuple[type[TaskNet], ...]] = ()  # the networks that `task.json` may name for it
    predict_options: ClassVar[tuple[str, ...]] = ()  # those of `predict` that only this task takes

    def open(self, model: ModelName, files: Files, backbone: Network, device: str | None) -> Any:
        """Load the network that `predict` takes."""
        folder = Path(str(model)).expanduser()
        saved_record(folder)  # refuses a run that is not finished
        return load_task_net(folder, self.nets, backbone, pick_device(device))

    @abstractmethod
    def predict(self, net: Any, files: Files, out: Path, **options: Any) -> Written:
        """Write the network's answers for these files to `out`."""


class SelfFitting(Task):
    """A task that brings its own route through `fit`, and needs no `--train`."""

    @abstractmethod
    def fit(self, request: Request[Any], open_foundation: OpenFoundation) -> Fitted:
        """Open the run that the request names, learn, save the model and the report, and finish the run."""


class SupervisedTask(Task, Generic[AnyLabels]):
    """A task that is learned from the user's labels."""

    method: ClassVar[type[Finetune]]  # its views and its loss

    @abstractmethod
    def read(self, train: str | Path, request: Request[SupervisedOptions]) -> tuple[AnyLabels, AnyLabels | None]:
        """Read the training labels, and the test labels if there are any."""

    @abstractmethod
    def load(self, model: Model, train: AnyLabels, test: AnyLabels | None, request: Any, run: Run) -> tuple[Split, Any]:
        """Decode the training images for `model`, less copies of test images. The test set is returned beside them."""

    def guard(self, train: Any, run: Run) -> Guard:
        """Return what keeps fine-tuning on these labels from doing harm."""
        return Guard(train, train)

    @abstractmethod
    def with_head(self, model: Model, settings: Any, train: Any) -> Finetune:
        """Give `model` the task's head, and return the method that trains the two."""

    @abstractmethod
    def assess(self, method: Any, before: Model, train: Any, test: Any, folder: Path) -> Assessment:
        """Score what the method has trained from the model `before`, and saved in `folder`."""
