"""List the pretraining methods and their settings."""

from dataclasses import dataclass
from typing import Any

from selftaught.method import METHODS, Job, Method
from selftaught.settings import flatten


@dataclass(frozen=True)
class MethodInfo:
    name: str
    summary: str
    paper: str | None
    settings: dict[str, Any]  # the defaults for 50,000 photos at 224 px; they follow the data


@dataclass(frozen=True)
class Methods:
    methods: list[MethodInfo]


def methods() -> Methods:
    job = Job(images=50_000, size=224, backbone="resnet18", start="random", pixel_budget=2**24)
    defaults = {m: m.defaults(job) if issubclass(m, Method) else m.defaults(None, job.images) for m in METHODS.values()}
    return Methods([MethodInfo(m.name, m.summary, m.paper, flatten(settings)) for m, settings in defaults.items()])
