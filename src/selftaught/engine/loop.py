"""The training loop."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from selftaught.console import counted, duration, progress_bar, say, warn
from selftaught.convolution import quick_convolutions
from selftaught.data.batches import Source
from selftaught.devices import best_precision, free_to_train, seeded, tuned
from selftaught.engine.diagnosis import diagnose
from selftaught.engine.distributed import group
from selftaught.engine.distributed.stepper import SharedStepper
from selftaught.engine.monitors import Monitor, Row
from selftaught.engine.plan import Budget, Runtime, chunk_for, make_plan, speed_up, time_step
from selftaught.engine.records import Position, Records
from selftaught.engine.signals import stop_requests
from selftaught.engine.step import PEAK, Stepper
from selftaught.errors import OutOfMemory, UserError, needing_memory, require
from selftaught.method import Trainable


class Interrupted(KeyboardInterrupt):
    """Training stopped on request, and its checkpoint is saved."""


class Diverged(UserError):
    """Several steps close together were not finite, so training gave up."""


@dataclass(frozen=True)
class Outcome:
    """An outcome sums up a finished training: its length, speed, warnings and logged figures."""

    steps: int
    epochs: float
    images_per_second: float
    warnings: list[str]
    history: list[Row]
    task: Row = field(default_factory=dict)  # how well the method's own task is solved
    pictures: dict[str, list[str]] = field(default_factory=dict)  # of that task, as thumbnails


def train(
    method: Trainable,
    source: Source,
    folder: Path,
    budget: Budget,
    device: torch.device,
    seed: int = 0,
    runtime: Runtime = Runtime(),  # noqa: B008 - frozen
    monitor: Monitor | None = None,
    title: str = "Training",
    order: str | None = None,
) -> Outcome:
    """Train `method` in place, or carry on from the checkpoint in `folder`.

    `order` is a digest of the source's items in their order. A checkpoint that was made with another is refused.
    """
    stepper: Stepper | None = None
    try:
        with needing_memory(), free_to_train(), tuned(device), seeded(seed), quick_convolutions(method):
            precision = runtime.precision or best_precision(device)
            peers = group.current.get()
            if peers and method.settings.batch_size < 2 * peers.size:
                warn(f"A batch of {method.settings.batch_size} is too small for {peers.size} processes. One takes it.")
                peers = None
            if peers:
                stepper = SharedStepper(peers, method, source, seed, precision)
            else:
                stepper = Stepper(method, source, device, seed, precision)
            with closing(stepper), closing(Records(folder, stepper)) as records:
                return Loop(stepper, records, runtime, monitor).run(title, budget, order)
    except OutOfMemory as error:
        at_once = math.ceil(stepper.batch_size / stepper.processes / stepper.chunks) if stepper else 0
        smaller = max(2, at_once // 4)
        chunks = f"Add --set chunk_size={smaller}, which keeps the run. Or choose" if at_once > 3 else "Choose"
        advice = f"{chunks} a smaller --size, --batch-size or --backbone, and a new --out."
        raise OutOfMemory(f"Training on {device} ran out of memory. {advice}") from error


def seconds_per_step(method: Trainable, source: Source, device: torch.device, runtime: Runtime) -> float:
    """Time a step of `method` as `train` would begin it, before any compiling."""
    with free_to_train(), tuned(device), seeded(0), quick_convolutions(method):
        stepper = Stepper(method, source, device, 0, runtime.precision or best_precision(device))
        stepper.cut_into(chunk_for(stepper, runtime))
        return time_step(stepper, patience=0.5, most=10)


@dataclass
class Loop:
    """The loop takes a training's steps, logs and saves them, and leaves out any that are not finite."""

    stepper: Stepper
    records: Records
    runtime: Runtime
    monitor: Monitor | None
    warnings: list[str] = field(default_factory=list)
    suspect: int = 0  # up to this step, the whole state is checked after each one

    def start(self, budget: Budget, order: str | None) -> None:
        """Restore the checkpoint if there is one. Otherwise make a plan for `budget`, and save step 0."""
        if self.records.has_checkpoint():
            self.at = self.records.restore()
            require(  # a memory bank has a row for each image, and a step takes its images by their places
                self.at.order in (None, order),
                f"Images were renamed or moved since {self.records.folder} was stopped, so they now come in another "
                "order. Put them back until it is finished, or delete its checkpoint files to train it from the start.",
            )
            chunk_size = self.runtime.chunk_size
            self.stepper.cut_into(self.at.plan.chunk_size if chunk_size is None else chunk_size)
            speed_up(self.stepper, self.at.plan.compile, self.runtime)
        else:
            before = self.monitor() if self.monitor else {}
            self.at = Position(make_plan(self.stepper, budget, self.runtime, self.monitor), order)
            self.records.rewind(self.at)
            self.records.log(0, before)
            self.records.save(self.at)
        self.plan = self.at.plan

    def run(self, title: str, budget: Budget, order: str | None) -> Outcome:
        """Train to the plan's last step. On Ctrl-C or SIGTERM, save and raise `Interrupted`."""
        self.start(budget, order)
        steps, epochs = self.plan.steps, self.plan.steps / self.stepper.steps_per_epoch
        expected = duration((steps - self.at.step) * self.plan.seconds_per_step)
        resumed = f"resuming at step {self.at.step:,} of " if self.at.step else ""
        say(f"{title}: {resumed}{counted(steps, 'step')} ({counted(epochs, 'epoch')}): about {expected}.")
        if (parts := self.stepper.chunks * self.stepper.processes) > 1:
            seen = self.stepper.batch_size // parts * (self.stepper.processes if self.stepper.shares_norm else 1)
            say(f"  The loss sees the whole batch, and batch norm {seen:,} images at a time.")
        saved = time.perf_counter()
        warm = False
        with progress_bar() as bar, stop_requests() as stop:
            task = bar.add_task(title, total=steps, completed=self.at.step)
            while self.at.step < steps:
                if row := self.advance(timed=warm or self.at.step + self.plan.log_every >= steps):
                    bar.update(task, completed=self.at.step, description=f"{title}, loss {row['loss']:.3f}")
                    self.record(row)
                warm = True
                stopping = stop.is_set()
                if stopping or self.at.step == steps or time.perf_counter() - saved >= self.runtime.checkpoint_seconds:
                    self.save()
                    saved = time.perf_counter()
                if stopping:
                    break
        if stop.is_set():  # even during the last save, or the next stage would begin
            raise Interrupted(f"Saved at step {self.at.step:,} of {steps:,}. The same command carries on.")
        self.records.forget_previous()
        self.diagnose()
        if dropped := len(self.at.dropped):
            self.warnings.append(f"{dropped} of the steps gave numbers that were not finite, and were left out.")
        rate = self.at.timed_steps * self.stepper.batch_size / max(self.at.timed_seconds, 1e-9)
        return Outcome(steps, epochs, rate, self.warnings, self.records.history)

    def advance(self, timed: bool) -> Row | None:
        """Take the steps up to the next log entry, and return their mean figures if there are any."""
        end = min(self.at.step + self.plan.log_every, self.plan.steps)
        numbers = [step for step in range(self.at.step, end) if step not in self.at.dropped]
        self.at.step = end
        if not numbers:
            return None
        began = time.perf_counter()
        figures = torch.stack([self.take(step) for step in numbers]).cpu()
        if not (finite := figures.isfinite().all(1)).all():
            self.drop(numbers[finite.tolist().index(False)])
            return None
        if timed:
            self.at.timed_steps += len(numbers)
            self.at.timed_seconds += time.perf_counter() - began
        optim = self.stepper.phases[0].optim
        rate = optim.rate(end - 1, self.plan.steps) * optim.lr
        columns = zip(self.stepper.names, figures.T, strict=True)
        return {name: float(values.max() if name == PEAK else values.mean()) for name, values in columns} | {"lr": rate}

    def take(self, step: int) -> torch.Tensor:
        """Take one step and return its figures. They are NaN if a suspect step leaves state that is not finite."""
        figures = self.stepper(step, self.plan.steps)
        return figures if step >= self.suspect or self.records.is_finite() else figures * math.nan

    def save(self) -> None:
        """Save a checkpoint if the state is finite.

        A step with a finite loss can still overflow a weight or a statistic. The loop then replays, to find which did.
        """
        if self.records.is_finite():
            self.records.save(self.at)
        else:
            self.suspect = self.at.step
            self.go_back(self.at.dropped)

    def go_back(self, dropped: list[int]) -> None:
        """Return to the last checkpoint, with `dropped` as the steps to leave out."""
        self.at = replace(self.records.restore(), dropped=dropped)

    def drop(self, step: int) -> None:
        """Replay from the checkpoint without this step. That cleans all state, and costs a healthy step nothing."""
        self.go_back([*self.at.dropped, step])
        if sum(abs(earlier - step) < 20 for earlier in self.at.dropped) >= min(3, self.plan.steps):
            raise Diverged(
                f"The loss or its gradient is not finite around step {step + 1}; the checkpoint of step {self.at.step} "
                "is kept. Start again with a lower rate (--set lr=...) or with --set precision=fp32."
            )

    def record(self, row: Row) -> None:
        """Log a row of figures. When a check is due, add the monitor's figures and print them."""
        step = self.at.step
        checked = self.monitor is not None and (step % self.plan.check_every == 0 or step == self.plan.steps)
        if self.monitor and checked:
            row = row | self.monitor()
        self.records.log(step, row)
        if checked:
            shown = (f"{name} {row[name]:.3g}" for name in row if name not in ("lr", "gradient_norm", PEAK))
            say(f"  step {step:,}: {', '.join(shown)}")
            if step > self.plan.steps / 3:  # earlier, a slow start looks like a stall
                self.diagnose()

    def diagnose(self) -> None:
        """Update the run's warnings, and print them if there were none before."""
        found = diagnose(self.records.history, self.stepper.method.chance(), len(self.stepper.source))
        for warning in () if self.warnings else found:
            warn(warning)
        self.warnings = found
