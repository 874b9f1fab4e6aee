"""One training step: views, then each phase's loss and update, then the method's commit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.data.batches import Batch, Source, to_device
from selftaught.engine.optimizers import Optimizer
from selftaught.method import Method
from selftaught.views import Dice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP16_LOSS_SCALE = 128  # lifts small gradients clear of fp16's floor; a step that overflows is dropped


class Stepper(nn.Module):
    """Its state is the whole state of training. Everything else in a step follows from the seed and the step."""

    def __init__(self, method: Method, source: Source, device: torch.device, seed: int, precision: str) -> None:
        super().__init__()
        self.method = method.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.source, self.device, self.seed, self.dtype = source, device, seed, DTYPES[precision]
        self.phases = method.phases()
        self.optimizers = nn.ModuleList(Optimizer(phase.groups, phase.optim) for phase in self.phases)
        self.names = [*(phase.name for phase in self.phases), "gradient_norm"]
        self.batch_size = method.settings.batch_size
        self.steps_per_epoch = len(source) // self.batch_size  # the remainder waits for another epoch's order
        self.order = lru_cache(1)(lambda epoch: source.order(np.random.default_rng([seed, 0, epoch])))
        self.make_views = lambda batch: method.views(batch, Dice(batch["seeds"]))
        self.run: Callable[[Batch], Tensor] = self.compute

    def forward(self, step: int, steps: int) -> Tensor:
        """Take step number `step` of `steps`. Returns the figures in `names`, without waiting for them."""
        return self.run(self.inputs(step, steps))

    def inputs(self, step: int, steps: int) -> Batch:
        epoch, place = divmod(step, self.steps_per_epoch)
        items = self.order(epoch)[place * self.batch_size :][: self.batch_size]
        seeds = np.random.default_rng([self.seed, 1, step]).integers(2**32, size=self.batch_size)
        torch.default_generator.manual_seed(int(seeds[0]))  # for dropout
        schedule = np.array([step / steps, *(phase.optim.rate(step, steps) for phase in self.phases)], np.float32)
        extra = {"seeds": to_device(seeds, self.device), "schedule": to_device(schedule, self.device)}
        return self.source.batch(items) | extra

    def compute(self, batch: Batch) -> Tensor:
        progress, *rates = batch["schedule"]
        with torch.no_grad():
            views = self.make_views(batch)
        scale = FP16_LOSS_SCALE if self.dtype == torch.float16 else 1
        outputs, losses, norms = [], [], []
        for phase, optimizer, rate in zip(self.phases, self.optimizers, rates, strict=True):
            assert isinstance(optimizer, Optimizer)
            with self.autocast():
                outputs.append(phase.encode(views))
            loss = phase.loss(outputs[-1], batch, progress)
            (loss * scale).backward(inputs=optimizer.weights)
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in optimizer.weights]
            if scale != 1:
                torch._foreach_div_(gradients, scale)
            losses.append(loss.detach())
            norms.append(nn.utils.get_total_norm(gradients))
            optimizer.step(gradients, rate)
            for weight in optimizer.weights:
                weight.grad = None
        with torch.no_grad():
            self.method.commit(outputs[0], batch, progress)
        return torch.stack([*losses, torch.stack(norms).norm()])

    @contextmanager
    def autocast(self) -> Iterator[None]:
        if self.dtype == torch.float32:
            yield
            return
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):  # a graph cannot hold the cache
            yield

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Steps taken inside leave no trace."""
        state = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}
        yield
        self.load_state_dict(state)

    def speed_up(self, compile: bool, graph: bool, insist: bool = True) -> None:
        """Unless the user insists, a step that cannot be compiled runs as it is."""

        def compiled(function: Callable) -> Callable:
            fast = torch.compile(function, dynamic=False)
            return torch._dynamo.config.patch(suppress_errors=not insist)(fast)

        if compile:
            self.make_views = compiled(self.make_views)
            self.phases = [phase._replace(encode=compiled(phase.encode)) for phase in self.phases]
        if graph:
            with self.rehearsal():
                self.run = _captured(self.compute, self.inputs(0, 1))


def _captured(compute: Callable[[Batch], Tensor], inputs: Batch) -> Callable[[Batch], Tensor]:
    """`compute` as a CUDA graph, which launches a whole step at once."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # compiling and choosing kernels cannot be captured, so get them done
        for _ in range(3):
            compute(inputs)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        figures = compute(inputs)

    def replay(batch: Batch) -> Tensor:
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return figures.clone()

    return replay
