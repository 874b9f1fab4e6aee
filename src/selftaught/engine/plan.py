"""Turning a budget into a number of steps, and deciding which speed-ups repay their cost."""

import importlib.util
import math
import os
import shutil
import statistics
import time
from dataclasses import dataclass, field
from typing import Literal

from selftaught.console import say
from selftaught.engine.footprint import affordable_chunk
from selftaught.engine.monitors import Monitor
from selftaught.engine.step import Stepper
from selftaught.errors import require
from selftaught.method import Trainable
from selftaught.nets.own import Pooled
from selftaught.settings import within

DEFAULT_MINUTES = 30  # the longest that a run without a budget takes
DEFAULT_STEPS = 200  # and the fewest steps it takes, time allowing
REFRESH_COST = 0.35  # of embedding every image, against an epoch of training
AROUND_SECONDS = 5  # loading torch before the clock starts, and laying out the report's map
# Seconds of training beyond which compiling repays its cost. On a CPU it would displace the quick convolutions.
COMPILE_BEYOND = {"cuda": 120}


@dataclass(frozen=True)
class Budget:
    """A budget limits training by at most one of epochs, steps and minutes. Minutes count from when it was made."""

    epochs: float | None = None
    steps: int | None = None
    minutes: float | None = None
    limit: float = DEFAULT_MINUTES  # when none of the three is given
    began: float = field(default_factory=lambda: time.perf_counter())

    def __post_init__(self) -> None:
        given = {name: value for name in ("epochs", "steps", "minutes") if (value := getattr(self, name)) is not None}
        require(len(given) < 2, f"Give only one of --{' and --'.join(given)}.")
        for name, value in given.items():
            require(0 < value < math.inf, f"--{name} must be above zero, but is {value}.")

    def seconds_left(self) -> float:
        return 60 * (self.minutes or self.limit) - (time.perf_counter() - self.began)

    def cut_to(self, seconds: float) -> "Budget":
        """Return a budget of `seconds` that starts now. Epochs or steps do not depend on the clock, and stay."""
        return Budget(self.epochs, self.steps, self.minutes and seconds / 60, limit=seconds / 60)


@dataclass(frozen=True)
class Runtime:
    """These settings say how steps are carried out. None leaves the choice to the engine."""

    precision: Literal["fp32", "bf16", "fp16"] | None = None
    compile: bool | None = None
    cuda_graph: bool | None = None
    checkpoint_seconds: float = 60.0
    chunk_size: int | None = None  # images that a process encodes at once; 0 is its whole share of the batch

    def __post_init__(self) -> None:
        within(self, 0, math.inf, "checkpoint_seconds", "chunk_size")


@dataclass(frozen=True)
class Plan:
    """A plan holds every choice that depended on a clock. The checkpoint stores it, so that resuming repeats them."""

    steps: int
    compile: bool
    seconds_per_step: float
    log_every: int  # steps; the host waits for the device only this often
    check_every: int
    chunk_size: int


def usual_steps(method: type[Trainable], steps_per_epoch: int) -> int:
    """Return the number of steps that `method` takes without a budget, if time allows."""
    return max(DEFAULT_STEPS, method.epochs * steps_per_epoch)


def make_plan(stepper: Stepper, budget: Budget, runtime: Runtime, monitor: Monitor | None) -> Plan:
    """Time a few steps, return a plan that fits `budget`, and leave `stepper` sped up as the plan says."""
    fixed = budget.steps or (budget.epochs and math.ceil(budget.epochs * stepper.steps_per_epoch))
    usual = usual_steps(type(stepper.method), stepper.steps_per_epoch)
    check_seconds = monitor.seconds if monitor else 0.0

    def lay_out(pace: float) -> tuple[int, int]:
        """Return the numbers of steps and of checks. There are 1 to 10 checks, within a twentieth of the time."""
        seconds = fixed * pace if fixed else budget.seconds_left()
        checks = max(1, min(10, int(seconds / 20 / max(check_seconds, 1e-3))))
        # The final calibration and the report cost about seven checks.
        spare = check_seconds * (checks + 7) + AROUND_SECONDS * bool(monitor)
        refresh = REFRESH_COST * pace * stepper.steps_per_epoch
        spare += refresh * stepper.method.needs_refresh(0)
        usable = 0.99 * max(seconds - spare, seconds / 2)
        affordable = max(1, int(usable / pace / (1 + REFRESH_COST * stepper.method.needs_refresh(1))))
        return int(fixed or (affordable if budget.minutes else min(usual, affordable))), checks

    chunk_size = chunk_for(stepper, runtime)
    stepper.cut_into(chunk_size)
    patience = min(5 if budget.minutes else 1, budget.seconds_left() / 100)  # only minutes need an exact pace
    pace = time_step(stepper, patience, most=max(1, int(fixed or 400) // 20))
    repays = lay_out(pace)[0] * pace > COMPILE_BEYOND.get(stepper.device.type, math.inf)
    suits = repays and not stepper.shares_norm and can_compile(stepper)  # each shared norm splits the compiled step
    compile = suits if runtime.compile is None else runtime.compile
    require(
        not compile or can_compile(stepper),
        "Cannot compile: that needs a C++ compiler, Triton on a GPU, and a method of fixed shapes. Use compile=false.",
    )
    if speed_up(stepper, compile, runtime):
        pace = time_step(stepper, patience=2, most=200)
    steps, checks = lay_out(pace)
    log_every = max(1, min(round(0.5 / pace), steps // 20, 100))
    return Plan(steps, compile, pace, log_every, log_every * math.ceil(steps / checks / log_every), chunk_size)


def chunk_for(stepper: Stepper, runtime: Runtime) -> int:
    """Return the chunk size that the user set, or else the largest that fits in memory."""
    return affordable_chunk(stepper) if runtime.chunk_size is None else runtime.chunk_size


def speed_up(stepper: Stepper, compile: bool, runtime: Runtime) -> bool:
    """Compile the step and replay it as a CUDA graph, where each is wanted and possible. Return whether either is."""
    compile = compile and runtime.compile is not False and can_compile(stepper)  # a run may resume elsewhere
    wanted = _is_built_in(stepper.method) if runtime.cuda_graph is None else runtime.cuda_graph
    whole = stepper.processes == stepper.chunks == 1
    graph = stepper.device.type == "cuda" and stepper.method.fixed_shapes and whole and wanted
    if compile:
        say("Compiling the step. This takes a minute or two, once.")
    stepper.speed_up(compile, graph, insist=bool(runtime.compile))
    return compile or stepper.graph is not None


def _is_built_in(method: Trainable) -> bool:
    """Tell whether the method and its backbone are ours. A user's may count or draw in Python, which a graph omits."""
    ours = type(method).__module__.startswith("selftaught.")
    return ours and not any(isinstance(module, Pooled) for module in method.modules())


def can_compile(stepper: Stepper) -> bool:
    """Tell whether the method has fixed shapes and this machine has the compilers that `torch.compile` needs."""
    has_triton = stepper.device.type != "cuda" or importlib.util.find_spec("triton")
    return bool(stepper.method.fixed_shapes and has_triton and shutil.which(os.environ.get("CXX", "g++")))


def time_step(stepper: Stepper, patience: float, most: int) -> float:
    """Return the median seconds of up to `most` trial steps, which stop after about `patience` seconds.

    The first is slow, as it claims memory, and counts only if no other is taken.
    """
    times: list[float] = []
    with stepper.rehearsal():
        while len(times) < most and (len(times) < 2 or sum(times[1:]) < patience):
            began = time.perf_counter()
            stepper.take(len(times), 1000).cpu()
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:] or times)
