"""What the user asked of a training command. Flags win over --set, --set over --config, and that over the defaults."""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from torch import nn

from selftaught.data.shards.remote import without_secrets
from selftaught.devices import pixel_budget
from selftaught.engine import Budget, Runtime
from selftaught.engine.distributed import group
from selftaught.errors import require
from selftaught.method import Job, Method, Settings
from selftaught.method.base import Origin
from selftaught.method.text.base import TextSettings
from selftaught.model import Model
from selftaught.nets.backbones import OWN
from selftaught.runs.options import Options, TrainingOptions
from selftaught.settings import convert, flatten, override, read_overrides

BUDGETS = ("epochs", "steps", "minutes")
ENGINE_SETTINGS = frozenset(flatten(Runtime()))
AnySettings = TypeVar("AnySettings", Settings, TextSettings)
Given = TypeVar("Given", bound=TrainingOptions, covariant=True)


@dataclass(frozen=True)
class Config(Generic[AnySettings]):
    """All the settings of one stage: the method's and the engine's."""

    settings: AnySettings
    runtime: Runtime


@dataclass(frozen=True)
class Request(Generic[Given]):
    """A command's options, completed from --set and --config, with the other settings that those two gave."""

    options: Given
    overrides: dict[str, Any]
    budget: Budget

    @staticmethod
    def read(options: Given) -> "Request[Given]":  # type: ignore[misc]
        """Read --config and --set, and start the clock of --minutes."""
        overrides = read_overrides(options.config, options.set)
        if any(getattr(options, name) is not None for name in BUDGETS):
            overrides = {key: value for key, value in overrides.items() if key not in BUDGETS}
        if precision := getattr(options, "precision", None):
            overrides["precision"] = precision
        values = {}
        for option in (option for option in options.declared() if option.help.setting):
            from_settings = overrides.pop(option.name, None)
            value = from_settings if (given := getattr(options, option.name)) is None else given
            is_object = isinstance(value, type | nn.Module)  # the user's own method or backbone
            values[option.name] = value if is_object else convert(option.name, _as_text(value), option.text_type | None)
        if values.get("weights"):
            values["weights"] = os.path.expanduser(values["weights"])  # noqa: PTH111 - a Path would drop ./ from ./public
        options = replace(options, **values)
        return Request(options, overrides, Budget(options.epochs, options.steps, options.minutes))

    @property
    def seed(self) -> int:
        return getattr(self.options, "seed", None) or 0

    @property
    def tile(self) -> int | None:
        return getattr(self.options, "tile", None)

    @property
    def bands(self) -> tuple[int, ...] | None:
        if (text := getattr(self.options, "bands", None)) is None:
            return None
        listed = re.fullmatch(r" *[1-9]\d*( *, *[1-9]\d*)* *", text)
        require(listed, f"--bands takes numbers from 1 with commas between, such as 4,3,2, but got {text!r}.")
        return tuple(map(int, text.split(",")))

    def identity(self) -> dict[str, Any]:
        """Return what must match for a command to resume a run. The engine's and later stages' settings may change."""
        names = [option.name for option in self.options.declared() if option.help.setting]
        flags = {name: _as_text(getattr(self.options, name)) for name in names}
        fixed = [key for key in self.overrides if key not in ENGINE_SETTINGS and "." not in key]
        return flags | {"seed": self.seed} | {key: str(self.overrides[key]).lower() for key in fixed}

    def digest(self) -> str:
        """Return a digest of the settings of later stages, which are written STAGE.KEY."""
        later = sorted((key, str(value).lower()) for key, value in self.overrides.items() if "." in key)
        return hashlib.sha256(repr(later).encode()).hexdigest()[:8]

    def for_stage(self, prefix: str) -> Self:
        """Return the request for one stage of a longer route: the settings written PREFIX.KEY, or without a prefix."""
        engine = {key: value for key, value in self.overrides.items() if key in ENGINE_SETTINGS}
        own = {key.rpartition(".")[2]: v for key, v in self.overrides.items() if key.rpartition(".")[0] == prefix}
        batch_size = (
            convert("batch_size", own.pop("batch_size", None), int | None) if prefix else self.options.batch_size
        )
        return replace(self, options=replace(self.options, batch_size=batch_size), overrides=engine | own)

    def check(self, method: type[Method]) -> None:
        """Catch a mistyped setting before any long work."""
        self._config(method, Job(1000, 32, "tiny", "random", 2**21, domain=self.options.domain or "photo"))

    def configure(self, method: type[Method], model: Model, images: int, origin: Origin) -> Config[Settings]:
        """Return the method's defaults for training `model` on so many images, under the user's settings."""
        job = Job(
            images=images,
            size=model.preprocessing.size,
            backbone=model.architecture.name,
            start=origin,
            pixel_budget=pixel_budget(model.device),
            batch_size=self.options.batch_size,
            width=model.width,
            channels=model.architecture.channels,
            processes=group.size(),
            domain=model.domain,
        )
        return self._config(method, job)

    def apply(self, defaults: AnySettings) -> Config[AnySettings]:
        """Return these defaults under the user's settings."""
        optim = defaults.optim.switched_to(str(self.overrides.get("optimizer")).lower())
        return override(Config(replace(defaults, optim=optim), Runtime()), self.overrides)

    def _config(self, method: type[Method], job: Job) -> Config[Settings]:
        defaults = method.defaults(job)
        return self.apply(replace(defaults, augment=defaults.augment.suited_to(job.domain, job.channels)))


def command_line(options: Options) -> str:
    """Return the shell command that does what a call with these options does. It holds no password of a URL."""
    words = ["selftaught", options.command()]
    for option in options.declared():
        value = getattr(options, option.name)
        if isinstance(value, Mapping):
            value = [f"{key}={_as_text(member)}" for key, member in value.items()]
        for member in (value or ()) if option.help.repeated else () if value is None else [value]:
            text = f"{member:g}" if isinstance(member, float) and member.is_integer() else str(_as_text(member))
            if text.startswith("-") and option.annotation != str | None:  # a path, which would read as a flag
                text = f"./{text}"
            words += [without_secrets(text)] if option.help.positional else [option.flag, text]
    return shlex.join(words)


def _as_text(value: Any) -> Any:
    if isinstance(value, type):  # a user's own method
        return getattr(value, "name", value.__name__)
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return OWN if isinstance(value, nn.Module) else value
