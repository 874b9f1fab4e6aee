"""Losses, as pure functions. Each computes in at least fp32, whatever it is given."""

from selftaught.losses.contrastive import multiview_nce, nt_xent

__all__ = ["multiview_nce", "nt_xent"]
