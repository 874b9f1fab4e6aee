"""One training step: views, then each phase's loss and update, then the method's commit."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.console import say
from selftaught.data.batches import Batch, Source, to_device
from selftaught.devices import mixed_precision, reseed
from selftaught.engine.graph import StepGraph, capture
from selftaught.engine.optimizers import Optimizer
from selftaught.errors import require
from selftaught.method import Trainable
from selftaught.model.calibration import calibrate, whole_images
from selftaught.views import Dice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP16_LOSS_SCALE = 128  # lifts small gradients clear of fp16's floor; a step that overflows is dropped
PEAK = "gradient_peak"  # the largest gradient among the weights that the method wants watched


class Stepper(nn.Module):
    """A stepper takes a method's training steps, and its state is the whole state of training.

    Everything else in a step follows from the seed and the step's number. To share a step among processes, a subclass
    overrides `encode`, `gather`, `whole`, `backward` and `accumulating`.
    """

    def __init__(self, method: Trainable, source: Source, device: torch.device, seed: int, precision: str) -> None:
        super().__init__()
        method.allocate(len(source))
        self.method = method.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.source, self.device, self.seed = source, device, seed
        self.dtype = DTYPES[precision]
        self.phases = method.phases()
        optimizers = [Optimizer(phase.groups, phase.optim, precision == "bf16") for phase in self.phases]
        self.optimizers = nn.ModuleList(optimizers)
        self.weights = [optimizer.weights for optimizer in optimizers]
        self.scale = FP16_LOSS_SCALE if self.dtype == torch.float16 else 1
        self.watched = method.watched()
        self.names: list[str] = []
        self.batch_size = method.settings.batch_size
        self.processes, self.share, self.chunks = 1, slice(0, self.batch_size), 1  # of each batch
        self.shares_norm = False  # with other processes
        self.steps_per_epoch = len(source) // self.batch_size  # the remainder waits for another epoch's order
        self.drawn: dict[int, np.ndarray] = {}  # the order of the latest epoch
        self.make_views = torch.no_grad()(lambda batch: method.views(batch, Dice(batch["seeds"])))
        self.graph: StepGraph | None = None

    def forward(self, step: int, steps: int) -> Tensor:
        """Take step number `step` of `steps`, and return the figures in `names` without waiting for them."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if not place and self.method.needs_refresh(epoch):
            self.refresh(epoch)
        return self.take(step, steps)

    def take(self, step: int, steps: int) -> Tensor:
        """Take a step, without the refresh that may be due at the start of an epoch."""
        return (self.graph or self.compute)(self.inputs(step, steps))

    @torch.no_grad()
    def refresh(self, epoch: int) -> None:
        """Embed every image with a calibrated copy of the model, and hand the features to the method."""
        model = copy.deepcopy(self.method.model)
        calibrate(model, self.source)
        features = model.features(whole_images(self.source, np.arange(len(self.source)), model.preprocessing.size))
        self.method.refresh(features.to(self.device), np.random.default_rng([self.seed, 2, epoch]))
        self.drawn.clear()

    def order(self, epoch: int) -> np.ndarray:
        """Return the order in which an epoch takes the source's items."""
        if epoch not in self.drawn:
            rng = np.random.default_rng([self.seed, 0, epoch])
            own = self.method.order(rng)
            self.drawn = {epoch: self.source.order(rng) if own is None else own}
        return self.drawn[epoch]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.drawn.clear()  # a method's own order follows its buffers
        return super().load_state_dict(state_dict, strict, assign)

    def inputs(self, step: int, steps: int) -> Batch:
        """Return this process's share of a step's batch, with a seed for each image and the schedule's values."""
        epoch, place = divmod(step, self.steps_per_epoch)
        items = self.order(epoch)[place * self.batch_size :][self.share]
        seeds = np.random.default_rng([self.seed, 1, step]).integers(2**32, size=self.batch_size)[self.share]
        reseed(self.device, int(seeds[0]))  # for dropout
        schedule = np.array([step / steps, *(phase.optim.rate(step, steps) for phase in self.phases)], np.float32)
        extra = {"seeds": to_device(seeds, self.device), "schedule": to_device(schedule, self.device)}
        return self.source.batch(items) | extra

    def compute(self, batch: Batch) -> Tensor:
        """Update the weights from one batch, and return the step's figures."""
        progress, *rates = batch["schedule"]
        whole = self.whole(batch)
        views = self.make_views(batch) if self.chunks == 1 else []
        figures, results, norms = {}, [], []
        for number, (phase, optimizer, rate) in enumerate(zip(self.phases, self.optimizers, rates, strict=True)):
            assert isinstance(optimizer, Optimizer)
            if self.chunks == 1:
                outputs = self.gather(self.encode(number, views))
                loss = phase.loss(outputs, whole, progress)
                self.backward(number, self.scale * loss)
            else:
                outputs, loss = self.in_chunks(number, batch, whole)
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in optimizer.weights]
            if self.scale != 1:
                torch._foreach_div_(gradients, self.scale)
            if peaks := [weight.grad.abs().max() for weight in self.watched if weight.grad is not None]:
                figures[PEAK] = torch.stack(peaks).max()
            figures[phase.name] = loss.detach()
            results.append(outputs)
            norms.append(nn.utils.get_total_norm(gradients))
            optimizer.step(gradients, rate, progress)
            for weight in optimizer.weights:
                weight.grad = None
        with torch.no_grad():
            figures |= {"gradient_norm": torch.stack(norms).norm()} | self.method.measures(results[0], whole)
            self.method.commit(results[0], whole, progress)
        self.names = list(figures)
        return torch.stack(list(figures.values()))

    def in_chunks(self, phase: int, batch: Batch, whole: Batch) -> tuple[Any, Tensor]:
        """Take the exact gradient in one chunk's memory (gradient caching, https://arxiv.org/abs/2101.06983).

        Encode every chunk without a graph; take the loss back to those outputs; replay each chunk to go on from there.
        """
        count = len(batch["seeds"])
        parts = [slice(*ends) for ends in pairwise(count * number // self.chunks for number in range(self.chunks + 1))]

        def encode(part: slice) -> Any:
            outputs = self.encode(phase, self.make_views(rows_of(batch, part)))
            return each_output(lambda output: output, part.stop - part.start, outputs)

        with torch.no_grad(), _same_dropout_after(self.device):
            encoded = [encode(part) for part in parts]
        cache = [torch.cat(column, dim=1) for column in zip(*map(_as_tuple, encoded), strict=True)]  # (views, B, ...)
        leaves = [tensor.requires_grad_() for tensor in cache if tensor.is_floating_point()]
        outputs = self.gather(tuple(cache) if isinstance(encoded[0], tuple) else cache[0])
        loss = self.phases[phase].loss(outputs, whole, batch["schedule"][0])
        (self.scale * loss).backward(inputs=[*leaves, *self.weights[phase]])
        for part in parts:
            with nullcontext() if part == parts[-1] else self.accumulating(phase):
                pairs = zip(_as_tuple(encode(part)), cache, strict=True)
                terms = [(output * kept.grad[:, part]).sum() for output, kept in pairs if kept.grad is not None]
                self.backward(phase, torch.stack(terms).sum())
        return outputs, loss

    def cut_into(self, chunk_size: int) -> None:
        """Encode at most `chunk_size` images at once, but at least two; 0 sets no limit.

        Every process gets the same number of chunks.
        """
        share = self.batch_size / self.processes
        self.chunks = max(1, min(math.ceil(share / chunk_size), int(share) // 2)) if chunk_size else 1

    def encode(self, phase: int, views: list[Tensor]) -> Any:
        """Pass the views through a phase's networks, in mixed precision."""
        with self.autocast():
            return self.phases[phase].encode(views)

    def gather(self, outputs: Any) -> Any:
        """Return the outputs for the whole batch, given those for this process's share."""
        return outputs

    def whole(self, batch: Batch) -> Batch:
        """Return what the loss needs of the whole batch, given this process's share."""
        return batch

    def backward(self, phase: int, objective: Tensor) -> None:
        """Add the gradient of `objective` to a phase's weights."""
        objective.backward(inputs=self.weights[phase])

    def accumulating(self, phase: int) -> AbstractContextManager:
        """Return a context in which gradients add up without being sent to other processes."""
        return nullcontext()

    def autocast(self) -> AbstractContextManager:
        """Return a context in which networks run at the training's precision."""
        return mixed_precision(self.device, self.dtype)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Steps taken inside leave no trace."""
        state = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        yield
        self.load_state_dict(state)

    def speed_up(self, compile: bool, graph: bool, insist: bool = True) -> None:
        """Compile the step, capture it as a CUDA graph, or both.

        Without `insist`, what cannot compile runs as it is. So does a step that cannot be captured.
        """

        def compiled(function: Callable) -> Callable:
            fast = torch.compile(function, dynamic=False)
            return torch._dynamo.config.patch(suppress_errors=not insist)(fast)

        if compile:
            self.make_views = compiled(self.make_views)
            self.phases = [phase._replace(encode=compiled(phase.encode)) for phase in self.phases]
        if graph:
            with self.rehearsal():
                self.graph = capture(self.compute, self.inputs(0, 1), self.device)
            if not self.graph:
                self.zero_grad()  # the trial step may have stopped after its backward pass
                say("This step waits for the CPU, so it runs without a CUDA graph.")

    def close(self) -> None:
        """Destroy the step's CUDA graph, if it has one."""
        if self.graph:
            self.graph.close()
            self.graph = None


def rows_of(batch: Batch, part: slice) -> Batch:
    """Return a slice of a batch's images, with the schedule, which belongs to all of them."""
    return {name: values if name == "schedule" else values[part] for name, values in batch.items()}


def each_output(function: Callable[[Tensor], Tensor], images: int, outputs: Any) -> Any:
    """Apply `function` to each tensor that `encode` gave, after checking that it has a column for each image."""
    require(
        all(isinstance(tensor, Tensor) and tensor.shape[1:2] == (images,) for tensor in _as_tuple(outputs)),
        "To work in chunks or on several processes, a method's encode must return a tensor of the shape "
        "(views, batch, ...), or a tuple of them.",
    )
    return tuple(map(function, outputs)) if isinstance(outputs, tuple) else function(outputs)


def _same_dropout_after(device: torch.device) -> AbstractContextManager:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
