"""List the pretraining methods and their settings."""

from dataclasses import dataclass
from typing import Any

from selftaught.commands import command
from selftaught.commands.options import MethodsOptions
from selftaught.method import METHODS, Job, Method
from selftaught.settings import flatten


@dataclass(frozen=True)
class MethodInfo:
    """One pretraining method."""

    name: str
    summary: str
    paper: str | None
    settings: dict[str, Any]  # the defaults for 50,000 photos at 224 px; they follow the data


@dataclass(frozen=True)
class Methods:
    """The result of `methods`."""

    methods: list[MethodInfo]


@command(MethodsOptions)
def methods(options: MethodsOptions) -> Methods:
    """List the pretraining methods, each with its default settings."""
    job = Job(images=50_000, size=224, backbone="resnet18", start="random", pixel_budget=2**24)
    defaults = {m: m.defaults(job) if issubclass(m, Method) else m.defaults(None, job.images) for m in METHODS.values()}
    return Methods([MethodInfo(m.name, m.summary, m.paper, flatten(settings)) for m, settings in defaults.items()])
