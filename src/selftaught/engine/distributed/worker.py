"""Running a command on several processes, and the program of each worker that `--processes` starts."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

import psutil
import torch

from selftaught.devices import free_to_train, tuned
from selftaught.engine.distributed.group import Group, formed, leave, reporting_lost_peers
from selftaught.engine.distributed.stepper import SharedStepper
from selftaught.engine.signals import handling_stops
from selftaught.errors import UserError, needing_memory
from selftaught.launchers import Place, launched

P = TypeVar("P")
T = TypeVar("T")


def run_distributed(work: Callable[[], T], processes: int | None, device: str | None) -> T:
    """Call `work`, and share its training steps among `processes`, or among those of torchrun or SLURM.

    Only the leader calls it. Under torchrun or SLURM, every process returns the leader's result.
    """
    with free_to_train(), formed(processes, device) as group:
        if group and group.rank:
            return serve(group)
        result = work()
        if group and launched():  # local workers need no result, and are dismissed as the block ends
            group.dismiss(result)
        return result


def distributed(command: Callable[[P], T]) -> Callable[[P], T]:
    """Make a command go through `run_distributed`, with the `processes` and the `device` of its options."""
    return wraps(command)(lambda options: run_distributed(lambda: command(options), options.processes, options.device))


@needing_memory("Add --set chunk_size=N, with N a quarter of what each process took at once.")
def serve(group: Group) -> Any:
    """Carry out the leader's orders until it sends the command's result, and return that."""
    torch.set_num_threads(group.threads)
    with tuned(group.device), handling_stops(signal.SIG_IGN):  # the leader needs it for one more step, and then saves
        while True:
            name, *arguments = group.receive()
            if name == "return":
                return arguments[0]
            if name == "begin":
                stepper = SharedStepper(group, *arguments)
            else:
                getattr(stepper, name)(*arguments)


def _exit_with(leader_pid: int) -> None:
    """End this process when the leader ends. A killed leader takes its launcher with it, so nothing else would."""
    with suppress(psutil.NoSuchProcess):
        leader = psutil.Process(leader_pid)
        while leader.is_running() and leader.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    os.dup2(2, 1)  # standard output is for the leader's result
    rank, size, leader_pid, threads = map(int, sys.argv[1:5])
    kind, rendezvous = sys.argv[5:]
    threading.Thread(target=_exit_with, args=[leader_pid], daemon=True).start()
    try:
        with reporting_lost_peers():
            serve(Group(Place(rank, size, rank), kind, rendezvous, threads))
            leave()
    except ConnectionError:
        sys.exit(1)  # the leader says why
    except UserError as error:
        sys.exit(f"Error in process {rank + 1}: {error}")
    sys.stdout.flush()
    os._exit(0)  # the leader is waiting, and unloading torch is slow
