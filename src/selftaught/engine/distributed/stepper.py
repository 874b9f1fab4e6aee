"""A step shared among processes, on PyTorch's DDP.

Each encodes its share of the batch. The outputs are gathered, so the loss and the commit see the whole batch, and are
the same everywhere: queues, banks and teachers stay equal without being sent.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from selftaught.data.batches import Batch, Source
from selftaught.engine.distributed.group import Group
from selftaught.engine.step import Stepper, each_output
from selftaught.method import Trainable


class SharedStepper(Stepper):
    """This stepper takes one process's share of each step. The leader's makes every worker repeat its calls."""

    def __init__(self, group: Group, method: Trainable, source: Source, seed: int, precision: str) -> None:
        self.group = group
        self.tell_workers("begin", method, source, seed, precision)
        dist.barrier(group.orders)  # another machine may take a while to build its store
        super().__init__(method, source, group.device, seed, precision)
        self.processes = group.size
        self.shares_norm = method.shared_norm and group.device.type == "cuda"
        self.share = slice(self.batch_size * group.rank // group.size, self.batch_size * (group.rank + 1) // group.size)
        self.replicas = [
            DistributedDataParallel(_Encoder(weights, partial(Stepper.encode, self, number)), init_sync=False)
            for number, weights in enumerate(self.weights)
        ]
        if not group.rank:
            self.load_state_dict(self.state_dict())

    def tell_workers(self, *order: Any) -> None:
        """In the leader, send the workers a method's name and its arguments. In a worker, do nothing."""
        if not self.group.rank:
            self.group.send(*order)

    def refresh(self, epoch: int) -> None:
        super().refresh(epoch)
        self.load_state_dict(self.state_dict())

    def take(self, step: int, steps: int) -> Tensor:
        self.tell_workers("take", step, steps)
        with _threads(self.group.threads), shared_norm(self.method, self.shares_norm):
            return super().take(step, steps)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        self.tell_workers("load_state_dict", state_dict)
        return result

    def cut_into(self, chunk_size: int) -> None:
        self.tell_workers("cut_into", chunk_size)
        super().cut_into(chunk_size)

    def speed_up(self, compile: bool, graph: bool, insist: bool = True) -> None:
        self.tell_workers("speed_up", compile, graph, insist)
        super().speed_up(compile, graph, insist)

    def encode(self, phase: int, views: list[Tensor]) -> Any:
        return self.replicas[phase](views)

    def gather(self, outputs: Any) -> Any:
        count = self.share.stop - self.share.start
        return each_output(lambda part: _Gather.apply(part, self.share, self.batch_size), count, outputs)

    def whole(self, batch: Batch) -> Batch:
        """Gather the values that have one number for each image. No loss reads the images themselves."""
        rows = {name: values for name, values in batch.items() if values.ndim == 1 and name != "schedule"}
        return {name: self.gather(values[None])[0] for name, values in rows.items()} | {"schedule": batch["schedule"]}

    def backward(self, phase: int, objective: Tensor) -> None:
        """DDP waits for every weight's gradient, so this gives one to those that the step did not use."""
        objective = objective + 0 * sum(weight[(0,) * weight.ndim] for weight in self.weights[phase])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grad strides do not match")  # a 1x1 kernel's, on its axes of length 1
            super().backward(phase, objective)

    def accumulating(self, phase: int) -> AbstractContextManager:
        return self.replicas[phase].no_sync()


class _Encoder(nn.Module):
    """This module presents one phase as DDP needs it: its weights and nothing else."""

    def __init__(self, weights: list[Tensor], encode: Callable[[list[Tensor]], Any]) -> None:
        super().__init__()
        self.weights, self.encode = nn.ParameterList(weights), encode

    def forward(self, views: list[Tensor]) -> Any:
        return self.encode(views)


class _Gather(torch.autograd.Function):
    """Join shares, which may differ in size, along the second axis."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, share: slice, total: int) -> Tensor:
        ctx.share = share
        whole = part.new_zeros(len(part), total, *part.shape[2:])  # (views, batch, ...)
        whole[:, share] = part
        dist.all_reduce(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Every process has the same loss, so this is the sum of all their gradients. DDP then takes the mean."""
        return gradient[:, ctx.share] * dist.get_world_size(), None, None


@contextmanager
def shared_norm(net: nn.Module, wanted: bool) -> Iterator[None]:
    """Synchronise batch norm inside the block only, since the leader also runs the network alone to monitor it."""
    kinds: dict[type, type] = {}
    if wanted:
        from timm.layers import BatchNormAct2d, SyncBatchNormAct

        kinds = {nn.BatchNorm1d: nn.SyncBatchNorm, nn.BatchNorm2d: nn.SyncBatchNorm, BatchNormAct2d: SyncBatchNormAct}
    norms = {module: type(module) for module in net.modules() if type(module) in kinds}
    for norm, kind in norms.items():
        norm.__class__ = kinds[kind]
        vars(norm)["process_group"] = None
    try:
        yield
    finally:
        for norm, kind in norms.items():
            norm.__class__ = kind


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
