"""The candidate in closed form: the encoder adapted to the pool, under a head from labels spread over that pool."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from selftaught.data.files import Files
from selftaught.evaluation import Probe
from selftaught.evaluation.splits import draw_per_class
from selftaught.features.adaptation import Adaptation
from selftaught.features.changes import TESTED, change, changes_of, domain_of, harmless
from selftaught.features.spreading import Graph
from selftaught.model import Model
from selftaught.selection.candidates import Candidate, Encoder
from selftaught.selection.folds import Fold
from selftaught.tasks.labelled import Labelled

TRIED = 50  # labelled images that each kind of change is tried on
Chooser = Callable[[np.ndarray], tuple[str, ...]]  # from the places of the training labels to kinds of change


class Spread(Candidate):
    """Held-out labels play no part: not in choosing the changes to ignore, and not as images in the graph.

    `encoder.model` has an adapter with words. `labelled` and `pool` are summaries, and `pairs` as `Adaptation` takes.
    """

    training = "adapted"

    def __init__(self, encoder: Encoder, labelled: Tensor, pool: Tensor, pairs: dict, choose: Chooser) -> None:
        super().__init__(encoder)
        self.uses_unlabelled = True
        self.choose = choose
        # A labelled image is often in the pool too. Their cached summaries are then equal, and others nearly so.
        apart = torch.cdist(pool, labelled).amin(1) > 2e-3 * pool.norm(dim=1)
        self.summaries = torch.cat([labelled, pool[apart]])
        self.adaptation = Adaptation(encoder.model, self.summaries, pairs)
        self.graphs: dict[tuple[str, ...], tuple[Tensor, Graph]] = {}

    def model(self, fold: Fold) -> Model:
        changes = self.choose(fold.train)
        model = self.adaptation.model(changes)
        model.domain = domain_of(changes)
        head, _ = self._head(fold)
        model.set_readout(self.encoder.task.readout(self.encoder.data.labels), *head)
        return model

    def held_out(self, fold: Fold) -> np.ndarray:
        head, features = self._head(fold)
        return self.encoder.task.readout(self.encoder.data.labels).activate(head(features[fold.held_out])).numpy()

    def seen(self, model: Model) -> Tensor:
        return self.summaries[:, : model.plain_width]

    def _head(self, fold: Fold) -> tuple[Probe, Tensor]:
        if (changes := self.choose(fold.train)) not in self.graphs:
            adapter = self.adaptation.adapter(changes)
            features = adapter(self.summaries)
            self.graphs[changes] = features, Graph(features, adapter.voters)
        features, graph = self.graphs[changes]
        train, absent = torch.from_numpy(fold.train), torch.from_numpy(fold.held_out)
        return self.encoder.task.head(graph, train, self.encoder.data.labels.take(fold.train), absent), features


def change_chooser(model: Model, data: Labelled, domain: str | None) -> tuple[tuple[str, ...], Chooser]:
    """Return the kinds of change that may be ignored, and the function that picks among them from training labels.

    A `domain` settles the matter. Otherwise each kind is tried on a sample of the labelled images, at half size.
    """
    if domain:
        return changes_of(domain), lambda _: changes_of(domain)
    per_class = max(2, TRIED // len(np.unique(data.labels.targets)))
    tried = draw_per_class(data.labels.targets, per_class, np.random.default_rng(0))
    tried = tried[np.argsort(data.labels.targets[tried], kind="stable")[:TRIED]]  # of very many classes, the first few
    small = model.with_adapter(None)
    small.set_size(small.side_at(0.5) if small.preprocessing.size >= 160 else small.preprocessing.size)
    files = data.labels.files.take(tried)
    features = _features(small, files, None)
    changed = {kind: _features(small, files, kind) for kind in TESTED}

    def choose(train: np.ndarray) -> tuple[str, ...]:
        known = np.flatnonzero(np.isin(tried, train)).tolist()
        if not known:
            return ()
        return harmless(features[known], {kind: x[known] for kind, x in changed.items()}, data.targets[tried[known]])

    return TESTED, choose


def _features(model: Model, files: Files, kind: str | None) -> Tensor:
    found = model.summaries(files, kind or "", partial(change, kind=kind) if kind else None)
    return torch.from_numpy(found.require_all(files).vectors)
