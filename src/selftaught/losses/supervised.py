"""Losses against labels or a teacher."""

import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import unit, widen


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the mean cross-entropy of the rows that have a label; -1 marks one that has none."""
    total = F.cross_entropy(widen(logits), labels, ignore_index=-1, reduction="sum", label_smoothing=smoothing)
    return total / (labels >= 0).sum().clamp(min=1)


def soft_labels(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return the KL divergence from the teacher's softened classes, times T^2 to keep the gradient's size."""
    student, teacher = ((widen(logits) / temperature).log_softmax(1) for logits in (student, teacher))
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def feature_match(student: Tensor, teacher: Tensor) -> Tensor:
    """Return one minus the cosine. The teacher's mean is taken out, since a constant would match most of it."""
    teacher = widen(teacher)
    return 1 - (unit(student) * unit(teacher - teacher.mean(0))).sum(1).mean()
