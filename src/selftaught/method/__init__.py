"""One file for each method: its settings, views, heads and loss."""

from selftaught.method.base import Group, Job, Method, Phase, Settings
from selftaught.method.distill import Distill
from selftaught.method.finetune import Finetune
from selftaught.method.multiview import Multiview
from selftaught.method.optim import Optim
from selftaught.method.simclr import SimCLR

# Those that pretrain. Fine-tuning and distillation need labels or a teacher, and have commands of their own.
METHODS: dict[str, type[Method]] = {method.name: method for method in (Multiview, SimCLR)}

__all__ = [
    "METHODS",
    "Distill",
    "Finetune",
    "Group",
    "Job",
    "Method",
    "Multiview",
    "Optim",
    "Phase",
    "Settings",
    "SimCLR",
]
