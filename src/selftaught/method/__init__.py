"""One file for each method: its settings, views, heads and loss."""

from selftaught.method.base import Group, Job, Method, Phase, Settings
from selftaught.method.multiview import Multiview
from selftaught.method.optim import Optim
from selftaught.method.simclr import SimCLR

METHODS: dict[str, type[Method]] = {method.name: method for method in (Multiview, SimCLR)}

__all__ = ["METHODS", "Group", "Job", "Method", "Optim", "Phase", "Settings"]
