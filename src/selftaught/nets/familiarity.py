"""The layer that tells whether an image is like those that a model was fitted on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NEIGHBOURS = 5


class Familiarity(nn.Module):
    """An image is unfamiliar if its mean cosine distance to its nearest neighbours in `bank` is above `limit`."""

    bank: Tensor
    limit: Tensor

    def __init__(self, images: int, width: int) -> None:
        super().__init__()
        self.register_buffer("bank", torch.zeros(images, width))
        self.register_buffer("limit", torch.zeros(()))

    def distances(self, features: Tensor, skip: int = 0) -> Tensor:
        """Return the distance (B,) of each image. One that is itself in the bank must `skip` its nearest neighbour."""
        cosines = F.normalize(features) @ self.bank.T  # (B, images)
        count = min(NEIGHBOURS, len(self.bank) - 1)
        return 1 - cosines.topk(skip + count).values[:, skip:].mean(1)

    def forward(self, features: Tensor) -> Tensor:
        return self.distances(features) > self.limit
