"""The papers' views, and how their ImageNet settings are scaled to another set of images."""

import math
from dataclasses import replace

from selftaught.method.base import Job
from selftaught.method.optim import USUAL, Optim
from selftaught.views import Views

INSTDISC_VIEWS = Views(area=(0.2, 1.0), jitter=1.0, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.4, grey=0.2)


def moco_views(job: Job) -> Views:
    """Return MoCo v2's augmentations. Small images are not blurred."""
    return replace(INSTDISC_VIEWS, jitter=0.8, hue=0.1, blur=0.0 if job.small else 0.5)


def simclr_views(job: Job) -> Views:
    """Return SimCLR's augmentations. Small images get half the colour distortion, and no blur."""
    s = 0.5 if job.small else 1.0  # colour strength
    return replace(
        moco_views(job), area=(0.08, 1.0), brightness=0.8 * s, contrast=0.8 * s, saturation=0.8 * s, hue=0.2 * s
    )


def byol_views(job: Job) -> Views:
    """Return BYOL's augmentations, which mostly blur the first view, and solarise only the second."""
    area = (0.2 if job.small else 0.08, 1.0)
    return replace(
        moco_views(job), area=area, saturation=0.2, blur=0.0 if job.small else 0.55, solarise=0.1, lopsided=True
    )


def muon(job: Job) -> Optim:
    """Return Muon's usual settings, with a slow backbone if its trained weights need that."""
    return replace(USUAL["muon"], backbone_rate=0.02 if job.needs_low_lr else 1.0)


def muon_for_vit(job: Job) -> Optim:
    """Return Muon at a rate for transformers, a quarter of its usual one."""
    return replace(muon(job), lr=0.01, warmup=0.1, schedule="cosine")


def stepped_sgd(lr: float, weight_decay: float) -> Optim:
    """Return the early contrastive papers' optimiser: SGD whose rate twice drops tenfold."""
    return Optim("sgd", lr, weight_decay, warmup=0.0, schedule="step", decay_all=True)


def power_of_two(about: float, least: int, most: int) -> int:
    """Return the power of two nearest to `about`, kept from `least` to `most`."""
    return max(least, min(most, 2 ** round(math.log2(max(about, 1)))))


def batch_for(job: Job, paper: int) -> int:
    """Return a batch size that gives about 300 steps an epoch, as 4,096 does on ImageNet."""
    return job.batch(power_of_two(job.images / 300, 32, paper))


def rate_for(batch: int, paper_lr: float, paper_batch: int) -> float:
    """Scale a paper's rate by the root of the batch size, as suits optimisers that normalise their steps."""
    return paper_lr * math.sqrt(batch / paper_batch)


def teacher_momentum(job: Job, batch: int, paper: float) -> float:
    """Return a momentum that averages over a fifth of an epoch, as MoCo's does, and is at most the paper's."""
    return min(paper, round(1 - 1 / max(20, job.images / batch / 5), 4))


def head_width(job: Job, paper: int) -> int:
    """Return the paper's head width, or four times the backbone's if that is less, to keep the head cheap."""
    return min(paper, 4 * job.width)


def queue_size(job: Job, paper: int) -> int:
    """Size a queue to about a sixteenth of the images. MoCo has a twentieth on ImageNet, a twelfth on CIFAR-10."""
    return min(job.images, power_of_two(job.images / 16, 128, paper))
