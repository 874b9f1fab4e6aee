"""Recording a training step as a CUDA graph, which launches all of its kernels at once."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.errors import UserError, needing_memory

Step = Callable[[Batch], Tensor]


class StepGraph:
    """A step graph replays the kernels that `step` launched on `inputs`. It must be closed before the next is made.

    Left to the garbage collector, it could be destroyed during a later capture, and that makes the capture fail.
    """

    def __init__(self, step: Step, inputs: Batch, stream: torch.cuda.Stream) -> None:
        self.inputs = inputs
        self.graph = torch.cuda.CUDAGraph()
        try:
            with needing_memory(), ExitStack() as on_failure:
                on_failure.callback(self.close)
                with torch.cuda.graph(self.graph, stream=stream):  # the default stream is on the first GPU ever used
                    self.figures = step(inputs)
                on_failure.pop_all()
        except RuntimeError as error:  # CUDA's state is in doubt after this, so the plain step is no way out
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"The step could not be recorded as a CUDA graph ({cause}). "
                "Run it again, in a new process, with --set cuda_graph=false."
            ) from error

    def __call__(self, batch: Batch) -> Tensor:
        for name, tensor in batch.items():
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return self.figures.clone()

    def close(self) -> None:
        """Destroy the graph, and give its memory back."""
        self.graph.reset()


def capture(step: Step, inputs: Batch, device: torch.device) -> StepGraph | None:
    """Take a few steps and return the graph of one, or None if a step waits for the host and so cannot have one."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(2):  # compiling and choosing kernels cannot be captured, so get them done
            step(inputs)
        waits = _waits_for_host(step, inputs)
    torch.cuda.current_stream(device).wait_stream(stream)
    return None if waits else StepGraph(step, inputs, stream)


def _waits_for_host(step: Step, inputs: Batch) -> bool:
    """Take a step, and tell whether it was cut short by a blocking copy or a read from the GPU."""
    try:
        with _waiting_forbidden():
            step(inputs)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    return False


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
