"""Adapting an encoder to a pool of images in closed form: principal axes, then whitening by views.

Whitening shrinks the directions in which an image differs from a changed copy of itself. That is what contrastive
learning does by gradient steps, but on frozen features it is one matrix.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from selftaught.data.files import Files
from selftaught.devices import seeded
from selftaught.features.changes import change
from selftaught.model import Model
from selftaught.nets.adapter import Adapter

AXES = 384  # that each voter keeps


class Adaptation:
    """The adapted encoders of one pool: there is one for each set of changes that are to be ignored.

    `model` has an adapter with words. `summaries` (N, parts) are the pool's. `pairs` has, for each kind of change, the
    summaries of some images as they are and as changed.
    """

    def __init__(self, model: Model, summaries: Tensor, pairs: dict[str, tuple[Tensor, Tensor]]) -> None:
        assert model.adapter
        self.source = model
        self.blank = Adapter(**model.adapter.layout)  # type: ignore[arg-type]
        self.blank.load_state_dict(model.adapter.state_dict())
        self.blank.mean.copy_(summaries.mean(0))
        normalised = self.blank.normalise(summaries)
        self.centre = normalised.mean(0)
        self.axes = [_principal_axes(normalised - self.centre, scales) for scales in _voters(self.blank)]
        self.shifts = {kind: self.blank.normalise(b) - self.blank.normalise(a) for kind, (a, b) in pairs.items()}

    def adapter(self, changes: tuple[str, ...]) -> Adapter:
        """Return the adapter that ignores these kinds of change."""
        shifts = [self.shifts[kind] for kind in changes]
        voters = [axes @ _whitening(torch.cat(shifts) @ axes) if shifts else axes for axes in self.axes]
        projection = torch.cat(voters, dim=1)  # (parts, voters' widths)
        adapter = Adapter(**self.blank.layout | {"voters": [axes.shape[1] for axes in voters]})  # type: ignore[arg-type]
        adapter.load_state_dict(
            self.blank.state_dict() | {"projection": projection, "offset": -self.centre @ projection}
        )
        return adapter

    def model(self, changes: tuple[str, ...]) -> Model:
        """Return the encoder that ignores these kinds of change. It shares its backbone with the source."""
        return self.source.with_adapter(self.adapter(changes))


def changed_pairs(model: Model, files: Files, summaries: Tensor, changes: tuple[str, ...]) -> dict:
    """Embed a changed copy of each of these images, which have those summaries. The kinds of change take turns."""
    pairs = {}
    for number, kind in enumerate(changes):
        rows = np.arange(len(files))[number % len(files) :: len(changes)]
        changed = model.summaries(files.take(rows), kind, partial(change, kind=kind))
        rows = rows[np.isin(files.names[rows], changed.files.names)]
        pairs[kind] = summaries[rows], torch.from_numpy(changed.vectors)
    return pairs


def _voters(adapter: Adapter) -> Iterator[Tensor]:
    """Yield the scale (parts,) that each voter gives each number of a summary."""
    depths = 1 + len(adapter.stages)
    words = len(adapter.word_stages)
    bands = len(adapter.parts) - depths - words
    every_depth = [0.5 / depths] * depths + [0.5 / words] * words + [0.0] * bands
    output_alone = [1.0] + [0.0] * (len(adapter.parts) - 1)
    for shares in (every_depth, output_alone, *[output_alone[::-1]] * bands):
        yield torch.tensor(shares).sqrt().repeat_interleave(torch.tensor(adapter.parts))


def _principal_axes(centred: Tensor, scales: Tensor) -> Tensor:
    """Return the matrix (parts, axes) that scales summaries and keeps their leading principal axes."""
    used = scales.nonzero()[:, 0]
    if len(used) <= AXES:
        kept = torch.eye(len(used))
    else:
        with seeded(0):
            kept = torch.svd_lowrank(centred[:, used] * scales[used], min(AXES, len(centred)), niter=1)[2]
    return torch.zeros(len(scales), kept.shape[1]).index_copy_(0, used, kept * scales[used, None])


def _whitening(shifts: Tensor) -> Tensor:
    """Return the matrix that whitens these differences (pairs, axes), with their mean variance added to each axis."""
    variances, directions = torch.linalg.eigh(shifts.double().T @ shifts.double())
    return (directions / (1 + variances / (variances.mean() + 1e-30)).sqrt()).float()
