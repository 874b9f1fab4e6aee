"""The candidates' files in a run folder, which let a stopped `fit` carry on."""

import hashlib
import io
from contextlib import suppress
from pathlib import Path

import numpy as np

from selftaught.atomic import PARTIAL, replacing
from selftaught.engine.records import CHECKPOINT, METRICS, PREVIOUS
from selftaught.selection.candidates import Candidate
from selftaught.selection.folds import Folds
from selftaught.tasks.labelled import LabelledPredictions
from selftaught.training.stage import OUTCOME

# All that a candidate writes. The outcome goes first, since it vouches for the rest.
STAGE_FILES = (
    OUTCOME,
    "model.json",
    "model.safetensors",
    CHECKPOINT,
    PREVIOUS,
    "plan.json",
    METRICS,
    "events.out.tfevents.*",
)


def folder_for(run: Path, *digests: str) -> Path:
    """Return the folder of the candidates that depend on these labels, settings and weights."""
    return run / "candidates" / hashlib.sha256("".join(digests).encode()).hexdigest()[:24]


def cross_validate(candidate: Candidate, folds: Folds, folder: Path | None) -> list[LabelledPredictions]:
    """Predict each label, once for each repeat, by a model that did not learn from its fold.

    The predictions of a candidate that trains are kept in `folder`, and reused.
    """
    scored = folds.data.take(folds.scored)
    readout = candidate.encoder.task.readout(folds.data.labels)
    shape = len(folds.repeats), len(folds.data), len(readout.names)
    path = folder / f"{candidate.key}.npy" if folder and candidate.cost() else None
    with suppress(Exception):  # it is missing; or it is damaged, which raises errors of many kinds
        if path and (kept := np.load(path)).shape == shape and np.allclose(kept[:, folds.scored].sum(2), 1):
            return [LabelledPredictions(scored, readout, repeat[folds.scored]) for repeat in kept]
    outputs = np.zeros(shape, np.float32)
    for repeat, each in zip(outputs, folds.repeats, strict=True):
        for fold in each:
            repeat[fold.held_out] = candidate.held_out(fold)
    if path:
        np.save(packed := io.BytesIO(), outputs)  # on a file, it can miss a full disk
        with replacing(path) as partial:
            partial.write_bytes(packed.getvalue())
    return [LabelledPredictions(scored, readout, repeat[folds.scored]) for repeat in outputs]


def tidy(folder: Path, candidates: list[Candidate], kept: list[Path]) -> None:
    """Delete the models in `folder` but those `kept`, and all that earlier labels left. The user's own files stay."""
    patterns = (*STAGE_FILES, *(f"{candidate.key}.npy" for candidate in candidates), f"{PARTIAL}*")
    for stale in {*folder.parent.glob("[0-9a-f]" * 24), *folder.glob("*-*-[0-9]")} - {folder, *kept}:
        for path in [path for pattern in patterns for path in stale.rglob(pattern)]:
            path.unlink(missing_ok=True)
        for path in (*sorted(stale.rglob("*/"), reverse=True), stale):
            with suppress(OSError):
                path.rmdir()
