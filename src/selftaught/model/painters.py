"""Networks that turn a picture into a picture: a backbone with a decoder. `predict` applies them at any size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.model.network import Model
from selftaught.model.task_nets import Options, TaskNet
from selftaught.nets.decoders import Decoder
from selftaught.nets.pooling import average_to
from selftaught.views import lab


def scaled(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resize images (N, C, H, W) to `shape`, bicubically and with antialiasing."""
    return F.interpolate(x, shape, mode="bicubic", antialias=True)


class Painter(TaskNet):
    """A painter is a network that turns a picture into a picture."""

    @property
    def square(self) -> tuple[int, int]:
        """This is the height and width that it was trained at."""
        return self.options.side, self.options.side

    def paint(self, x: Tensor, holes: Tensor) -> Tensor:
        """Return the result for images (N, C, H, W) of any size. Only a filler reads the `holes` (N, 1, H, W)."""
        raise NotImplementedError


class Colouriser(Painter):
    """A colouriser predicts an image's colours from its lightness."""

    kind = "colouriser"
    bins: Tensor
    prior: Tensor

    def __init__(self, net: Model, options: Options) -> None:
        super().__init__(net, options)
        self.register_buffer("bins", lab.colour_bins())
        self.register_buffer("prior", torch.full((len(self.bins),), 1 / len(self.bins)))  # how common each bin is
        outputs = len(self.bins) if options.bins else 2
        self.decoder = Decoder(net.map_shapes(options.side)[-1:], outputs, math.ceil(options.side / 4), shuffle=1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the scores of the colour bins, or else Lab's ab / 110, at a quarter of the side."""
        return self.decoder(self.net.maps(lab.without_colour(x))[-1:])

    def weights(self) -> Tensor:
        """Return each bin's weight in the loss. Rare colours weigh more, or the network would settle for grey."""
        weights = 1 / (self.prior + 1 / len(self.prior))
        return weights / (weights * self.prior).sum()

    def paint(self, x: Tensor, holes: Tensor) -> Tensor:
        output = self(scaled(x, self.square).clamp(0, 1))
        if self.options.bins:  # the paper's annealed mean; or the mean under the colours' true frequencies
            logits = output / 0.38 if self.options.vivid else output - self.weights().log()[:, None, None]
            output = torch.einsum("nqhw,qc->nchw", logits.softmax(1), self.bins / 110)
        return lab.to_rgb(torch.cat([lab.to_lab(x)[:, :1], 110 * scaled(output, x.shape[2:])], dim=1))


class Filler(Painter):
    """A filler paints the holes in an image from what surrounds them."""

    kind = "filler"

    def __init__(self, net: Model, options: Options) -> None:
        super().__init__(net, options)
        self.decoder = Decoder(net.map_shapes(options.side)[-1:], net.architecture.channels, options.side)

    def forward(self, x: Tensor, holes: Tensor) -> Tensor:
        maps = self.net.maps(torch.where(holes, self.net.mean, x))
        return self.decoder(maps[-1:]) * self.net.std + self.net.mean  # (N, C, side, side)

    def paint(self, x: Tensor, holes: Tensor) -> Tensor:
        small = scaled(torch.where(holes, self.net.mean, x), self.square)  # so that nothing in a hole leaks out of it
        filling = self(small, average_to(holes.float(), self.options.side) > 0)
        return torch.where(holes, scaled(filling, x.shape[2:]).clamp(0, 1), x)


class Enlarger(Painter):
    """An enlarger makes an image `options.factor` times as wide and high."""

    kind = "enlarger"

    def __init__(self, net: Model, options: Options) -> None:
        super().__init__(net, options)
        self.decoder = Decoder(net.map_shapes(options.side), net.architecture.channels, options.side)
        for weight in self.decoder.last.parameters():
            nn.init.zeros_(weight)  # it starts as bicubic

    def forward(self, blurry: Tensor) -> Tensor:
        """Add the detail that a bicubic enlargement lacks."""
        return blurry + self.decoder(self.net.maps(blurry)) * self.net.std / 4

    def paint(self, x: Tensor, holes: Tensor) -> Tensor:
        """Enlarge in overlapping tiles of the size that it was trained at, each fading towards its rim."""
        side, factor = self.options.side, self.options.factor
        blurry = scaled(x, (factor * x.shape[2], factor * x.shape[3])).clamp(0, 1)
        height, width = blurry.shape[2:]
        stride = factor * max(1, side * 3 // 4 // factor)
        right, below = (max(side - length, (side - length) % stride) for length in (width, height))
        blurry = F.pad(blurry, (0, right, 0, below), mode="replicate")
        ramp = torch.hann_window(side + 2, periodic=False, device=x.device)[1:-1]
        total, weight = torch.zeros_like(blurry), torch.zeros_like(blurry[:1, :1])
        for top in range(0, blurry.shape[2] - side + 1, stride):
            row = blurry[:, :, top : top + side].unfold(3, side, stride).movedim(3, 0)  # (tiles, N, C, side, side)
            parts = row.flatten(0, 1).split(self.net.batch_size())
            for number, tile in enumerate(torch.cat([self(part) for part in parts]).view(row.shape)):
                place = ..., slice(top, top + side), slice(number * stride, number * stride + side)
                total[place] += tile * ramp[:, None] * ramp
                weight[place] += ramp[:, None] * ramp
        return total.div_(weight)[:, :, :height, :width].clamp_(0, 1)
