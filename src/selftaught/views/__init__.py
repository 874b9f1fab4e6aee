"""Augmentations as functions of whole batches (N, C, H, W) from 0 to 1, with one parameter for each image."""

from selftaught.views.dice import Dice
from selftaught.views.geometry import resize, unit_range
from selftaught.views.recipe import DOMAINS, Views

__all__ = ["DOMAINS", "Dice", "Views", "resize", "unit_range"]
