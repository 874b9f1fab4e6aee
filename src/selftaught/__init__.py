"""Learn from unlabelled images, see whether it helped, and get a model that loads anywhere.

Each command is a function here, of the same name and arguments. They load on first use, since torch is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from selftaught.errors import UserError

if TYPE_CHECKING:
    from selftaught.model import Model, load
    from selftaught.workflows.demo import demo
    from selftaught.workflows.embed import embed
    from selftaught.workflows.evaluate import evaluate
    from selftaught.workflows.export import export
    from selftaught.workflows.methods import methods
    from selftaught.workflows.pretrain import pretrain

__all__ = ["Model", "UserError", "demo", "embed", "evaluate", "export", "load", "methods", "pretrain"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'selftaught' has no attribute {name!r}")
    home = "model" if name in ("Model", "load") else f"workflows.{name}"
    return getattr(import_module(f"selftaught.{home}"), name)


def __dir__() -> list[str]:
    return __all__
