"""Learn from unlabelled images, see whether it helped, and get a model that loads anywhere.

Each command is a function here, of the same name and arguments. They load on first use, since torch is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from selftaught.errors import UserError

if TYPE_CHECKING:
    from selftaught.model import Model, load
    from selftaught.workflows.cache import cache
    from selftaught.workflows.demo import demo
    from selftaught.workflows.distill import distill
    from selftaught.workflows.embed import embed
    from selftaught.workflows.evaluate import evaluate
    from selftaught.workflows.export import export
    from selftaught.workflows.finetune import finetune
    from selftaught.workflows.fit import fit
    from selftaught.workflows.inspect import inspect
    from selftaught.workflows.methods import methods
    from selftaught.workflows.predict import predict
    from selftaught.workflows.pretrain import pretrain
    from selftaught.workflows.report import report
    from selftaught.workflows.search import search
    from selftaught.workflows.studies import studies
    from selftaught.workflows.study import study
    from selftaught.workflows.suggest import suggest

__all__ = [
    "Model",
    "UserError",
    "cache",
    "demo",
    "distill",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "fit",
    "inspect",
    "load",
    "methods",
    "predict",
    "pretrain",
    "report",
    "search",
    "studies",
    "study",
    "suggest",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'selftaught' has no attribute {name!r}")
    home = "model" if name in ("Model", "load") else f"workflows.{name}"
    return getattr(import_module(f"selftaught.{home}"), name)


def __dir__() -> list[str]:
    return __all__
