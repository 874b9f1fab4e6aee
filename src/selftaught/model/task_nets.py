"""A backbone with the further layers of a task other than classifying, and their files in a run folder."""

import copy
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from selftaught.atomic import write_json
from selftaught.model.folder import FORMAT, build, describe, read_record, read_weights, write_tensors
from selftaught.model.network import Model

RECORD, WEIGHTS = "task.json", "task.safetensors"


@dataclass(frozen=True)
class Options:
    """These options are what it takes, beside the backbone, to build a task's network again."""

    side: int  # that it was trained at
    bins: bool = False  # this and the next: of a colouriser
    vivid: bool = False
    factor: int = 1  # of an enlarger
    classes: tuple[str, ...] = ()  # of a segmenter or a detector
    stages: tuple[int, ...] = ()  # of the backbone, whose patches are read
    tiles: int = 1  # this and the next: of an anomaly model
    bank: int = 0


class TaskNet(nn.Module):
    """A task net is a model with further layers, such as a decoder. `kind` names its class in `task.json`."""

    kind: ClassVar[str]

    def __init__(self, net: Model, options: Options) -> None:
        super().__init__()
        self.net, self.options = net, options


Kind = TypeVar("Kind", bound=TaskNet)


def save_task_net(whole: TaskNet, folder: Path) -> None:
    """Write a task's network into `folder`, as `task.json` and `task.safetensors`.

    It has its own copy of the backbone, whose batch norm fits the task's inputs: grey, holed or blurry, perhaps.
    """
    write_tensors(folder / WEIGHTS, whole.state_dict())
    write_json(folder / RECORD, describe(whole.net) | {"task": whole.kind, "options": asdict(whole.options)})


def saved_kind(model: object) -> str | None:
    """Return the kind of task net in the folder that `model` names, or None if it names none that has one."""
    if not (isinstance(model, str | Path) and (path := Path(model).expanduser() / RECORD).is_file()):
        return None
    return str(read_record(path, FORMAT).get("task"))


def load_task_net(
    folder: Path, kinds: Iterable[type[Kind]], backbone: str | nn.Module | None, device: torch.device
) -> Kind:
    """Load the task's network in `folder`, for inference. It must be one of `kinds`."""
    record = read_record(folder / RECORD, FORMAT)
    whole = build(folder / RECORD, lambda net: _of_record(record, kinds, net), backbone)
    read_weights(whole, folder / WEIGHTS)
    return whole.to(device).eval()


def reload_task_net(folder: Path, kinds: Iterable[type[Kind]], like: Model) -> Kind:
    """Load the task's network in `folder` around a copy of a model that has its backbone, which may be the user's."""
    record = read_record(folder / RECORD, FORMAT)
    net = copy.deepcopy(like)
    net.set_size(record["preprocessing"]["size"])
    whole = _of_record(record, kinds, net)
    read_weights(whole, folder / WEIGHTS)
    return whole.to(like.device).eval()


def _of_record(record: dict[str, Any], kinds: Iterable[type[Kind]], net: Model) -> Kind:
    options: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in record["options"].items()}
    return {kind.kind: kind for kind in kinds}[record["task"]](net, Options(**options))
