"""The kinds of change that an adapted encoder may learn to ignore, and the test of which ones leave labels alone."""

from collections.abc import Collection
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from selftaught.errors import unknown
from selftaught.features.ridge import Ridge, class_weights
from selftaught.views import Dice, Views, resize

SLIGHT = Views(views=1, area=(0.8, 1.0), flip=0.0)
# Each kind comes with a slight crop, which alone is all that is assumed of images without labels.
CHANGES = {
    "shift": SLIGHT,
    "crop": replace(SLIGHT, area=(0.35, 0.9)),
    "mirror": replace(SLIGHT, flip=1.0),
    "turn": replace(SLIGHT, turns=True),
    "colour": replace(SLIGHT, jitter=1.0, brightness=0.2, contrast=0.2, saturation=0.1, hue=0.02),
}
TESTED = ("crop", "mirror", "turn", "colour")
OF_DOMAIN = {
    "photo": ("crop", "mirror", "colour"),
    "overhead": TESTED,
    "microscopy": TESTED,
    "upright": ("shift", "colour"),
}
TOLERANCE = 0.25  # the share of its lead over chance that a probe may lose to a change


def changes_of(domain: str | None) -> tuple[str, ...]:
    """Return the kinds of change that `--domain` allows. Without one, any change but a shift could erase a class."""
    if not domain:
        return ("shift",)
    if domain not in OF_DOMAIN:
        raise unknown("domain", domain, OF_DOMAIN)
    return OF_DOMAIN[domain]


def domain_of(changes: Collection[str]) -> str:
    """Return the domain whose views later training may use, given the changes that were found harmless."""
    return "upright" if "mirror" not in changes else "overhead" if "turn" in changes else "photo"


def change(x: Tensor, kind: str) -> Tensor:
    """Change each image of (B, C, H, W) in this way. The draw follows from its pixels, so it can be cached."""
    dice = Dice((255 * x).round().long().sum((1, 2, 3)))
    views = CHANGES[kind].suited_to("photo", x.shape[1])
    if views.turns and x.shape[2] != x.shape[3]:  # a quarter turn would not fit the shape
        x, views = x.flip(2), replace(views, turns=False, flip=0.5)
    side = max(x.shape[2:])
    (changed,) = views(resize(x, side), x.new_ones(len(x)), dice, (side, side))
    return changed


def harmless(features: Tensor, changed: dict[str, Tensor], targets: Tensor) -> tuple[str, ...]:
    """Return the kinds of change after which a probe still knows the class of an image that it has not learned from.

    `features` (N, width) are those of labelled images, and `changed` has them after each kind of change.
    """
    mean = features.mean(0)
    weights = class_weights(targets)
    probe = Ridge(F.normalize(features - mean), F.one_hot(targets).float(), weights)

    def lead(x: Tensor) -> float:
        hits = probe.left_out(F.normalize(x - mean)).argmax(1) == targets
        return float((hits * weights).mean()) - 1 / len(targets.unique())

    least = (1 - TOLERANCE) * lead(features)
    return tuple(kind for kind, x in changed.items() if 0 < least <= lead(x))
