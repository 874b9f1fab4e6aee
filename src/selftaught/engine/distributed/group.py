"""The group of processes that train together.

The first, the leader, runs the command and writes every file. The others, the workers, take steps when it says so.
"""

import atexit
import io
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from selftaught.devices import pick_device
from selftaught.errors import require
from selftaught.launchers import Place, launched

MOST_PROCESSES = 64  # on one machine
LOST = "Another process of this run has stopped. The last checkpoint is kept, and the same command carries on."
current: ContextVar["Group | None"] = ContextVar("group", default=None)


class Group:
    """A process's connection to the others. Making one waits until all of them have joined."""

    def __init__(self, place: Place, kind: str, rendezvous: str, threads: int) -> None:
        self.rank, self.size = place.rank, place.size
        self.device = torch.device(kind)
        self.threads = threads
        self.in_command = False  # it stays true if the command fails
        if kind == "cuda":
            torch.cuda.set_device(place.local_rank % torch.cuda.device_count())  # SLURM may show each task one GPU
        backend = "nccl" if kind == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, rendezvous, timedelta(minutes=10), place.size, place.rank)
        # Workers wait here while the leader decodes or evaluates. A process that dies closes its sockets at once.
        self.orders: Any = dist.new_group(backend="gloo", timeout=timedelta(days=7))

    def send(self, *order: Any) -> None:
        """Send the leader's order, a name and its arguments, to every worker."""
        import cloudpickle  # it carries a class from the user's script, which a worker cannot import

        torch.save(order, packed := io.BytesIO(), pickle_module=cloudpickle)
        dist.broadcast_object_list([packed.getvalue()], 0, self.orders)

    def receive(self) -> tuple[Any, ...]:
        """Wait for the leader's next order."""
        dist.broadcast_object_list(box := [b""], 0, self.orders)
        return torch.load(io.BytesIO(box[0]), map_location="cpu", weights_only=False)

    def dismiss(self, result: Any = None) -> None:
        """Tell the workers that the command has ended with `result`."""
        with suppress(RuntimeError):  # the work is saved, whoever is left to hear of it
            self.send("return", result)


def size() -> int:
    """Return the number of processes that share the current command's steps."""
    return group.size if (group := current.get()) else 1


@contextmanager
def formed(processes: int | None, device: str | None) -> Iterator[Group | None]:
    """Yield the group that torchrun or SLURM started, a new local one of `processes`, or None for a lone process."""
    require(processes is None or 0 < processes <= MOST_PROCESSES, f"--processes must be from 1 to {MOST_PROCESSES}.")
    place = launched()
    if processes == 1 or not (processes or place):
        yield None
        return
    where = pick_device(device)
    require(where.type != "mps" and where.index is None, "Several processes need --device cpu or --device cuda.")
    require(not (place and processes), "torchrun or SLURM has set the number of processes. Leave --processes out.")
    with reporting_lost_peers(), ExitStack() as stack:
        group = _joined(place, where.type) if place else stack.enter_context(_started(processes or 1, where.type))
        stack.callback(current.reset, current.set(group))
        with reporting_lost_peers():  # again, while the group still exists to show that the processes had met
            group.in_command = True
            yield group
            group.in_command = False


@contextmanager
def reporting_lost_peers() -> Iterator[None]:
    """Turn torch's errors about another process into a `ConnectionError` that says what to do."""
    try:
        yield
    except RuntimeError as error:  # gloo's errors have no class of their own
        if isinstance(error, dist.DistError) or "gloo" in str(error) or "by peer" in str(error):
            said = LOST if dist.is_initialized() else "The processes could not meet. Check MASTER_ADDR and MASTER_PORT."
            raise ConnectionError(f"{said} ({str(error).partition(chr(10))[0][-160:]})") from error
        raise


def leave() -> None:
    """Destroy this process's side of the group. With NCCL, this waits until every process does the same."""
    if dist.is_initialized():
        dist.destroy_process_group()


@cache  # a launcher's processes can meet only once, however many commands their script runs
def _joined(place: Place, kind: str) -> Group:
    """Join the group of torchrun or SLURM until Python ends.

    Dropping `orders` then joins its threads. One that frees the last order while Python ends would abort the process.
    """
    os.environ.setdefault("MASTER_PORT", "29500")
    group = Group(place, kind, "env://", torch.get_num_threads())
    atexit.register(delattr, group, "orders")
    atexit.register(_leave_at_exit, group)  # runs first
    return group


def _leave_at_exit(group: Group) -> None:
    """Leave the group. After a failure the others are still waiting for orders, so NCCL must not wait for them."""
    if group.in_command:
        _abort_nccl()
    leave()


def _abort_nccl() -> None:
    if (world := dist.group.WORLD) and dist.get_backend() == "nccl":
        with suppress(RuntimeError):  # it may be closing anyway
            world.abort()


@contextmanager
def _started(count: int, kind: str) -> Iterator[Group]:
    """Start `count - 1` workers, which meet the caller through a private file and talk on loopback.

    The caller leads, so its script needs no main guard and gets the result.
    """
    gpus = torch.cuda.device_count()
    require(kind == "cpu" or count <= gpus, f"--processes {count} needs as many GPUs, but there are {gpus}.")
    threads = max(1, torch.get_num_threads() // count)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rendezvous = Path(folder, "rendezvous").as_uri()
        for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
            os.environ[name] = socket.if_indextoname(1)
            stack.callback(os.environ.pop, name)
        stack.callback(leave)  # after a failure, once the workers are killed
        ended = stack.enter_context(_workers(count, (os.getpid(), threads, kind, rendezvous), folder))
        group = Group(Place(0, count, 0), kind, rendezvous, threads)
        yield group
        group.dismiss()
        leave()
        wait([ended], timeout=60)


@contextmanager
def _workers(count: int, arguments: tuple, log_folder: str) -> Iterator[Future]:
    """Run the workers under torch's launcher, and yield a future of their end. Any that outlast the block are killed.

    The launcher gives each a session of its own, so Ctrl-C reaches only the leader, which saves first. It runs in a
    thread, because in the main one it would replace the caller's signal handlers for good.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, api, start_processes

    command = "-P", "-m", "selftaught.engine.distributed.worker"
    args = {number: (*command, number + 1, count, *arguments) for number in range(count - 1)}
    envs = {number: {"PYTHONPATH": os.pathsep.join(sys.path)} for number in args}
    stop = threading.Event()
    with ExitStack() as stack:
        stack.callback(api.logger.setLevel, api.logger.level)
        api.logger.setLevel(logging.CRITICAL)  # the leader says what went wrong
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(stop.set)
        workers = thread.submit(start_processes, "worker", sys.executable, args, envs, DefaultLogsSpecs(log_folder))
        yield thread.submit(_supervise, workers.result(), stop)


def _supervise(workers: Any, stop: threading.Event) -> None:
    """Wait until the workers end, one fails or `stop` is set. In the last two cases, kill them and abort NCCL.

    The launcher would close them with SIGTERM, which they ignore so that the leader can save. NCCL does not notice
    that a process on the same machine has died, and would wait until its timeout.
    """
    workers.close = partial(workers.close, getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL
    while not (result := workers.wait(0)) and not stop.wait(0.02):
        pass
    workers.close()
    if not result or result.is_failed():
        _abort_nccl()
