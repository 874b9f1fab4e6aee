"""Score sentence vectors on pairs that people have rated."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.sentences import pair_hash, read_text
from selftaught.errors import UserError, require
from selftaught.model.text import PREFIX, TextModel, is_text, open_text_model


@dataclass(frozen=True)
class TextEvaluation:
    """The result of `evaluate` for a text encoder."""

    model: str
    spearman: float  # between the pairs' cosines and their scores
    pairs: int
    pooling: str
    against: list["TextEvaluation"] = field(default_factory=list)


def evaluate_text(models: Sequence[Any], test: str | Path, device: str | None) -> TextEvaluation:
    """Score text encoders on a CSV of rated pairs. Those that are not runs take the first one's pooling."""
    from scipy.stats import spearmanr

    models = [PREFIX + m.removeprefix("public:") if str(m).startswith("public:") else m for m in models]
    require(all(map(is_text, models)), "A text encoder compares only with text runs, or with text:NAME.")
    text = read_text(test)
    if text.scores is None or not np.ptp(text.scores):
        raise UserError(f"{test} must be a CSV of sentence, sentence and score, with scores that differ.")
    first = open_text_model(models[0], device)
    opened = [first, *(open_text_model(name, device, first.pooling) for name in models[1:])]
    new = np.array([all(pair_hash(row) not in model.paired for model in opened) for row in text.rows])
    require(new.sum() > 1, "The model has learned from these very pairs. Test on others.")
    if not new.all():
        say(f"Pairs that a model has learned from, left out of the score: {(~new).sum():,}.")
    sentences, places = np.unique(np.array(text.rows, object)[new].ravel(), return_inverse=True)
    scores = []
    for name, model in zip(models, opened, strict=True):
        vectors = torch.from_numpy(model.embed(sentences.tolist())[places])
        correlation = spearmanr(torch.cosine_similarity(vectors[::2], vectors[1::2]), text.scores[new]).statistic
        title = model.name if isinstance(name, TextModel) else str(name)
        scores.append(TextEvaluation(title, float(np.nan_to_num(correlation)), int(new.sum()), model.pooling))
    return replace(scores[0], against=scores[1:])
