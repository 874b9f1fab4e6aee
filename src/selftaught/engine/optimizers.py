"""SGD, AdamW, LARS and Muon.

Their state is buffers and their rate a tensor, so one code path is saved with the model, runs on every device and
replays inside a CUDA graph.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from selftaught.method import Group, Optim


class Rule(nn.Module):
    """A rule updates a list of weights from their gradients, and keeps its state in buffers."""

    def __init__(self, weights: list[nn.Parameter], optim: Optim) -> None:
        super().__init__()
        self.weights: list[Tensor] = list(weights)  # a plain list: they are saved with the method
        self.optim = optim
        self.velocity = self.zeros("velocity")

    def zeros(self, name: str) -> list[Tensor]:
        """Register and return a buffer of zeros for each weight."""
        state = [torch.zeros_like(weight) for weight in self.weights]
        for number, tensor in enumerate(state):
            self.register_buffer(f"{name}{number}", tensor)
        return state

    def update(self, gradients: list[Tensor], lr: Tensor) -> None:
        """Take one step at the rate `lr`. This may overwrite `gradients`."""
        raise NotImplementedError


class SGD(Rule):
    """SGD follows the gradient with momentum, and adds the weight decay to the gradient."""

    def update(self, gradients: list[Tensor], lr: Tensor) -> None:
        if self.optim.weight_decay:
            torch._foreach_add_(gradients, self.weights, alpha=self.optim.weight_decay)
        self.rescale(gradients)
        torch._foreach_mul_(self.velocity, self.optim.momentum)
        torch._foreach_add_(self.velocity, gradients)
        torch._foreach_sub_(self.weights, torch._foreach_mul(self.velocity, lr))

    def rescale(self, gradients: list[Tensor]) -> None:
        """Change the gradients in place before they join the momentum. Plain SGD leaves them."""


class LARS(SGD):
    """LARS is SGD whose step for each layer is in proportion to the layer's norm."""

    trust = 0.001

    def rescale(self, gradients: list[Tensor]) -> None:
        weight, gradient = (torch.stack(torch._foreach_norm(tensors)) for tensors in (self.weights, gradients))
        ratio = torch.where((weight > 0) & (gradient > 0), self.trust * weight / gradient, 1)
        torch._foreach_mul_(gradients, ratio.unbind())


class AdamW(Rule):
    """AdamW divides each step by the gradient's running magnitude, and decays the weights separately."""

    steps: Tensor

    def __init__(self, weights: list[nn.Parameter], optim: Optim) -> None:
        super().__init__(weights, optim)
        self.square = self.zeros("square")
        self.register_buffer("steps", torch.zeros((), device=weights[0].device))

    def update(self, gradients: list[Tensor], lr: Tensor) -> None:
        self.steps += 1
        torch._foreach_lerp_(self.velocity, gradients, 1 - self.optim.momentum)
        torch._foreach_mul_(self.square, self.optim.beta2)
        torch._foreach_addcmul_(self.square, gradients, gradients, 1 - self.optim.beta2)
        divisors = torch._foreach_sqrt(self.square)
        torch._foreach_div_(divisors, (1 - self.optim.beta2**self.steps).sqrt())
        torch._foreach_add_(divisors, 1e-8)
        torch._foreach_div_(divisors, lr / (1 - self.optim.momentum**self.steps))
        if self.optim.weight_decay:
            torch._foreach_mul_(self.weights, 1 - lr * self.optim.weight_decay)
        torch._foreach_addcdiv_(self.weights, self.velocity, divisors, -1)


class Muon(Rule):
    """Muon uses Nesterov momentum, and makes each matrix's update nearly orthogonal."""

    def __init__(self, weights: list[nn.Parameter], optim: Optim, bf16: bool) -> None:
        super().__init__(weights, optim)
        self.bf16 = bf16

    def update(self, gradients: list[Tensor], lr: Tensor) -> None:
        torch._foreach_lerp_(self.velocity, gradients, 1 - self.optim.momentum)
        torch._foreach_lerp_(gradients, self.velocity, self.optim.momentum)
        torch._foreach_mul_(self.weights, 1 - lr * self.optim.weight_decay)
        alike = defaultdict(list)
        for weight, gradient in zip(self.weights, gradients, strict=True):
            alike[weight.shape].append((weight.movedim(1, -1), gradient.movedim(1, -1).flatten(1)))  # channels-last
        for pairs in alike.values():
            updates = torch.stack([gradient for _, gradient in pairs])
            rows, columns = updates.shape[1:]
            step = -lr * max(1, rows / columns) ** 0.5
            for (weight, _), update in zip(pairs, orthogonalise(updates, self.bf16), strict=True):
                weight.addcmul_(update.reshape(weight.shape), step)


def orthogonalise(x: Tensor, bf16: bool = False) -> Tensor:
    """Push the singular values of each matrix in `x` towards 1, by four Newton-Schulz steps X <- p(X X^T) X.

    Steps are gathered on the small Gram matrix, which spares products of the wide one. In bf16, more than two at a time
    would let its rounding errors grow.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT, bf16).mT
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-10)
    x = x.bfloat16() if bf16 else x
    for steps in (2, 2) if bf16 else (4,):
        gram = x @ x.mT
        product = factor = _quintic(gram)
        for _ in range(steps - 1):
            gram = factor @ gram @ factor
            factor = _quintic(gram)
            product = factor @ product
        x = product @ x
    return x


def _quintic(gram: Tensor) -> Tensor:
    polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
    return polynomial


class Optimizer(nn.ModuleList):
    """An optimizer gives each group of weights two rules: one for matrices and kernels, and one for the rest."""

    def __init__(self, groups: list[Group], optim: Optim, bf16: bool = False) -> None:
        super().__init__()
        muon = partial(Muon, bf16=bf16)
        rules: dict[str, tuple[Callable[..., Rule], Callable[..., Rule]]]
        rules = {"sgd": (SGD, SGD), "lars": (LARS, SGD), "adamw": (AdamW, AdamW), "muon": (muon, AdamW)}
        for_matrices, for_vectors = rules[optim.optimizer]
        plain = replace(optim, weight_decay=optim.weight_decay * optim.decay_all)
        if for_matrices is muon:
            plain = replace(plain, lr=optim.vector_lr, momentum=0.9)
        self.clip = optim.clip
        self.timings = []
        for parameters, rate, scheduled, start in groups:
            for rule, settings, matrices in ((for_matrices, optim, True), (for_vectors, plain, False)):
                if weights := [weight for weight in parameters if (weight.ndim in (2, 4)) == matrices]:
                    self.append(rule(weights, replace(settings, lr=settings.lr * rate)))
                    self.timings.append((scheduled, start))
        self.weights = [weight for rule in self.rules() for weight in rule.weights]

    def rules(self) -> list[Rule]:
        return [rule for rule in self if isinstance(rule, Rule)]

    @torch.no_grad()
    def step(self, gradients: list[Tensor], rate: Tensor, progress: Tensor | float = 1.0) -> None:
        """Update the weights. `gradients` are in the order of `weights`, and `rate` is the share of the full rate."""
        if self.clip:
            norms = torch.stack(torch._foreach_norm(gradients))
            torch._foreach_mul_(gradients, (self.clip / (norms + 1e-6)).clamp(max=1).unbind())
        remaining = iter(gradients)
        for rule, (scheduled, start) in zip(self.rules(), self.timings, strict=True):
            share = rate if scheduled else torch.ones_like(rate)
            share = share * (progress >= start) if start else share
            rule.update([next(remaining) for _ in rule.weights], share * rule.optim.lr)
