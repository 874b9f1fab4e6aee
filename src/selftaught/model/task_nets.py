"""A backbone with the further layers of a task other than classifying, and their files in a run folder."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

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


def load_task_net(
    folder: Path, kinds: Iterable[type[Kind]], backbone: str | nn.Module | None, device: torch.device
) -> Kind:
    """Load the task's network in `folder`, for inference. It must be one of `kinds`."""
    record = read_record(folder / RECORD, FORMAT)
    named = {kind.kind: kind for kind in kinds}
    whole = build(folder / RECORD, lambda net: named[record["task"]](net, Options(**record["options"])), backbone)
    read_weights(whole, folder / WEIGHTS)
    return whole.to(device).eval()
