"""What the user asked of a training command: flags, then --set, then --config, then defaults."""

import hashlib
import math
import re
import shlex
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from selftaught.devices import pixel_budget
from selftaught.engine import Budget, Runtime
from selftaught.engine.distributed import group
from selftaught.errors import require
from selftaught.method import Job, Method, Settings
from selftaught.method.base import Origin
from selftaught.method.text.base import TextSettings
from selftaught.model import Model
from selftaught.model.registry import check_size
from selftaught.nets.backbones import OWN
from selftaught.settings import convert, flatten, override, read_overrides, within
from selftaught.workflows.runs import Run

BUDGETS = ("epochs", "steps", "minutes")
S = TypeVar("S", Settings, TextSettings)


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
    domain: str | None = None
    tile: int | None = None
    bands: str | None = None
    seed: int = 0
    labels_per_class: int | None = None
    label_fraction: float | None = None

    def __post_init__(self) -> None:
        within(self, 0, 2**32, "seed")
        within(self, 2, math.inf, "batch_size")
        check_size(self.size)
        per_class, fraction = self.labels_per_class, self.label_fraction
        require(per_class is None or fraction is None, "Give only one of --labels-per-class and --label-fraction.")
        require(per_class is None or per_class > 0, f"--labels-per-class must be at least 1, but is {per_class}.")
        require(fraction is None or 0 < fraction <= 1, f"--label-fraction must be above 0 and at most 1: {fraction}.")
        listed = self.bands is None or re.fullmatch(r" *[1-9]\d*( *, *[1-9]\d*)* *", self.bands)
        require(listed, f"--bands takes numbers from 1 with commas between, such as 4,3,2, but got {self.bands!r}.")

    @property
    def band_numbers(self) -> tuple[int, ...] | None:
        return tuple(map(int, self.bands.split(","))) if self.bands else None


@dataclass(frozen=True)
class Config(Generic[S]):
    settings: S
    runtime: Runtime

    def kept_by(self, run: Run) -> "Config[S]":
        """As the run began. A newer setting takes its declared default, which leaves the method as it was."""
        declared = {item.name: item.default for item in fields(self.settings) if item.default is not MISSING}
        return override(self, declared | run.choose("settings", lambda: flatten(self.settings)))


@dataclass(frozen=True)
class Request:
    flags: Flags
    overrides: dict[str, Any]  # of the method's and the engine's settings
    budget: Budget

    @classmethod
    def read(cls, arguments: dict[str, Any]) -> "Request":
        """From a command's arguments, where None is a flag that the user left out."""
        kinds = typing.get_type_hints(Flags)
        given = {name: _as_text(value) for name, value in arguments.items() if name in kinds}
        values = read_overrides(arguments["config"], arguments["set"])
        if any(given.get(name) is not None for name in BUDGETS):
            values = {key: value for key, value in values.items() if key not in BUDGETS}
        values |= {name: value for name, value in given.items() if value is not None}
        flags = Flags(
            **{name: convert(name, _as_text(values.pop(name)), kinds[name]) for name in given if name in values}
        )
        return cls(flags, values, Budget(flags.epochs, flags.steps, flags.minutes))

    def identity(self) -> dict[str, Any]:
        """What must match for a command to resume a run. The engine's settings may change, and later stages' too."""
        fixed = {
            key: value for key, value in self.overrides.items() if key not in flatten(Runtime()) and "." not in key
        }
        return flatten(self.flags) | {key: str(value).lower() for key, value in fixed.items()}

    def digest(self) -> str:
        """Of the settings for later stages."""
        later = sorted((key, str(value).lower()) for key, value in self.overrides.items() if "." in key)
        return hashlib.sha256(repr(later).encode()).hexdigest()[:8]

    def check(self, method: type[Method]) -> None:
        """Catch a mistyped setting before any long work."""
        self._config(method, Job(1000, 32, "tiny", "random", 2**21, domain=self.flags.domain or "photo"))

    def configure(
        self, method: type[Method], model: Model, images: int, start: Origin, device: torch.device, run: Run | None
    ) -> Config[Settings]:
        """The method's defaults for this job, suited to the domain, under the user's settings. `run` keeps them."""
        size, name, channels = model.preprocessing.size, model.architecture.name, model.architecture.channels
        job = Job(
            images, size, name, start, pixel_budget(device), self.flags.batch_size, model.width, channels, group.size()
        )
        config = self._config(method, replace(job, domain=model.domain))
        return config.kept_by(run) if run else config

    def part(self, prefix: str) -> "Request":
        """For one stage of a longer route: the settings written PREFIX.KEY, or those without a prefix."""
        shared = {key: value for key, value in self.overrides.items() if key in flatten(Runtime())}
        own = {
            key.rpartition(".")[2]: value for key, value in self.overrides.items() if key.rpartition(".")[0] == prefix
        }
        batch_size = convert("batch_size", own.pop("batch_size", None), int | None) if prefix else self.flags.batch_size
        return Request(replace(self.flags, batch_size=batch_size), shared | own, self.budget)

    def _config(self, method: type[Method], job: Job) -> Config[Settings]:
        settings = method.defaults(job)
        return self.apply(replace(settings, augment=settings.augment.suited_to(job.domain, job.channels)))

    def apply(self, settings: S) -> Config[S]:
        optim = settings.optim.switched_to(str(self.overrides.get("optimizer")).lower())
        return override(Config(replace(settings, optim=optim), Runtime()), self.overrides)


def command_line(name: str, arguments: dict[str, Any]) -> str:
    """The shell command that does what this call does."""
    words = ["selftaught", name]
    for key, value in arguments.items():
        if key in ("set", "vary") and value:
            settings = [f"{k}={_as_text(v)}" for k, v in value.items()] if isinstance(value, Mapping) else value
            words += [word for setting in settings for word in (f"--{key}", setting)]
        elif key not in ("set", "vary") and value is not None:
            text = f"{value:g}" if isinstance(value, float) and value == round(value) else str(_as_text(value))
            text = f"./{text}" if text.startswith("-") else text
            words += [text] if key in ("name", "model", "images") else [f"--{key.replace('_', '-')}", text]
    return shlex.join(words)


def _as_text(value: Any) -> Any:
    if isinstance(value, type):  # a user's own method
        return getattr(value, "name", value.__name__)
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return OWN if isinstance(value, nn.Module) else value
