"""Score sentence vectors on pairs that people have rated."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from selftaught.data.sentences import read_text
from selftaught.errors import require
from selftaught.model.text import PREFIX, TextModel, is_text, open_text_model


@dataclass(frozen=True)
class TextEvaluation:
    model: str
    spearman: float  # between the pairs' cosines and their scores
    pairs: int
    pooling: str
    against: list["TextEvaluation"] = field(default_factory=list)


def evaluate_text(models: Sequence[Any], test: str | Path, device: str | None) -> TextEvaluation:
    """Models that are not runs take the first one's pooling."""
    from scipy.stats import spearmanr

    text = read_text(test)
    rated = text.scores is not None and np.ptp(text.scores) > 0
    require(rated, f"{test} must be a CSV of sentence, sentence and score, with scores that differ.")
    models = [PREFIX + m.removeprefix("public:") if str(m).startswith("public:") else m for m in models]
    require(all(map(is_text, models)), "A text encoder compares only with text runs, or with text:NAME.")
    sentences, places = np.unique(np.array(text.sentences, object), return_inverse=True)
    scores: list[TextEvaluation] = []
    for name in models:
        model = open_text_model(name, device, "first" if scores and scores[0].pooling == "first" else "mean")
        vectors = model.embed(sentences.tolist())[places]
        first, second = (
            (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).reshape(-1, 2, model.width).swapaxes(0, 1)
        )
        correlation = float(np.nan_to_num(spearmanr((first * second).sum(1), text.scores).statistic))
        title = model.name if isinstance(name, TextModel) else str(name)
        scores.append(TextEvaluation(title, correlation, len(text.rows), model.pooling))
    return replace(scores[0], against=scores[1:])
