"""Losses against labels or a teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.losses.vectors import unit, widen


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the mean cross-entropy of the rows that have a label; -1 marks one that has none."""
    total = F.cross_entropy(widen(logits), labels, ignore_index=-1, reduction="sum", label_smoothing=smoothing)
    return total / (labels >= 0).sum().clamp(min=1)


def supervised_contrastive(z: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """SupCon: each row of `z` picks every other row of its class from all the rest. Rows alone in theirs count out."""
    z = unit(z)
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    scores = z @ z.T / temperature
    surprise = scores.masked_fill(itself, -torch.inf).logsumexp(1, keepdim=True) - scores
    partners = (labels[:, None] == labels) & (labels >= 0) & ~itself
    each = (surprise * partners).sum(1) / partners.sum(1).clamp(min=1)
    return each.sum() / partners.any(1).sum().clamp(min=1)


def soft_labels(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return the KL divergence from the teacher's softened classes, times T^2 to keep the gradient's size."""
    student, teacher = ((widen(logits) / temperature).log_softmax(1) for logits in (student, teacher))
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def feature_match(student: Tensor, teacher: Tensor) -> Tensor:
    """Return one minus the cosine. The teacher's mean is taken out, since a constant would match most of it."""
    teacher = widen(teacher)
    return 1 - (unit(student) * unit(teacher - teacher.mean(0))).sum(1).mean()
