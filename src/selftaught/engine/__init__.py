"""The one training loop. It names no method."""

from selftaught.engine.loop import Interrupted, Outcome, train
from selftaught.engine.plan import Budget, Runtime

__all__ = ["Budget", "Interrupted", "Outcome", "Runtime", "train"]
