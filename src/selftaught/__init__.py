"""Learn from unlabelled images, see whether it helped, and get a model that loads anywhere.

Each command is a function here, of the same name and arguments. They load on first use, since torch is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from selftaught.errors import UserError

if TYPE_CHECKING:
    from selftaught.classifier import Classifier
    from selftaught.commands.adapt import adapt
    from selftaught.commands.cache import cache
    from selftaught.commands.demo import demo
    from selftaught.commands.distill import distill
    from selftaught.commands.embed import embed
    from selftaught.commands.evaluate import evaluate
    from selftaught.commands.export import export
    from selftaught.commands.finetune import finetune
    from selftaught.commands.fit import fit
    from selftaught.commands.inspect import inspect
    from selftaught.commands.label import label
    from selftaught.commands.methods import methods
    from selftaught.commands.predict import predict
    from selftaught.commands.pretrain import pretrain
    from selftaught.commands.report import report
    from selftaught.commands.search import search
    from selftaught.commands.studies import studies
    from selftaught.commands.study import study
    from selftaught.commands.suggest import suggest
    from selftaught.model import Model, load

__all__ = [
    "Classifier",
    "Model",
    "UserError",
    "adapt",
    "cache",
    "demo",
    "distill",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "fit",
    "inspect",
    "label",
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
    home = {"Classifier": "classifier", "Model": "model", "load": "model"}.get(name, f"commands.{name}")
    return getattr(import_module(f"selftaught.{home}"), name)


def __dir__() -> list[str]:
    return __all__
