"""The backbone of the unfinished runs beside this file."""

from torch import nn


def make():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
