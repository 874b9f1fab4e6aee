"""Which images each view of the page shows."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from selftaught.active.learner import Learner
from selftaught.active.record import Answer
from selftaught.data.files import Files, folded
from selftaught.errors import require

CARDS = 20  # on a screen
AT_RANDOM = 5  # of those, in the view "next"
RESERVED = 200  # images that only come at random; or that sample would lack the hard ones, which are chosen first


@dataclass(frozen=True)
class View:
    """A view, from its card numbered `start`. `of` is a class, an image's name, or a part of one."""

    kind: Literal["next", "class", "like", "suspect", "unfamiliar", "skipped", "find"] = "next"
    of: str = ""
    start: int = 0


@dataclass(frozen=True)
class Card:
    """An image on a screen. One that was picked at `random` measures the accuracy, so it comes without a guess."""

    name: str
    answer: Answer
    guess: dict[str, bool] | None
    random: bool


@dataclass(frozen=True)
class Screen:
    """The cards of a view, and whether it goes on beyond them."""

    cards: list[Card]
    more: bool


class Screens:
    """The views of `files`, which are in random order."""

    def __init__(self, files: Files, seed: int) -> None:
        self.files = files
        self.seed = seed
        self.passed: set[str] = set()  # were shown, and left without an answer

    def show(self, view: View, learner: Learner) -> Screen:
        """Return the screen that a view has by now."""
        if view.kind == "next":
            return self._next(view.start, learner)
        start = max(0, view.start)
        names = list(islice(self._listed(view, learner), start, start + CARDS + 1))
        return Screen(_cards(names[:CARDS], learner), len(names) > CARDS)

    def _next(self, start: int, learner: Learner) -> Screen:
        """Return a few random images, and then those most worth labelling, grouped by the model's guess."""
        pool, answers = learner.pool, learner.answers
        at_random = list(islice((name for name in self.files if name in pool.rows and name not in answers), AT_RANDOM))
        reserved = islice(self.files, min(RESERVED, len(self.files) // 5))
        self.passed = self.passed if start else set()
        free = learner.open_rows(but=[*at_random, *reserved, *self.passed])
        if not len(free):
            free = learner.open_rows(but=at_random)
        rows = learner.choose(free, CARDS - len(at_random), (self.seed + len(answers) + start) % 2**32)
        chosen = _cards(list(pool.files.take(rows)), learner)
        chosen.sort(key=lambda card: [not (card.guess or {}).get(name) for name in learner.classes])
        self.passed |= {card.name for card in chosen}
        return Screen([Card(name, Answer(), None, True) for name in at_random] + chosen, True)

    def _listed(self, view: View, learner: Learner) -> Iterable[str]:
        files, answers = learner.pool.files, learner.answers
        match view.kind:
            case "class":
                return (name for name in reversed(answers) if answers[name].marks.get(view.of))
            case "skipped":
                return (name for name in reversed(answers) if not answers[name].marks)
            case "find":
                return sorted(name for name in files if folded(view.of) in folded(name))
            case "suspect":
                return files.take(learner.suspects())
            case "unfamiliar":
                return files.take(learner.unfamiliar())
            case _:
                require(view.of in learner.pool.rows, f"{view.of} has not been read yet. Try again in a moment.")
                return files.take(learner.like(view.of))


def _cards(names: list[str], learner: Learner) -> list[Card]:
    answers = [learner.answers.get(name, Answer()) for name in names]
    at_random = [answer.picked == "at random" for answer in answers]
    return [
        Card(name, answer, None if random else learner.guess(name), random)
        for name, answer, random in zip(names, answers, at_random, strict=True)
    ]
