"""Where in an image a model that learned from whole images finds the evidence for its answer.

A patch's evidence is how its features differ from the image's mean patch, times the gradient of the answer's score.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selftaught.data.files import Files
from selftaught.errors import require
from selftaught.model.network import Model
from selftaught.model.patches import on_one_grid, smoothed, stages_at
from selftaught.nets.backbones import reads_any_size

DEPTHS = (0.8, 1.0)  # of a backbone that is no plain transformer: the stages whose evidence is added up
LONG = 2  # times the median token
FAINT = 0.25  # of an image's strongest evidence, below which none is drawn


def evidence(model: Model, files: Files) -> np.ndarray:
    """Return a map (N, rows, columns) for each file, which is above 0 where a patch speaks for the model's answer.

    The answer is the image's class, the likeliest of several labels, or a higher value.
    """
    function = partial(_evidence, model, stages_at(model, DEPTHS))
    blank = torch.zeros(1, model.architecture.channels, *model.preprocessing.input_shape)
    grid = model.features([blank], function).shape[1:]

    def in_small_batches(x: Tensor) -> Tensor:  # gradients take several times the memory
        return torch.cat([function(part) for part in x.chunk(4)]).flatten(1)

    return model.apply_to(files, in_small_batches, grid.numel()).require_all(files).vectors.reshape(-1, *grid)


def against_strongest(heat: np.ndarray) -> np.ndarray:
    """Scale a map of evidence for drawing: 0 where it is faint, and 1 at its peak."""
    return (heat / max(heat.max(), 1e-12) - FAINT) / (1 - FAINT)


@torch.enable_grad()
def _evidence(model: Model, stages: tuple[int, ...], x: Tensor) -> Tensor:
    x = model.prepare(x).requires_grad_()
    adapter = model.adapter
    every_stage = sorted({*stages, *(adapter.stages if adapter else ())})
    with ExitStack() as hooks:
        tokens, lengths = _watch_attention(model, hooks)
        output, found = model.output_and_maps(x, every_stage, narrow=False)
    maps = dict(zip(every_stage, found, strict=True))
    features = adapter(adapter.summarise(x, output, [maps[n] for n in adapter.stages])) if adapter else output
    score = _answer(model, model.classifier(model.head(features))).sum()

    if tokens:
        grid = found[-1].shape[2:]
        both = tokens, torch.autograd.grad(score, tokens)  # each (B, class tokens + patches, C)
        layers, gradients = ([each[:, -grid.numel() :].mT.unflatten(2, grid) for each in part] for part in both)
        local = _are_local(torch.stack(lengths)[:, :, -grid.numel() :]).unflatten(1, (1, *grid))
        gradients = [gradient * local for gradient in gradients]
    else:
        layers, gradients = _on_maps(score, output, [maps[stage] for stage in stages])
    parts = []
    for layer, gradient in zip(layers, gradients, strict=True):
        unusual = layer - layer.mean((2, 3), keepdim=True)
        parts.append((unusual * gradient).sum(1, keepdim=True) * layer.shape[2:].numel())  # alike on any grid
    return smoothed(torch.stack(on_one_grid(parts)).sum(0).detach())[:, 0]


def _watch_attention(model: Model, hooks: ExitStack) -> tuple[list[Tensor], list[Tensor]]:
    """Return lists that the next pass fills for a transformer's last third: what attention reads, and tokens' lengths.

    Only through attention do patches reach the class token. For any other backbone, the lists stay empty.
    """
    tokens: list[Tensor] = []
    lengths: list[Tensor] = []  # before they are normalised

    def note(norm: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        tokens.append(output)
        lengths.append(inputs[0].detach().norm(dim=2))

    blocks: Any = model.backbone.blocks if reads_any_size(model.architecture.name) else []
    for block in blocks[2 * len(blocks) // 3 :]:
        hooks.enter_context(block.norm1.register_forward_hook(note))
    return tokens, lengths


def _are_local(lengths: Tensor) -> Tensor:
    """Tell which patches (B, patches) describe their own place, from their lengths (blocks, B, patches).

    Larger transformers gather notes on the whole image in a few dull patches, whose tokens then grow very long.
    """
    return (lengths < LONG * lengths.median(2, keepdim=True).values).all(0)


def _on_maps(score: Tensor, output: Tensor, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the maps that the score depends on, and its gradient for each."""
    of_output, *of_maps = torch.autograd.grad(score, [output, *maps], allow_unused=True)
    if of_maps[-1] is None and maps[-1].shape[1] == output.shape[1]:  # the backbone showed a copy of what it pools
        of_maps[-1] = of_output[:, :, None, None] / maps[-1].shape[2:].numel()
    known = [number for number, gradient in enumerate(of_maps) if gradient is not None]
    require(known, "This backbone does not show how its answer depends on its patches. Leave --heatmaps out.")
    return [maps[number] for number in known], [of_maps[number] for number in known]


def _answer(model: Model, scores: Tensor) -> Tensor:
    """Return the score (B, 1) of each image's answer."""
    assert model.readout
    chosen = model.readout(scores).get("label", scores.argmax(1))
    if model.classes:  # only a class's lead over the others has a meaning
        scores = scores - scores.mean(1, keepdim=True)
    return scores.gather(1, chosen[:, None])
