"""Which views to make of each image, and the presets for kinds of images."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from selftaught.errors import require, unknown
from selftaught.settings import within
from selftaught.views import colour, filters, geometry
from selftaught.views.autoaugment import autoaugment
from selftaught.views.dice import Dice

DOMAINS = {
    "photo": "mirroring and strong colour change",
    "overhead": "any flip or quarter turn, mild colour change",
    "microscopy": "any flip or quarter turn, mild colour change",
    "upright": "no mirroring, large crops",
}


@dataclass(frozen=True)
class Views:
    """This recipe says how many views to make of each image, and how to augment them. Calling it makes them."""

    views: int = 2  # of each image
    view_scale: float = 1.0  # their side, as a share of the working size
    area: tuple[float, float] = (0.08, 1.0)  # share of the image that a crop covers
    local_views: int = 0  # multi-crop: further, smaller views
    local_scale: float = 96 / 224
    local_area: tuple[float, float] = (0.05, 0.14)
    flip: float = 0.5  # this and the next: probabilities
    jitter: float = 0.0
    turns: bool = False  # all eight flips and quarter turns
    rotation: float = 0.0  # largest angle, in degrees
    brightness: float = 0.0  # these three and gain: a factor of 1 plus or minus this
    contrast: float = 0.0
    saturation: float = 0.0
    gain: float = 0.0  # for each band on its own
    hue: float = 0.0  # largest shift, in turns
    noise: float = 0.0  # largest deviation
    grey: float = 0.0  # this and the rest: probabilities
    blur: float = 0.0
    solarise: float = 0.0
    sobel: float = 0.0
    cutout: float = 0.0
    autoaugment: bool = False
    plain_first: bool = False  # each image's first view is the image itself
    lopsided: bool = False  # as in BYOL: of each two views, the first takes most of the blur, the second the solarising

    def __post_init__(self) -> None:
        within(self, 1, 64, "views")
        within(self, 0, 64, "local_views")
        within(self, 0.001, 1, "view_scale", "local_scale", "area", "local_area")
        within(self, 0, 1, "flip", "jitter", "grey", "blur", "solarise", "sobel", "cutout", "noise", "gain")
        within(self, 0, 2, "brightness", "contrast", "saturation")
        within(self, 0, 0.5, "hue")
        within(self, 0, 180, "rotation")
        require(self.area[0] <= self.area[1], f"area takes the smaller share first, but is {self.area}.")

    def suited_to(self, domain: str, channels: int) -> "Views":
        """Return this recipe without the augmentations that would change the meaning of such images."""
        if domain not in DOMAINS:
            raise unknown("domain", domain, DOMAINS)
        v = self
        if domain in ("overhead", "microscopy"):
            v = replace(v, turns=True, solarise=0.0, grey=v.grey / 2, hue=v.hue / 2, saturation=v.saturation / 2)
            v = replace(v, brightness=v.brightness / 2, contrast=v.contrast / 2)
        if domain == "upright":
            v = replace(v, flip=0.0, area=(max(v.area[0], 0.4), 1.0), view_scale=max(v.view_scale, 0.75))
        if channels != 3 and v.jitter:
            v = replace(v, gain=v.saturation / 2 if channels > 1 else 0.0, noise=0.03)
            v = replace(v, saturation=0.0, hue=0.0, grey=0.0, solarise=0.0)
        return v

    def __call__(self, images: Tensor, aspect: Tensor, dice: Dice, sides: tuple[int, int]) -> list[Tensor]:
        """Return the main views as one (views * B, C, side, side) tensor, and any local views as another."""
        x = geometry.unit_range(images)
        made = []
        for count, area, side in ((self.views, self.area, sides[0]), (self.local_views, self.local_area, sides[1])):
            if count:
                rolls = dice.repeat(count)
                second = (torch.arange(count * len(x), device=x.device) // len(x)) % 2 == 1
                crops = self.move(x, aspect.repeat(count), rolls, area, side)
                made.append(self.distort(crops, rolls, second))
        if self.plain_first:
            made[0] = torch.cat([geometry.resize(x, sides[0]), made[0][len(x) :]])
        return made

    def place(self, aspect: Tensor, dice: Dice, area: tuple[float, float]) -> tuple[geometry.Boxes, Tensor]:
        """Draw each view's crop, and whether it is transposed."""
        boxes = geometry.draw_boxes(dice, aspect, area)
        boxes = boxes.flipped(dice.chance(0.5 if self.turns else self.flip), dice.chance(0.5 * self.turns))
        return boxes, dice.chance(0.5) if self.turns else torch.zeros_like(dice.seeds, dtype=torch.bool)

    def move(self, x: Tensor, aspect: Tensor, dice: Dice, area: tuple[float, float], side: int) -> Tensor:
        """Apply the geometric augmentations: crop, flip, turn and rotate."""
        boxes, transposed = self.place(aspect, dice, area)
        x = geometry.resized_crop(x, boxes, side)
        if self.turns:
            x = geometry.transpose(x, transposed)
        if self.rotation:
            x = geometry.rotate(x, dice.uniform(low=-self.rotation, high=self.rotation))
        return x

    def distort(self, x: Tensor, dice: Dice, second: Tensor | None = None) -> Tensor:
        """Apply the augmentations that change values. `second` (N,) is true for the second view of each two."""

        def chance(mean: float, in_second: bool) -> Tensor:
            if second is None or not self.lopsided:
                return dice.chance(mean)
            most = min(1.0, 2 * mean)
            return dice.chance(torch.where(second == in_second, most, 2 * mean - most))

        if self.autoaugment:
            x = autoaugment(x, dice)
        if self.jitter:
            x = self._jitter(x, dice)
        if self.grey:
            x = colour.to_grey(x, dice.chance(self.grey))
        if self.blur:
            sigma = torch.where(chance(self.blur, False), dice.uniform(low=0.1, high=2.0), 1e-3)
            x = filters.blur(x, sigma, radius=max(1, min(7, x.shape[-1] // 20)))  # past 7, the weights vanish
        if self.solarise:
            x = colour.solarise(x, chance(self.solarise, True))
        if self.sobel:
            x = filters.sobel(x, dice.chance(self.sobel))
        if self.noise:
            x = colour.add_noise(x, dice.uniform(high=self.noise), dice.normal(*x.shape[1:]))
        if self.cutout:
            holes = geometry.draw_boxes(dice, x.new_ones(len(x)), (0.05, 0.3))
            x = geometry.cutout(x, holes._replace(width=holes.width * dice.chance(self.cutout)))
        return x

    def _jitter(self, x: Tensor, dice: Dice) -> Tensor:
        on = dice.chance(self.jitter)

        def factor(strength: float, *shape: int) -> Tensor:
            drawn = dice.uniform(*shape, low=max(0, 1 - strength), high=1 + strength)
            return torch.where(on.view(-1, *[1] * len(shape)), drawn, 1)

        factors = torch.stack([factor(self.brightness), factor(self.contrast), factor(self.saturation)], dim=1)
        x = colour.jitter(x, factors, order=dice.uniform(3).argsort(1))
        if self.hue:
            x = colour.shift_hue(x, dice.uniform(low=-self.hue, high=self.hue) * on)
        if self.gain:
            x = colour.gain(x, factor(self.gain, x.shape[1]))
        return x
