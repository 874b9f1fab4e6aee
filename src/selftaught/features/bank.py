"""Learning from good images: which of their patches to keep, and how high a good image may score."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.files import sample_rows
from selftaught.data.pixels import Shape
from selftaught.evaluation.duplicates import join
from selftaught.model.anomaly import QUERIES, heat_of, score_of

BANK = (2**13, 2**14)  # an eighth of the patches, within these bounds
CANDIDATES = 2**17  # patches that the bank is chosen from, at most
SCREEN = 2**12  # random patches that every image is first compared with
AXES = 96  # along which the bank's patches are chosen to lie far apart
ROUNDS = 32
MOST_SUSPECTS = 0.1  # of the images
FENCE = 3  # robust standard deviations above the median, from which a score is suspect
LEAST_MARGIN = 0.25  # of the median: where scores hardly vary, a slightly higher one is no sign of a defect
RELATED = 0.6  # of the distance to the tenth neighbour
LEAST_THRESHOLD = 1e-3  # a cosine distance below this is rounding


@dataclass(frozen=True)
class Bank:
    """A bank holds patches of the good images, and the scores that those get without their own and their relatives'."""

    centre: Tensor  # (width,)
    patches: Tensor  # (size, width): unit vectors about the centre
    suspects: np.ndarray  # (N,) true for an image that is so unlike the others that none of its patches is kept
    heat: Tensor  # (N, *grid)

    @classmethod
    def fit(cls, patches: Tensor, grid: Shape, units: np.ndarray, device: torch.device) -> "Bank":
        """Learn from the `patches` (N, patches, width) of images. Those of one unit are held out together."""
        images = _Images(patches, grid, torch.from_numpy(units), device)
        # A defect's patches are rare, so a random sample holds too few of them for two bad images to excuse each other.
        sample = images.sample(np.arange(len(patches)), min(SCREEN, patches.shape[:2].numel() // 4))
        suspects = _outliers(score_of(images.held_out_heat(sample, neighbour=3)).numpy())
        suspects &= len(np.unique(units[~suspects])) > 1

        candidates = images.sample(np.flatnonzero(~suspects), CANDIDATES)
        size = int(np.clip(len(candidates) // 8, *BANK))
        kept = candidates[far_apart(images.directions(candidates), size).cpu()]
        return cls(images.centre, images.directions(kept), suspects, images.held_out_heat(kept))

    @property
    def scores(self) -> np.ndarray:
        return score_of(self.heat).numpy()

    def threshold(self, false_alarms: float) -> tuple[float, float]:
        """Return the score that at most this share of new good images should exceed, and the share to expect.

        A new image is as likely to fall at one rank among the held-out ones as at another. So too few give more alarms.
        """
        scores = np.sort(self.scores[~self.suspects])
        rank = min(len(scores), math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9))
        return max(LEAST_THRESHOLD, float(scores[rank - 1])), 1 - rank / (len(scores) + 1)


def with_relatives(patches: Tensor, grid: Shape, units: np.ndarray) -> np.ndarray:
    """Join the `units` of images that show one object, such as a part under two exposures.

    Such images agree place by place, far better than either does with its tenth neighbour.
    """
    if len(patches) <= 20:  # the tenth neighbour would say little
        return units
    coarse = min(8, grid[0]), min(8, grid[1])
    layouts = torch.stack([F.adaptive_avg_pool2d(each.float().T.unflatten(1, grid), coarse) for each in patches])
    layouts = F.normalize((layouts - layouts.mean(0)).flatten(1))
    distances = (1 - layouts @ layouts.T).fill_diagonal_(math.inf)  # (N, N)
    usual = distances.kthvalue(10).values
    first, second = (distances < RELATED * torch.minimum(usual[:, None], usual)).numpy().nonzero()
    joined = join(units, [(first, second)])
    # Images that change smoothly, as a video's frames do, form one long chain. Holding that out would leave nothing.
    in_chain = np.bincount(joined)[joined] > len(units) / 4
    return np.unique(np.where(in_chain, len(units) + units, joined), return_inverse=True)[1]


def far_apart(vectors: Tensor, count: int) -> Tensor:
    """Return the rows of up to `count` unit vectors that cover all: each round adds some of the worst covered."""
    if len(vectors) <= count:
        return torch.arange(len(vectors))
    sample = vectors[sample_rows(len(vectors), 2**13)].cpu()
    axes = torch.linalg.eigh(sample.T @ sample).eigenvectors[:, -AXES:]
    points = F.normalize(vectors @ axes.to(vectors.device))
    generator = torch.Generator().manual_seed(0)
    step = math.ceil(count / ROUNDS)
    chosen = [torch.randperm(len(points), generator=generator)[:step].to(points.device)]
    cover = points.new_full((len(points),), -1)  # each point's greatest cosine with a chosen one
    while (left := len(points) - step * len(chosen)) > len(points) - count:
        newest = points[chosen[-1]]
        cover = torch.maximum(cover, torch.cat([(part @ newest.T).amax(1) for part in points.split(2**13)]))
        cover[chosen[-1]] = math.inf
        worst = cover.topk(min(4 * step, left), largest=False).indices  # more than needed, since neighbours tie
        chosen.append(worst[torch.randperm(len(worst), generator=generator)[:step].to(worst.device)])
    return torch.cat(chosen)[:count]


class _Images:
    """The patches of the good images. A place is a patch's row among all of them."""

    def __init__(self, patches: Tensor, grid: Shape, units: Tensor, device: torch.device) -> None:
        self.patches, self.grid, self.units, self.device = patches, grid, units, device
        self.centre = torch.stack([each.float().mean(0) for each in patches]).mean(0).to(device)

    def sample(self, rows: np.ndarray, count: int) -> Tensor:
        """Return the places of about `count` random patches, as many of each of these images."""
        each = self.patches.shape[1]
        order = np.random.default_rng(0).random((len(rows), each)).argsort(1)[:, : max(1, count // len(rows))]
        return torch.from_numpy(rows[:, None] * each + order).flatten()

    def directions(self, places: Tensor) -> Tensor:
        return self._unit(self.patches.flatten(0, 1)[places])

    def held_out_heat(self, places: Tensor, neighbour: int = 1) -> Tensor:
        """Return each image's heat map against the patches at these places, less those of its own unit."""
        bank = self.directions(places)
        owners = self.units[places // self.patches.shape[1]].to(self.device)

        def cosines() -> Iterator[Tensor]:
            for patches, unit in zip(self.patches, self.units.tolist(), strict=True):
                own = -2.0 * (owners == unit)  # so that any other patch is nearer
                for part in self._unit(patches).split(QUERIES):
                    all_pairs = F.linear(part, bank, own)
                    yield (
                        all_pairs.topk(min(neighbour, len(bank))).values[:, -1] if neighbour > 1 else all_pairs.amax(1)
                    )

        return heat_of(torch.cat(list(cosines())).view(len(self.patches), -1), self.grid).cpu()

    def _unit(self, patches: Tensor) -> Tensor:
        return F.normalize(patches.to(self.device).float() - self.centre)


def _outliers(scores: np.ndarray) -> np.ndarray:
    """Tell which few scores lie far above the rest."""
    logs = np.log(scores.clip(min=LEAST_THRESHOLD))  # good images' scores have a long tail upwards
    median = np.median(logs)
    deviation = 1.4826 * np.median(np.abs(logs - median))
    highest_others = np.sort(logs)[-1 - math.floor(MOST_SUSPECTS * len(logs))]
    return logs > max(median + max(FENCE * deviation, math.log1p(LEAST_MARGIN)), highest_others)
