"""This module makes batches. The training loop reads any `Source`, whether of images, clips or sentences."""

import math
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from selftaught.data.store import Store
from selftaught.devices import memory

Batch = dict[str, Tensor]
# Copies of stores on GPUs, by the identity of the store's array and the GPU's number. Each ends with its sources.
_RESIDENT: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()


class Source(Protocol):
    """A source is what the training loop reads: it orders each epoch's items, and turns items into batches."""

    def __len__(self) -> int: ...

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Return the items of one epoch, in the order in which to train on them."""

    def batch(self, items: np.ndarray) -> Batch:
        """Return named tensors on the training device, each with one row for each item."""


class Images:
    """This source gives the stored images at `rows`.

    A batch has `images` as stored, their `aspect`, their `index` in this source and, if given, their `labels`. With
    labels, each class comes up equally often.
    """

    def __init__(
        self, store: Store, device: torch.device, rows: np.ndarray | None = None, labels: np.ndarray | None = None
    ) -> None:
        self.store = store
        self.device = device
        self.labels = labels
        self.rows = np.arange(len(store)) if rows is None else rows
        self.resident = _resident(store.images, device) if device.type == "cuda" else None

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (*self.elsewhere(), self.labels)

    def elsewhere(self) -> tuple[Store, torch.device, np.ndarray]:
        """Return the arguments from which another process builds this source on its own GPU."""
        return self.store, torch.device(self.device.type), self.rows

    def __len__(self) -> int:
        return len(self.rows)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(self)) if self.labels is None else evenly_by_class(self.labels, rng)

    def batch(self, items: np.ndarray) -> Batch:
        rows = self.rows[items]
        images = self.send(self.store.images[rows]) if self.resident is None else self.resident[self.send(rows)]
        batch = {"images": images, "aspect": self.send(self.store.aspects[rows]), "index": self.send(items)}
        return batch if self.labels is None else batch | {"labels": self.send(self.labels[items])}

    def send(self, array: np.ndarray) -> Tensor:
        """Copy an array to this source's device."""
        return to_device(array, self.device)


class WithTargets(Images):
    """This source adds `targets` to each batch: a mask, or a table of boxes, for each image."""

    def __init__(self, store: Store, device: torch.device, rows: np.ndarray, targets: np.ndarray) -> None:
        super().__init__(store, device, rows)
        self.targets = targets

    def __reduce__(self) -> tuple[type, tuple]:
        return WithTargets, (*self.elsewhere(), self.targets)

    def batch(self, items: np.ndarray) -> Batch:
        return super().batch(items) | {"targets": self.send(self.targets[items])}


class Mixed:
    """This source fills the last `share` of each batch with labelled images. The others' `labels` are -1."""

    def __init__(self, unlabelled: Images, labelled: Images, share: float = 0.25) -> None:
        self.unlabelled = unlabelled
        self.labelled = labelled
        self.share = share

    def __len__(self) -> int:
        return len(self.unlabelled)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Return (N, 2): an unlabelled and a labelled item for each place. Its position in the batch picks one."""
        rounds = [self.labelled.order(rng) for _ in range(math.ceil(len(self) / len(self.labelled)))]
        return np.stack([self.unlabelled.order(rng), np.concatenate(rounds)[: len(self)]], axis=1)

    def batch(self, items: np.ndarray) -> Batch:
        split = len(items) - math.ceil(self.share * len(items))
        first = self.unlabelled.batch(items[:split, 0])
        second = self.labelled.batch(items[split:, 1])
        first["labels"] = torch.full_like(first["index"], -1)
        return {name: torch.cat([first[name], second[name]]) for name in second}


def _resident(images: np.ndarray, device: torch.device) -> Tensor | None:
    """Return the GPU's one copy of a store's images, or None if they would take over a third of its free memory."""
    key = id(images), torch.cuda.current_device() if device.index is None else device.index
    copy = _RESIDENT.get(key)
    if copy is None and images.nbytes < memory(device) / 3:
        copy = torch.empty(images.shape, dtype=torch.tensor(images[0]).dtype, device=device)
        for start in range(0, len(images), 1024):
            copy[start : start + 1024] = torch.tensor(images[start : start + 1024])
        _RESIDENT[key] = copy
    return copy


def evenly_by_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an epoch in which each class comes up equally often: small ones repeat, and large ones are sampled."""
    order = np.argsort(labels, kind="stable")
    classes = np.split(order, np.unique(labels[order], return_index=True)[1][1:])
    drawn = [np.resize(rng.permutation(rows), math.ceil(len(labels) / len(classes))) for rows in classes]
    return rng.permutation(np.concatenate(drawn))[: len(labels)]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device. A copy to a GPU goes through pinned memory, so it does not wait for queued work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
