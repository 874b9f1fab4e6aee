"""What every process but the first does: take the leader's steps with it, until it sends the command's result."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from selftaught.devices import tuned
from selftaught.engine.distributed.group import Team, formed, reporting_losses
from selftaught.engine.distributed.stepper import SharedStepper
from selftaught.engine.signals import handling_stops
from selftaught.errors import UserError, needing_memory
from selftaught.launchers import Place

P = ParamSpec("P")
T = TypeVar("T")


def distributed(command: Callable[P, T]) -> Callable[P, T]:
    """Let a command train on its `processes`, or on a launcher's. Each of those returns the leader's result."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        options: dict[str, Any] = kwargs
        with formed(options.get("processes"), options.get("device")) as team:
            if team and team.rank:
                return follow(team)
            result = command(*args, **kwargs)
            if team:
                with contextlib.suppress(RuntimeError):  # the work is saved, whoever is left to hear of it
                    team.send("return", result)
            return result

    return run


@needing_memory("Add --set chunk_size=N, with N a quarter of what each process took at once.")
def follow(team: Team) -> Any:
    torch.set_num_threads(team.threads)
    with tuned(team.device), handling_stops(signal.SIG_IGN):  # the leader needs it for one more step, and then saves
        while True:
            name, *arguments = team.receive()
            if name == "return":
                return arguments[0]
            if name == "begin":
                stepper = SharedStepper(team, *arguments)
            else:
                getattr(stepper, name)(*arguments)


def _exit_with_leader() -> None:
    os.read(0, 1)  # the pipe closes however the leader ends
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_leader, daemon=True).start()
    rank, size, threads = map(int, sys.argv[1:4])
    try:
        with reporting_losses():
            follow(Team(Place(rank, size, rank), sys.argv[4], sys.argv[5], threads))
    except ConnectionError:
        sys.exit(1)  # the leader says why
    except UserError as error:
        sys.exit(f"Error in process {rank + 1}: {error}")
