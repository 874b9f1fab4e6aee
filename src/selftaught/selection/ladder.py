"""The main route of `fit`: a frozen foundation model, then the same adapted in closed form, under one deadline."""

import math
from dataclasses import asdict, replace

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.files import report_skipped
from selftaught.data.labels.classes import Labels
from selftaught.errors import require
from selftaught.evaluation.splits import draw_per_class
from selftaught.features.adaptation import changed_pairs
from selftaught.features.plan import LABELS_SHARE, MOST_IMAGES, Demand, seconds_for
from selftaught.model import save
from selftaught.reporting import sections
from selftaught.runs.folder import Run
from selftaught.runs.request import Request
from selftaught.selection.candidates import Candidate, Encoder, Frozen
from selftaught.selection.folds import Folds
from selftaught.selection.route import Route
from selftaught.selection.spread import TRIED, Spread, change_chooser
from selftaught.tasks.labelled import Labelled
from selftaught.training.foundation import RESERVE, Foundation, deadline_of, describe, summarise_pool, summariser

FOLDS = 5
REPEATS = 3  # up to a thousand labels; more are steady enough without


class Ladder(Route):
    """The plan takes the highest rung that the time allows: more pixels, more of the pool, or a larger encoder."""

    def __init__(self, run: Run, request: Request, train: Labels, test: Labels | None) -> None:
        self.run = run
        self.request = request
        self.deadline = deadline_of(request)
        self.foundation = Foundation.open(run, request.options.images, request)
        self.rungs = self.foundation.rungs(request.options.size, larger=True)
        self.demand = Demand(len(self.foundation.files), len(train), len(test or ()))
        # Beside the report, there are the changes to try, and the test images to decode for finding their copies.
        reserve = (
            RESERVE + 5 * min(TRIED, len(train)) * self.rungs[0].seconds + len(test or ()) * self.foundation.decoding
        )
        self._require_time(reserve, len(train.classes))
        self.plan = self.foundation.plan(run, self.rungs, self.demand, self.deadline, reserve)

        self.store, self.rows = self.foundation.pool(self.plan.pool, test.files if test else None)
        report_skipped(self.store.files.skipped)
        self.kept_out = len(self.store) - len(self.rows)
        self.train = Labelled.of(_at_most(train, self.plan.labels, 2), self.store, test).with_every_class()
        self.test = Labelled.of(_sample(test, self.plan.tests), self.store) if test else None
        self.inputs = self.store, self.train, self.test
        self.warnings = [
            f"Time allowed only {used:,} of the {count:,} {what}. Give more --minutes to use all."
            for what, used, count in (
                ("labels", self.plan.labels, len(train)),
                ("test images", self.plan.tests, len(test or ())),
            )
            if used < count
        ]

    def folds(self) -> Folds:
        return Folds(self.train, self.request.seed, FOLDS, REPEATS if len(self.train) <= 1000 else 1)

    def candidates(self, folds: Folds) -> list[Candidate]:
        plan, train, frozen = self.plan, self.train, self.foundation.model
        pool = self.store.files.take(self.rows)
        plain = self.foundation.encoder(plan)
        say(f"Plan: {describe(plain)}, adapted to {len(pool):,} images, against {describe(frozen)}, frozen.")
        self.run.begin()
        model = summariser(self.run, plain, pool)
        labelled = torch.from_numpy(model.summaries(train.labels.files).require_all(train.labels.files).vectors)
        self.before = Encoder("frozen", _title(frozen.architecture.name), frozen, "trained", train)
        candidates: list[Candidate] = [Frozen(self.before)]
        if not (self.run.folder / "model.json").exists():  # whatever happens next, there is a model to use
            first = candidates[0].model(folds.all_labels)
            first.note_labelled(train.labels.files)
            first.labelled |= train.marks()
            save(first, self.run.folder)
        if plan.backbone != frozen.architecture.name:  # or its gain would be credited to the unlabelled images
            candidates.append(Frozen(Encoder("larger", _title(plan.backbone), plain, "trained", train)))

        changes, choose = change_chooser(frozen, train, self.request.options.domain)
        some, summaries = summarise_pool(
            model, pool.take(np.arange(len(pool))[: plan.views]), self.deadline, 0, plan.views
        )
        pairs = changed_pairs(model, some, summaries, changes)
        rung = plan.rung_among(self.rungs)
        reserve = RESERVE + len(self.test or ()) * (rung.seconds + rung.extra)
        self.files, self.summaries = summarise_pool(model, pool, self.deadline, reserve, plan.views)
        self.images = len(self.files)
        if (reached := self.images + len(self.files.skipped)) < len(pool):  # the machine has slowed down
            self.run.choose("plan", lambda: asdict(replace(plan, pool=int(self.rows[reached]))), again=True)
            self.run.begin()

        spread = Spread(
            Encoder("adapted", _title(plan.backbone), model, "trained", train), labelled, self.summaries, pairs, choose
        )
        ignored = choose(folds.all_labels.train)
        say(f"Changes that the labels allow the encoder to ignore: {', '.join(ignored) or 'none'}.")
        self.after = spread.adaptation.model(ignored)
        self.advice = self._advice(self.rungs.index(rung))
        return [*candidates, spread]

    def preference(self, candidates: list[Candidate]) -> tuple[list[Candidate], float]:
        # With as many pixels, adapting is nearly always the better, and few labels cannot tell. With fewer, it is not.
        has_all_pixels = self.plan.size >= self.foundation.model.preprocessing.size
        return candidates[::-1], 2.0 if has_all_pixels else 0.5

    def section(self) -> sections.Section:
        embedded = np.isin(self.store.files.names, self.files.names)
        return sections.of_adaptation(self.after, describe(self.after), self.store, embedded, self.summaries)

    def _require_time(self, reserve: float, classes: int) -> None:
        """Say at once how many minutes the least work needs: two labels of each class, on the cheapest rung."""
        each = min(rung.seconds + rung.extra for rung in self.rungs)
        least = reserve + max(min(self.demand.labels, 2 * classes) * each / LABELS_SHARE, 200 * self.rungs[0].seconds)
        if (minutes := self.deadline.minutes) and not self.run.resumed:
            needed = math.ceil((60 * minutes - self.deadline.seconds_left() + least) / 6) / 10
            require(needed <= minutes, f"These images and labels need at least --minutes {needed:g} on this machine.")

    def _advice(self, place: int) -> str:
        """Say what the next step up is, and about how many minutes it takes."""
        if place + 1 < len(self.rungs):
            rung = self.rungs[place + 1]
            step = f"run {rung.backbone} at {rung.size} px"
            seconds = seconds_for(rung, self.demand)
        elif (rest := min(self.demand.pool, MOST_IMAGES) - len(self.store)) > 0:
            step = f"adapt to {rest:,} more of the images"
            seconds = rest * self.rungs[place].seconds
        else:
            return "More time would add nothing here. More labels might."
        minutes = max(math.ceil(1.15 * (seconds + 3 * RESERVE) / 60), math.floor(self.plan.minutes) + 1)
        return f"With --minutes {minutes} and the same --out, it would {step}."


def _title(backbone: str) -> str:
    return f"{backbone}, {{}}"


def _at_most(labels: Labels, count: int, least: int) -> Labels:
    """Return about `count` of the labels, cutting only the largest classes, and none below `least`."""
    sizes = np.bincount(labels.targets)
    caps = np.arange(sizes.max() + 1)
    cap = caps[np.minimum(sizes[:, None], caps).sum(0) <= count].max()
    return labels.take(draw_per_class(labels.targets, max(least, int(cap)), np.random.default_rng(0)))


def _sample(labels: Labels, count: int) -> Labels:
    """Return a fixed random choice of the test labels, in which the classes keep their shares."""
    return labels.take(
        np.sort(np.random.default_rng(0).permutation(len(labels))[: max(count, 2 * len(labels.classes))])
    )
