"""This module says what to do after a run, with commands that hold the run's own paths."""

import re
import shlex
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple, Self

from selftaught.data.inputs import is_copy
from selftaught.data.shards.index import names_shards
from selftaught.reporting.headline import Run

SHEET_FLAGS = ("--path-column", "--label-column", "--group-column", "--unlabelled")
READ_FLAGS = ("--tile", "--bands", "--domain")
DRAW_FLAGS = ("--labels-per-class", "--label-fraction")
ANSWERS = {"segment": "masks", "detect": "boxes.csv"}  # what `predict` writes, where that is no CSV of images


class Step(NamedTuple):
    """A step is one thing that the reader might do next."""

    title: str
    reason: str
    command: str


@dataclass(frozen=True)
class Command:
    """This is the command that made a run, as `command_line` wrote it: each flag has one value."""

    words: list[str]  # before the first flag
    flags: list[tuple[str, str]]
    had_data: bool = False  # from Python in place of some path, for which a word in capitals now stands

    @classmethod
    def parse(cls, line: str) -> Self:
        words = shlex.split(line)
        first = list(takewhile(lambda word: not word.startswith("--"), words))
        pairs = zip(words[len(first) :: 2], words[len(first) + 1 :: 2], strict=False)
        flags = [(flag, flag[2:].upper() if is_copy(value) else value) for flag, value in pairs]
        return cls(["IMAGES" if is_copy(word) else word for word in first], flags, any(map(is_copy, words)))

    def __str__(self) -> str:
        return shlex.join([*self.words, *(word for pair in self.flags for word in pair)])

    @property
    def images(self) -> str:
        """This is the path of the images that the run learned from."""
        return self.value("--train") if self.words[1] == "finetune" else self.words[-1]

    def value(self, flag: str) -> str:
        """Return the flag's value, or "" if it was not given."""
        return dict(self.flags).get(flag, "")

    def only(self, *flags: str) -> list[tuple[str, str]]:
        """Return those of these flags that were given, with their values."""
        return [pair for pair in self.flags if pair[0] in flags]

    def without(self, *flags: str) -> Self:
        return replace(self, flags=[pair for pair in self.flags if pair[0] not in flags])

    def setting(self, flag: str, value: str) -> Self:
        return replace(self, flags=[*self.without(flag).flags, (flag, value)])


def steps_after(run: Run) -> list[Step]:
    """List the steps that suit this run, the likeliest to pay first."""
    command = Command.parse(run["command"])
    if run.get("examples"):  # it read text
        return [Step("Use it", "This writes a vector for each sentence.", _apply("embed", command, "vectors.npz"))]
    if run["kind"] in ("pretrain", "adapt") or (run["kind"] == "distill" and not run.get("scores")):
        return _for_encoder(command)
    improve = _for_fit(run, command) if run["kind"] == "fit" else []
    answers = ANSWERS.get(command.value("--task"), "predictions.csv")
    heatmaps = ("--heatmaps", "heatmaps") if run.get("anomaly") else ()
    use = _line("predict", command.value("--out"), "new-images", "--out", answers, *heatmaps)
    return [*improve, Step("Use it", "Put your own folder in place of new-images.", use)]


def _for_encoder(command: Command) -> list[Step]:
    labels = "--train", command.value("--train") or "labels.csv", "--test", command.value("--test") or "test.csv"
    compare = _line("evaluate", command.value("--out"), *labels, "--against", "public:resnet18")
    return [
        Step("Label some images", "Fill in the label column of this sheet.", _apply("suggest", command, "labels.csv")),
        Step("See whether it helped", "With labels, score it beside a model that never saw your images.", compare),
        Step("Use it", "This writes a vector for each image.", _apply("embed", command, "vectors.npz")),
    ]


def _for_fit(run: Run, command: Command) -> list[Step]:
    steps = []
    train = command.value("--train")
    if drawn := command.only(*DRAW_FLAGS):
        reason = f"{drawn[0][0]} may have left some of your labels unused. {_outlook(run)}"
        steps.append(Step("Use all your labels", reason, str(command.without(*DRAW_FLAGS))))
    elif train:
        steps.append(_more_labels(run, command))
    if run.get("suspects"):
        reason = f"If any of the suspect labels is wrong, correct it in {train}, and fit again."
        steps.append(Step("Check the labels", reason, str(command)))
    if minutes := re.search(r"--minutes (\d+)", run.get("advice", "")):
        steps.append(Step("Give it more time", run["advice"], str(command.setting("--minutes", minutes[1]))))
    if not command.value("--test"):
        reason = "Label other images as test.csv, at random and best from another day, site or batch."
        steps.append(Step("Measure it on fresh images", reason, str(command.setting("--test", "test.csv"))))
    return steps


def _more_labels(run: Run, command: Command) -> Step:
    train = command.value("--train")
    flags = command.only("--task", *SHEET_FLAGS)
    if train.lower().endswith(".csv") and run.get("task", "classify") in ("classify", "multilabel"):
        how = f"This opens a page that adds to {train}."
        more = Command(["selftaught", "label", command.images], [("--out", train), *flags, *command.only(*READ_FLAGS)])
    else:
        how = "This lists the images most worth labelling. Fill them in, and give the sheet to fit."
        words = ["selftaught", "suggest", command.value("--out"), command.images]
        more = Command(words, [("--train", train), *flags, ("--out", "more-labels.csv")])
    return Step("Label more images", f"{_outlook(run)} {how}", str(more))


def _outlook(run: Run) -> str:
    """Judge from the curve whether more labels would help."""
    curve = (run.get("curves") or {}).get("after", [])
    if len(curve) < 2 or "error" not in curve[-1]:
        return "More labels are the usual way to a better model."
    before, last = curve[-2:]
    if last["mean"] - before["mean"] > max(last["error"], 0.01):
        return "The score was still climbing with the last labels, so more should help."
    return "The last labels added little, so expect small gains from more."


def _apply(name: str, command: Command, out: str) -> str:
    images = "new-images" if names_shards(command.images) else command.images  # only pretrain reads shards
    return _line(name, command.value("--out"), images, "--out", out)


def _line(*words: str) -> str:
    return shlex.join(["selftaught", *words])
