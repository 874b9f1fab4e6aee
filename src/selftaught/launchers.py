"""This process's place among those that torchrun or SLURM started."""

import os
from typing import NamedTuple

VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))


class Place(NamedTuple):
    """A place is a process's number, from 0, among the `size` processes that train together."""

    rank: int
    size: int
    local_rank: int  # on its own machine


def launched() -> Place | None:
    """Return the place that torchrun or SLURM gave this process, or None if it is alone.

    Without MASTER_ADDR, SLURM's tasks are separate jobs, such as those of a sweep.
    """
    for names in VARIABLES:
        if all(name in os.environ for name in (*names, "MASTER_ADDR")):
            place = Place(*(int(os.environ[name]) for name in names))
            return place if place.size > 1 else None
    return None
