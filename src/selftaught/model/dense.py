"""Heads for masks and boxes on any backbone: torchvision's on a feature pyramid, and a linear one on patches."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.errors import require
from selftaught.model.network import Model
from selftaught.model.patches import patch_maps
from selftaught.model.task_nets import Options, TaskNet
from selftaught.nets.backbones import undisturbed
from selftaught.nets.pooling import average_to

WIDTH = 128


class Pyramid(nn.Module):
    """The pyramid gives a feature map at each of `strides`, from the backbone's last stage of about that size.

    A transformer's maps all have one size, and are resampled.
    """

    out_channels = WIDTH

    def __init__(self, shapes: list[tuple[int, int]], side: int, strides: tuple[int, ...]) -> None:
        from torchvision.ops import FeaturePyramidNetwork

        super().__init__()
        require(shapes[-1][1] > 1 or len(shapes) > 1, "Masks and boxes need a backbone that returns a feature map.")
        self.sides = [math.ceil(side / stride) for stride in strides]
        later_first = range(len(shapes))[::-1]
        self.stages = [min(later_first, key=lambda n: abs(math.log(shapes[n][1] / s))) for s in self.sides[:-1]] + [-1]
        self.merge = FeaturePyramidNetwork([shapes[stage][0] for stage in self.stages], WIDTH)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = (average_to(maps[stage], side) for stage, side in zip(self.stages, self.sides, strict=True))
        return list(self.merge({str(number): level for number, level in enumerate(levels)}).values())


class Locator(TaskNet):
    """A locator is a network that says what is where in an image, by masks or by boxes."""

    def find(self, x: Tensor, shape: tuple[int, int]) -> Tensor:
        """Return what is where in one image (1, C, side, side), whose file has the height and width `shape`."""
        raise NotImplementedError


class Segmenter(Locator):
    """A segmenter gives each pixel a class, with an FCN head on the pyramid's finest map."""

    kind = "segmenter"

    def __init__(self, net: Model, options: Options) -> None:
        from torchvision.models.segmentation.fcn import FCNHead

        super().__init__(net, options)
        self.pyramid = Pyramid(net.map_shapes(options.side), options.side, (4, 8, 16, 32))
        self.head = FCNHead(WIDTH, len(options.classes))

    def forward(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return the class scores (N, classes, *shape)."""
        finest = self.pyramid(self.net.maps(x))[0]  # (N, WIDTH, side / 4, side / 4)
        return F.interpolate(self.head(finest), shape, mode="bilinear")

    def find(self, x: Tensor, shape: tuple[int, int]) -> Tensor:
        """Return each pixel's class."""
        return self(x, shape)[0].argmax(0).byte()


class PatchSegmenter(Locator):
    """This segmenter is one linear layer on the patches of a few stages of a frozen backbone."""

    kind = "patch segmenter"

    def __init__(self, net: Model, options: Options) -> None:
        super().__init__(net, options)
        blank = torch.zeros(1, net.architecture.channels, options.side, options.side, device=net.device)
        with undisturbed(net):
            self.map_shape = self.patches(blank).shape[1:]
        self.head = nn.Conv2d(self.map_shape[0], len(options.classes), 1, device=net.device)

    def patches(self, x: Tensor) -> Tensor:
        """Return the stages' maps side by side (N, width, rows, columns)."""
        return torch.cat(patch_maps(self.net, x, self.options.stages), dim=1)

    def find(self, x: Tensor, shape: tuple[int, int]) -> Tensor:
        """Return each pixel's class."""
        return F.interpolate(self.head(self.patches(x)), shape, mode="bilinear")[0].argmax(0).byte()


class Detector(Locator):
    """The detector is FCOS. Its boxes are left, top, right and bottom, as shares of the image."""

    kind = "detector"
    anchors: Tensor
    OUTPUTS = ("cls_logits", "bbox_regression", "bbox_ctrness")

    def __init__(self, net: Model, options: Options) -> None:
        from torchvision.models.detection.fcos import FCOS, FCOSHead

        super().__init__(net, options)
        pyramid = Pyramid(net.map_shapes(options.side), options.side, (8, 16, 32))
        classes = len(options.classes)
        self.fcos: Any = FCOS(pyramid, classes, head=FCOSHead(WIDTH, 1, classes, num_convs=2), score_thresh=0.05)
        anchors = []
        for side in pyramid.sides:
            xy = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)  # (side * side, 2)
            anchors.append(torch.cat([xy, xy + 1], dim=1) * options.side / side)
        self.counts = [len(level) for level in anchors]
        self.register_buffer("anchors", torch.cat(anchors), persistent=False)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the head's outputs, each (N, anchors, ...)."""
        outputs = self.fcos.head(self.fcos.backbone(self.net.maps(x)))
        return [outputs[name] for name in self.OUTPUTS]

    def loss(self, outputs: list[Tensor], boxes: Tensor) -> Tensor:
        """Return FCOS's loss against `boxes` (N, M, 5). Their last number is the class, or -1 for padding."""
        real = [rows[rows[:, 4] >= 0] for rows in boxes]
        targets = [{"boxes": rows[:, :4] * self.options.side, "labels": rows[:, 4].long()} for rows in real]
        named = {name: output.float() for name, output in zip(self.OUTPUTS, outputs, strict=True)}
        losses = self.fcos.compute_loss(targets, named, [self.anchors] * len(boxes), self.counts)
        return torch.stack(list(losses.values())).sum()

    def find(self, x: Tensor, shape: tuple[int, int]) -> Tensor:
        """Return rows of x, y, width and height in pixels, the class and the confidence, best first."""
        named = {name: output.split(self.counts, dim=1) for name, output in zip(self.OUTPUTS, self(x), strict=True)}
        (found,) = self.fcos.postprocess_detections(named, [self.anchors.split(self.counts)], [x.shape[2:]])
        boxes = found["boxes"] / self.options.side
        boxes[:, 2:] -= boxes[:, :2]
        return torch.column_stack([boxes * boxes.new_tensor(shape[::-1] * 2), found["labels"], found["scores"]])
