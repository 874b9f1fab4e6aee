"""What a sheet's answers say about a pool: guesses, doubts, likenesses, and how far labelling has come."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from selftaught.active.guesser import Guesser
from selftaught.active.pool import Pool
from selftaught.active.record import Answer
from selftaught.evaluation.coverage import worth_labelling
from selftaught.evaluation.progress import LEAST, Accuracy, accuracy_of, has_levelled

COMPARED = 2000  # images on which two models' guesses are compared
TREND_FROM = 45  # labels


@dataclass(frozen=True)
class Progress:
    """The accuracy on the `random` images, if there are as many as `needed`, and whether more labels would help."""

    accuracy: Accuracy | None = None
    random: int = 0
    needed: int = LEAST
    changed: float | None = None  # the share of the guesses that the last third of the labels changed
    levelled: bool = False


class Learner:
    """The model of one state of the sheet. `rows` are the labelled images of the pool, in the order of the sheet."""

    def __init__(self, pool: Pool, answers: dict[str, Answer], classes: list[str], task: str) -> None:
        self.pool = pool
        self.answers = answers
        self.task = task
        self.several = task == "multilabel"
        labelled = {name: answer for name, answer in answers.items() if answer.marks and name in pool.rows}
        self.rows = np.array([pool.rows[name] for name in labelled], int)
        self.at_random = np.array([answer.picked == "at random" for answer in labelled.values()], bool)
        seen = {name for answer in labelled.values() for name, has in answer.marks.items() if has}
        self.classes = tuple(name for name in classes if name in seen)  # no other can be guessed
        unmarked = np.nan if self.several else 0
        values = [[answer.marks.get(name, unmarked) for name in self.classes] for answer in labelled.values()]
        self.values = np.array(values, np.float32).reshape(len(labelled), len(self.classes))
        self.guesser = self._guesser(np.arange(len(self.rows)))

    def guess(self, name: str) -> dict[str, bool] | None:
        """Return the marks that the model would give an image if it had no label, or None if there is no model."""
        if not self.guesser or name not in self.pool.rows:
            return None
        row = self.pool.rows[name]
        is_own = self.rows == row
        answers = self._left_out if is_own.any() else self._answers(self.guesser, np.array([row]))
        marks = zip(self.classes, self._marks(answers)[is_own.argmax()].tolist(), strict=True)
        return {name: has for name, has in marks if has or self.several}

    def choose(self, free: np.ndarray, count: int, seed: int) -> np.ndarray:
        """Return those of the `free` rows that are most worth labelling.

        The labels of the random images play no part. Otherwise their neighbours would be passed over, and each would
        be harder to guess without its own label than a new image is: the accuracy would read some 4 points too low.
        """
        features = self.pool.features
        chosen = np.flatnonzero(~self.at_random)
        guesser = self._guesser(chosen)
        uncertainty = torch.from_numpy(guesser.answers(self.pool.files, features).uncertainty) if guesser else None
        return worth_labelling(features, free, count, features[self.rows[chosen]], uncertainty, seed)

    def open_rows(self, but: Iterable[str] = ()) -> np.ndarray:
        """Return the rows of the images that have no answer, and are not among those named."""
        is_open = np.ones(len(self.pool.files), bool)
        is_open[[self.pool.rows[name] for name in chain(self.answers, but) if name in self.pool.rows]] = False
        return np.flatnonzero(is_open)

    def like(self, name: str) -> np.ndarray:
        """Rank the open rows by their likeness to an image, and to what sets its classes apart from the others."""
        direction = self.pool.features[self.pool.rows[name]]
        own = [self.answers.get(name, Answer()).marks.get(each, False) for each in self.classes]
        if self.guesser and any(own):
            direction = direction / 2 + F.normalize(self.guesser.probe.weight[own].sum(0), dim=0)
        rows = self.open_rows(but=[name])
        return rows[np.argsort(-(self.pool.features @ direction).numpy()[rows])]

    def suspects(self) -> np.ndarray:
        """Return the labelled rows that the other labels contradict, the most suspect first."""
        if not self.guesser:
            return self.rows[:0]
        doubts = np.nan_to_num(np.abs(self._left_out.probabilities - self.values)).max(1)
        order = np.argsort(-doubts)
        return self.rows[order[~self._hits(self._left_out)[order]]]

    def unfamiliar(self) -> np.ndarray:
        """Rank the open rows by how unlike the rest of the pool they are."""
        rows = self.open_rows()
        return rows[np.argsort(-self.pool.strangeness.numpy()[rows])]

    @cached_property
    def progress(self) -> Progress:
        """Only images that were picked at random, and shown without a guess, are scored."""
        count = int(self.at_random.sum())
        if not self.guesser:
            return Progress(random=count)
        hits = self._hits(self._left_out)[self.at_random]
        first = np.arange(2 * len(self.rows) // 3)
        if len(self.rows) < TREND_FROM or count < LEAST or not (earlier := self._guesser(first)):
            return Progress(accuracy_of(hits), count)
        some = np.arange(len(self.pool.files))[:COMPARED]
        now, before = (self._marks(self._answers(guesser, some)) for guesser in (self.guesser, earlier))
        changed = float((now != before).any(1).mean())
        earlier_hits = self._hits(self._answers(earlier, self.rows))
        earlier_hits[first] = self._hits(earlier.left_out(self.pool.files.take(self.rows[first])))
        levelled = has_levelled(changed, hits, earlier_hits[self.at_random])
        return Progress(accuracy_of(hits), count, LEAST, changed, levelled)

    @cached_property
    def _left_out(self) -> Any:
        assert self.guesser
        return self.guesser.left_out(self.pool.files.take(self.rows))

    def _guesser(self, places: np.ndarray) -> Guesser | None:
        """Fit a head to the labels at these places, unless they are all alike."""
        values = self.values[places]
        if not ((values == 0).any(0) & (values == 1).any(0)).any():
            return None
        return Guesser(self.task, self.classes, self.pool.features[self.rows[places]], torch.from_numpy(values))

    def _answers(self, guesser: Guesser, rows: np.ndarray) -> Any:
        return guesser.answers(self.pool.files.take(rows), self.pool.features[rows])

    def _marks(self, answers: Any) -> np.ndarray:
        """Return which classes each image is said to have, as (N, classes)."""
        return answers.probabilities >= 0.5 if self.several else answers.label[:, None] == np.arange(len(self.classes))

    def _hits(self, answers: Any) -> np.ndarray:
        """Tell whether each of the answers for the first labelled images agrees with all that is known of it."""
        values = self.values[: len(answers.files)]
        return ((self._marks(answers) == values) | np.isnan(values)).all(1)
