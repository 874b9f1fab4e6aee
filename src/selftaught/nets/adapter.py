"""The layers that adapt a frozen backbone to a set of images. An export copies their source, so they use only torch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Adapter(nn.Module):
    """An adapter summarises a backbone's feature maps, and projects the summary to one unit vector for each voter.

    A summary has these parts: the backbone's output; the mean patch of each of `stages`; for each of `word_stages`,
    the best match of any patch to each of `words` cluster centres; and the mean and deviation of each of `bands`.
    `channels` are the widths of the stages, and `voters` those of the voters.
    """

    mean: Tensor
    projection: Tensor
    offset: Tensor

    def __init__(
        self,
        output: int,
        stages: list[int],
        channels: list[int],
        word_stages: list[int],
        words: int,
        bands: int,
        voters: list[int],
    ) -> None:
        super().__init__()
        self.layout = {"output": output, "stages": stages, "channels": channels, "word_stages": word_stages}
        self.layout |= {"words": words, "bands": bands, "voters": voters}
        self.stages = stages
        self.word_stages = word_stages
        self.bands = bands
        self.voters = voters
        self.parts = [output, *channels, *[words] * len(word_stages), *[2 * bands] * (bands > 0)]  # their widths
        for stage in word_stages:
            self.register_buffer(f"centre{stage}", torch.zeros(channels[stages.index(stage)]))
            self.register_buffer(f"words{stage}", torch.zeros(words, channels[stages.index(stage)]))
        self.register_buffer("mean", torch.zeros(sum(self.parts)))
        self.register_buffer("projection", torch.zeros(sum(self.parts), sum(voters)))
        self.register_buffer("offset", torch.zeros(sum(voters)))

    def summarise(self, x: Tensor, output: Tensor, maps: list[Tensor]) -> Tensor:
        """Return the summaries (B, parts) of the images `x`, from the backbone's output and the maps of `stages`."""
        patches = dict(zip(self.stages, map(patches_of, maps), strict=True))  # each (B, patches, channels)
        parts = [output, *(each.mean(1) for each in patches.values())]
        for stage in self.word_stages:
            directions = F.normalize(patches[stage] - self.get_buffer(f"centre{stage}"), dim=2)
            parts.append((directions @ self.get_buffer(f"words{stage}").T).amax(1))  # so a small spot counts
        if self.bands:  # public weights read only three mixtures of the bands
            parts += [x.mean((2, 3)), x.std((2, 3))]
        return torch.cat(parts, dim=1)

    def normalise(self, summaries: Tensor) -> Tensor:
        """Centre each part of the summaries, and scale it to unit length."""
        return _unit_parts(summaries - self.mean, self.parts)

    def forward(self, summaries: Tensor) -> Tensor:
        """Return the features (B, voters' widths), which have unit length."""
        projected = self.normalise(summaries) @ self.projection + self.offset
        return _unit_parts(projected, self.voters) / len(self.voters) ** 0.5


def patches_of(features: Tensor) -> Tensor:
    """Turn a map (B, C, H, W) into standardised patches (B, H * W, C)."""
    return F.layer_norm(features.flatten(2).transpose(1, 2), features.shape[1:2])


def _unit_parts(x: Tensor, widths: list[int]) -> Tensor:
    return torch.cat([F.normalize(part, dim=1) for part in x.split(widths, dim=1)], dim=1)


EXPORTED = Adapter, patches_of, _unit_parts
