"""What the user asked of a training command: flags, then --set, then --config, then defaults."""

import math
import typing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from selftaught.devices import room
from selftaught.engine import Budget, Runtime
from selftaught.errors import require, unknown
from selftaught.method import Job, Method, Settings
from selftaught.model import Model
from selftaught.settings import Overrides, convert, flatten, override, read_overrides, within
from selftaught.views import DOMAINS
from selftaught.workflows.runs import Run

BUDGETS = ("epochs", "steps", "minutes")


@dataclass(frozen=True)
class Flags:
    method: str | None = None
    backbone: str | None = None
    weights: str | None = None
    size: int | None = None
    batch_size: int | None = None
    epochs: float | None = None
    steps: int | None = None
    minutes: float | None = None
    domain: str = "photo"
    seed: int = 0

    def __post_init__(self) -> None:
        within(self, 0, 2**32, "seed")
        within(self, 2, math.inf, *["batch_size"] * (self.batch_size is not None))
        require(self.size is None or 8 <= self.size <= 2048, f"--size must be from 8 to 2048, but is {self.size}.")
        if self.domain not in DOMAINS:
            raise unknown("domain", self.domain, DOMAINS)


@dataclass(frozen=True)
class Config:
    settings: Settings
    runtime: Runtime


@dataclass(frozen=True)
class Request:
    flags: Flags
    overrides: dict[str, Any]  # of the method's and the engine's settings
    budget: Budget

    @classmethod
    def read(cls, config: str | Path | None, overrides: Overrides | None, **given: Any) -> "Request":
        """`given` has each flag that the command takes, and None where the user left it out."""
        values = read_overrides(config, overrides)
        if any(given.get(name) is not None for name in BUDGETS):
            values = {key: value for key, value in values.items() if key not in BUDGETS}
        values |= {name: value for name, value in given.items() if value is not None}
        kinds = typing.get_type_hints(Flags)
        flags = Flags(**{name: convert(name, values.pop(name), kinds[name]) for name in given if name in values})
        return cls(flags, values, Budget(flags.epochs, flags.steps, flags.minutes))

    def identity(self) -> dict[str, Any]:
        """What must match for a command to resume a run."""
        return flatten(self.flags) | {key: str(value).lower() for key, value in self.overrides.items()}

    def check(self, method: type[Method]) -> None:
        """Catch a mistyped setting before any long work."""
        self._config(method, Job(1000, 32, "tiny", False, 2**21), channels=3)

    def configure(
        self, run: Run, method: type[Method], model: Model, images: int, pretrained: bool, device: torch.device
    ) -> Config:
        """The method's defaults for this job, suited to the domain, under the user's settings."""
        size, name = model.preprocessing.size, model.architecture.name
        job = Job(images, size, name, pretrained, room(device), self.flags.batch_size)
        config = self._config(method, job, model.architecture.channels)
        return override(config, run.choose(f"{method.name} settings", lambda: flatten(config)))

    def _config(self, method: type[Method], job: Job, channels: int) -> Config:
        settings = method.defaults(job)
        augment = settings.augment.suited_to(self.flags.domain, channels)
        optim = settings.optim.switched_to(str(self.overrides.get("optimizer")).lower())
        return override(Config(replace(settings, augment=augment, optim=optim), Runtime()), self.overrides)
