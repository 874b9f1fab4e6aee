"""A small ray caster for whole batches: ellipsoids and boxes on a floor, before a wall, under one light."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.views.dice import Dice

SHAPES = 4
WALL = 9.0  # its distance from the camera


class Scene(NamedTuple):
    """A scene's fields are each (N, channels, side, side). The camera looks along z, with x right and y down."""

    image: Tensor  # grey
    depth: Tensor
    normals: Tensor
    edges: Tensor  # 1 where two objects meet


def render(dice: Dice, side: int) -> Scene:
    """Render a random scene for each of the dice's seeds."""
    across = (torch.arange(side, device=dice.seeds.device) + 0.5) / side - 0.5
    x, y = torch.meshgrid(across, across, indexing="xy")
    rays = torch.stack([x, y, torch.ones_like(x)]).flatten(1)  # (3, pixels); at z = 1, so a ray's length is a depth
    floor = _turn(dice, 0.3)[:, :, 1:2]  # (N, 3, 1), pointing down
    to_floor = dice.uniform(1, 1, low=0.8, high=1.6) / (floor * rays).sum(1, keepdim=True).clamp(min=1e-3)
    depth = to_floor.clamp(max=WALL)
    objects = (to_floor < WALL).long()
    normals = torch.where(to_floor < WALL, -floor, -torch.eye(3, device=x.device)[:, 2:])
    for number in range(SHAPES):
        distance, normal = _cast(dice, rays, box=number % 2 == 1)
        nearer = distance < depth
        depth = torch.where(nearer, distance, depth)
        normals = torch.where(nearer, normal, normals)
        objects = objects.masked_fill(nearer, 2 + number)

    light = F.normalize(dice.normal(3, 1) - torch.arange(3, device=x.device).clamp(max=1)[:, None])  # mostly from above
    paint = dice.uniform(1, SHAPES + 2, low=0.15).gather(2, objects)
    contrast = dice.uniform(1, SHAPES + 2, high=0.4).gather(2, objects)
    stripes = 1 + contrast * (4 * dice.normal(1, 3) @ (rays * depth)).sin()
    image = paint * stripes * (0.4 + 0.7 * (light * normals).sum(1, keepdim=True).relu())
    image, depth, normals, objects = (t.unflatten(2, (side, side)) for t in (image, depth, normals, objects.float()))
    return Scene(image.clamp(0, 1), depth, normals, (local_range(objects) > 0).float())


def local_range(x: Tensor) -> Tensor:
    """Return the largest change between each pixel and those to its right and below."""
    x = F.pad(x, (0, 1, 0, 1), mode="replicate")
    return F.max_pool2d(x, 2, 1) + F.max_pool2d(-x, 2, 1)


def _cast(dice: Dice, rays: Tensor, box: bool) -> tuple[Tensor, Tensor]:
    """Return where each ray meets one random shape (infinity if it misses), and the normal there."""
    centre = dice.uniform(1, 1, low=3, high=6) * F.pad(dice.uniform(2, 1, low=-0.35, high=0.35), (0, 0, 0, 1), value=1)
    into = _turn(dice, math.pi) / dice.uniform(3, 1, low=0.3, high=1.1)  # the frame in which it is a unit shape
    start, step = -into @ centre, into @ rays
    if box:
        entries, exits = (-step.sign() - start) / step, (step.sign() - start) / step
        distance = entries.amax(1, keepdim=True)
        hit = distance < exits.amin(1, keepdim=True)
        normal = -step.sign() * (entries == distance)
    else:
        a, b = step.square().sum(1, keepdim=True), (start * step).sum(1, keepdim=True)
        discriminant = b**2 - a * (start.square().sum(1, keepdim=True) - 1)
        distance = (-b - discriminant.relu().sqrt()) / a
        hit = discriminant > 0
        normal = start + distance * step
    normal = into.mT @ normal
    return torch.where(hit, distance, torch.inf), normal * (normal.square().sum(1, keepdim=True) + 1e-12).rsqrt()


def _turn(dice: Dice, most: float) -> Tensor:
    """Return rotations (N, 3, 3) about random axes, by Rodrigues' formula."""
    axis = F.normalize(dice.normal(3))
    angle = dice.uniform(1, 1, high=most)
    identity = torch.eye(3, device=axis.device)
    cross = torch.linalg.cross(identity[None], axis[:, None])
    return identity + angle.sin() * cross + (1 - angle.cos()) * cross @ cross
