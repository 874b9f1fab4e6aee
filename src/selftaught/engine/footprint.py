"""How many images a process can encode at once."""

import math

import torch
from torch import Tensor

from selftaught.devices import memory
from selftaught.engine.step import Stepper, rows_of

MARGIN = 1.5  # the peak, against the tensors that are kept for backward
FEW = 8  # images that need no measuring


def affordable_chunk(stepper: Stepper) -> int:
    """Return how many images a process can encode at once, or 0 if its whole share of the batch fits.

    Two small passes tell how much memory each image adds.
    """
    share = math.ceil(stepper.batch_size / stepper.processes)
    if share <= FEW:
        return 0
    with stepper.rehearsal():
        each = (_kept_bytes(stepper, FEW) - _kept_bytes(stepper, FEW // 2)) / (FEW // 2)
    room = memory(stepper.device) / (stepper.processes if stepper.device.type == "cpu" else 1)
    state = 2 * sum(tensor.nbytes for tensor in stepper.state_dict().values())  # with gradients and updates
    fits = (room - state) / (MARGIN * max(each, 1))
    return 0 if share <= fits else max(2, int(fits))


def _kept_bytes(stepper: Stepper, images: int) -> int:
    """Return the bytes that the hungriest phase keeps for its backward pass."""
    views = stepper.make_views(rows_of(stepper.inputs(0, 1), slice(images)))
    totals = []
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor

    for phase in stepper.phases:
        with stepper.autocast(), torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
            phase.encode(views)
        totals.append(sum(tensor.untyped_storage().nbytes() for tensor in kept.values()))
        kept.clear()
    return max(totals)
