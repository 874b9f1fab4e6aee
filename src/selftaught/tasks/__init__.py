"""The kinds of target: classes, several labels, numbers, anomalies, masks, boxes and pictures.

A task owns all that depends on the kind: how its labels are read and drawn, its head and loss, its metrics, and what
`predict` writes. docs/architecture.md lists what a new one needs.
"""

from pathlib import Path
from typing import TypeVar

from selftaught.errors import unknown
from selftaught.model.registry import ModelName
from selftaught.model.task_nets import RECORD, saved_kind
from selftaught.tasks.anomaly import DetectAnomalies
from selftaught.tasks.base import SelfFitting, SupervisedTask, Task
from selftaught.tasks.classify import Classify
from selftaught.tasks.detect import DetectBoxes
from selftaught.tasks.linear import LinearTask
from selftaught.tasks.multilabel import Multilabel
from selftaught.tasks.regress import Regress
from selftaught.tasks.restore import Restore
from selftaught.tasks.segment import SegmentMasks

AnyTask = TypeVar("AnyTask", bound=Task)
CLASSIFY = Classify()
TASKS: tuple[Task, ...] = (
    CLASSIFY,
    Multilabel(),
    Regress(),
    DetectAnomalies(),
    SegmentMasks(),
    DetectBoxes(),
    Restore(),
)


def task_named(name: str | None) -> SupervisedTask:
    """Return the task that `finetune --task` names."""
    return _named(name, [task for task in TASKS if isinstance(task, SupervisedTask)])


def task_to_fit(name: str | None) -> LinearTask | SelfFitting:
    """Return the task that `fit --task` names."""
    return _named(name, [task for task in TASKS if isinstance(task, LinearTask | SelfFitting)])


def linear_task(name: str) -> LinearTask:
    """Return the task that some labels were read for, or that a model's readout answers."""
    return _named(name, [task for task in TASKS if isinstance(task, LinearTask)])


def _named(name: str | None, tasks: list[AnyTask]) -> AnyTask:
    named = {task.name: task for task in tasks}
    if (name := name or CLASSIFY.name) not in named:
        raise unknown("task", name, named)
    return named[name]


def task_of(model: ModelName) -> Task:
    """Return the task that a model was trained for. Any linear task can open and apply the model of another."""
    if (kind := saved_kind(model)) is None:
        return CLASSIFY
    by_kind = {net.kind: task for task in TASKS for net in task.nets}
    if kind not in by_kind:
        raise unknown(f"task in {Path(str(model)).expanduser() / RECORD}, which may be damaged:", kind, by_kind)
    return by_kind[kind]
