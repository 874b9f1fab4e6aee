"""Losses, as pure functions. Each computes in at least fp32, whatever it is given."""

from selftaught.losses.contrastive import multiview_nce, nt_xent
from selftaught.losses.supervised import cross_entropy, feature_match, soft_labels

__all__ = ["cross_entropy", "feature_match", "multiview_nce", "nt_xent", "soft_labels"]
