"""Several processes. The first runs the command and writes every file; the others only take steps when it says so."""

import atexit
import io
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from selftaught.devices import pick_device
from selftaught.errors import require
from selftaught.launchers import Place, launched

MOST_PROCESSES = 64  # on one machine
LOST = "Another process of this run has stopped. The last checkpoint is kept, and the same command carries on."
current: ContextVar["Team | None"] = ContextVar("team", default=None)


class Team:
    def __init__(self, place: Place, kind: str, rendezvous: str, threads: int) -> None:
        self.rank, self.size, self.device, self.threads = place.rank, place.size, torch.device(kind), threads
        if kind == "cuda":
            torch.cuda.set_device(place.local_rank % torch.cuda.device_count())  # SLURM may show each task one GPU
        backend = "nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, timedelta(minutes=10), place.size, place.rank)
        # Followers wait here while the leader decodes or evaluates. A process that dies closes its sockets at once.
        self.orders: Any = dist.new_group(backend="gloo", timeout=timedelta(days=7))

    def send(self, *order: Any) -> None:
        import cloudpickle  # it carries a class from the user's script, which a follower cannot import

        torch.save(order, packed := io.BytesIO(), pickle_module=cloudpickle)
        dist.broadcast_object_list([packed.getvalue()], 0, self.orders)

    def receive(self) -> tuple[Any, ...]:
        dist.broadcast_object_list(box := [b""], 0, self.orders)
        return torch.load(io.BytesIO(box[0]), map_location="cpu", weights_only=False)


def size() -> int:
    return team.size if (team := current.get()) else 1


@contextmanager
def formed(processes: int | None, device: str | None) -> Iterator[Team | None]:
    """The team that a launcher started, or one of `processes` on this machine; None for a lone process."""
    require(processes is None or 0 < processes <= MOST_PROCESSES, f"--processes must be from 1 to {MOST_PROCESSES}.")
    place = launched()
    if processes == 1 or not (processes or place):
        yield None
        return
    where = pick_device(device)
    require(where.type != "mps" and where.index is None, "Several processes need --device cpu or --device cuda.")
    require(not (place and processes), "torchrun or SLURM has set the number of processes. Leave --processes out.")
    with ExitStack() as stack:
        stack.enter_context(reporting_losses())
        team = _joined(place, where.type) if place else stack.enter_context(_started(processes or 1, where.type))
        stack.callback(current.reset, current.set(team))
        yield team


@contextmanager
def reporting_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo's errors have no class of their own
        if isinstance(error, dist.DistError) or "gloo" in str(error) or "by peer" in str(error):
            said = LOST if dist.is_initialized() else "The processes could not meet. Check MASTER_ADDR and MASTER_PORT."
            raise ConnectionError(f"{said} ({str(error).partition(chr(10))[0][-160:]})") from error
        raise


@cache  # a launcher's processes can meet only once, however many commands their script runs
def _joined(place: Place, kind: str) -> Team:
    os.environ.setdefault("MASTER_PORT", "29500")
    team = Team(place, kind, "env://", torch.get_num_threads())
    atexit.register(_depart, team)
    return team


@contextmanager
def _started(count: int, kind: str) -> Iterator[Team]:
    """The caller leads, so its script needs no guard and gets the result. They meet in a private file, on loopback."""
    gpus = torch.cuda.device_count()
    require(kind == "cpu" or count <= gpus, f"--processes {count} needs as many GPUs, but there are {gpus}.")
    threads = max(1, torch.get_num_threads() // count)
    with ExitStack() as stack:
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting").as_uri()
        for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
            os.environ[name] = socket.if_indextoname(1)
            stack.callback(os.environ.pop, name)
        stack.callback(_leave)  # after the followers have gone
        for rank in range(1, count):
            words = [
                "-P",
                "-m",
                "selftaught.engine.distributed.worker",
                *map(str, (rank, count, threads, kind)),
                rendezvous,
            ]
            paths = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            # In a session of its own, so that Ctrl-C reaches only the leader, which saves first.
            follower = subprocess.Popen(
                [sys.executable, *words], env=paths, stdin=subprocess.PIPE, stdout=2, start_new_session=True
            )
            stack.callback(stack.enter_context(follower).kill)
            if kind == "cuda":
                threading.Thread(target=_abort_after, args=[follower], daemon=True).start()
        yield Team(Place(0, count, 0), kind, rendezvous, threads)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _depart(team: Team) -> None:
    """Dropping the group joins its threads. One that frees the last order while Python ends would abort the process."""
    _leave()
    del team.orders


def _abort_after(follower: subprocess.Popen) -> None:
    """NCCL does not notice that a process on the same machine has died, and would wait until its timeout."""
    if follower.wait() and (group := dist.group.WORLD):
        with suppress(RuntimeError):  # it may be closing anyway
            group.abort()
