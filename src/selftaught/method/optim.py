"""What a method asks of the optimiser. The engine carries it out."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from selftaught.method.limits import Between, Limited, NonNegative


@dataclass(frozen=True)
class Optim(Limited):
    """These settings describe an optimiser and the schedule of its learning rate."""

    optimizer: Literal["sgd", "adamw", "lars", "muon"]
    lr: NonNegative
    weight_decay: NonNegative  # of matrices and kernels; biases and norms get none, unless `decay_all`
    momentum: Annotated[float, Between(0, 0.9999)] = 0.9
    vector_lr: NonNegative = 2e-3  # Muon leaves biases, norms and embeddings to AdamW, at this rate
    backbone_rate: NonNegative = 1.0  # the backbone's rate, as a share of the heads'
    warmup: Annotated[float, Between(0, 0.9999)] = 0.05  # share of the run
    schedule: Literal["linear", "cosine", "constant", "step"] = "cosine"
    decay_all: bool = False
    beta2: Annotated[float, Between(0, 0.9999)] = 0.999  # AdamW's
    clip: NonNegative = 0.0  # the largest norm of each tensor's gradient; 0 is no limit
    backbone_start: Annotated[float, Between(0, 0.9999)] = 0.0  # share of the run in which only the heads learn

    def switched_to(self, optimizer: str) -> "Optim":
        """Return the usual settings of another optimiser on this schedule, since rates do not carry over."""
        if optimizer == self.optimizer or optimizer not in USUAL:
            return self
        usual = USUAL[optimizer]
        warmup = self.warmup or usual.warmup
        return replace(usual, backbone_rate=self.backbone_rate, warmup=warmup, schedule=self.schedule)

    def rate(self, step: int, steps: int) -> float:
        """Return the share of the full rate at `step`, counted from zero. No step is wasted on a rate of zero."""
        warm = math.ceil(self.warmup * steps)
        if step < warm:
            return (step + 1) / warm
        done = (step - warm) / (steps - warm)
        if self.schedule == "step":
            return 0.1 ** ((done >= 0.6) + (done >= 0.8))
        return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[self.schedule]


USUAL = {
    "sgd": Optim("sgd", lr=0.06, weight_decay=5e-4),
    "adamw": Optim("adamw", lr=1e-3, weight_decay=0.05),
    "lars": Optim("lars", lr=1.0, weight_decay=1e-6),
    "muon": Optim("muon", lr=0.04, weight_decay=0.1, momentum=0.8, schedule="linear"),
}
