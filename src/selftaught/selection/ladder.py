"""The main route of `fit`: a frozen foundation model, then the same adapted in closed form, under one deadline."""

import math
from dataclasses import asdict, replace

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.files import report_skipped
from selftaught.data.labels.classes import Labels
from selftaught.errors import require
from selftaught.evaluation.calibration import labels_to_promise
from selftaught.evaluation.splits import draw_per_class
from selftaught.features.adaptation import changed_pairs
from selftaught.features.plan import LABELS_SHARE, MOST_IMAGES, Demand, seconds_for
from selftaught.model import save
from selftaught.reporting import sections
from selftaught.runs.folder import Run
from selftaught.runs.request import Request
from selftaught.selection.candidates import Candidate, Encoder, Frozen
from selftaught.selection.folds import Folds
from selftaught.selection.recall import Recall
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
        self.foundation = Foundation.open(run, request.options.images, request)
        self.deadline = deadline_of(request)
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
        some_train, some_test = self._affordable(train), test and _sample(test, self.plan.tests)
        self.train = Labelled.of(some_train, self.store, test).with_every_class()
        self.test = Labelled.of(some_test, self.store) if some_test else None
        self.inputs = self.store, self.train, self.test, self.foundation.reading(self.plan)
        self.warnings = [
            f"Time allowed only {used:,} of the {count:,} {what}. Give more --minutes to use all."
            for what, used, count in (
                ("labels", len(some_train), len(train)),
                ("test images", len(some_test or ()), len(test or ())),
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
        rung = plan.rung_among(self.rungs)
        self.before = Encoder("frozen", _title(frozen.architecture.name), frozen, "trained", train)
        candidates: list[Candidate] = [Frozen(self.before)]
        if rung.extra:  # otherwise the next pass serves the baseline too
            self._save_first(candidates[0], folds)
        model = summariser(self.run, plain, pool)
        labelled = torch.from_numpy(model.summaries(train.labels.files).require_all(train.labels.files).vectors)
        self._save_first(candidates[0], folds)
        if plan.backbone != frozen.architecture.name:  # or its gain would be credited to the unlabelled images
            candidates.append(Frozen(Encoder("larger", _title(plan.backbone), plain, "trained", train)))

        changes, choose = change_chooser(frozen, train, self.request.options.domain)
        some, summaries = summarise_pool(
            model, pool.take(np.arange(len(pool))[: plan.views]), self.deadline, 0, plan.views
        )
        pairs = changed_pairs(model, some, summaries, changes)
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

    def _save_first(self, baseline: Candidate, folds: Folds) -> None:
        """Save the baseline unless the run has a model, so that there is one to use whatever happens next."""
        if not (self.run.folder / "model.json").exists():
            first = baseline.model(folds.all_labels)
            self.train.note_in(first)
            save(first, self.run.folder)

    def _affordable(self, labels: Labels) -> Labels:
        """Return about as many labels as the plan allows. Of classes, only the largest are cut, and none below two."""
        if not labels.exclusive:  # their metrics and intervals need a fair sample
            return _sample(labels, self.plan.labels)
        sizes = np.bincount(labels.targets)
        caps = np.arange(sizes.max() + 1)
        cap = max(2, int(caps[np.minimum(sizes[:, None], caps).sum(0) <= self.plan.labels].max()))
        rows = draw_per_class(labels.targets, cap, np.random.default_rng(0))
        if given := self.request.options.recall:  # its promise takes so many labels of that class
            recall = Recall.read(given, labels)
            more = draw_per_class(labels.targets, labels_to_promise(recall.wanted), np.random.default_rng(0))
            rows = np.union1d(rows, more[labels.targets[more] == recall.number])
        return labels.take(rows)

    def _require_time(self, reserve: float, classes: int) -> None:
        """Say at once how many minutes the least work needs: two images of each class, on the cheapest rung."""
        each = min(rung.seconds + rung.extra for rung in self.rungs)
        labels, tests = (min(count, 2 * classes) * each for count in (self.demand.labels, self.demand.tests))
        least = reserve + tests + max(labels / LABELS_SHARE, 200 * self.rungs[0].seconds)
        if (lack := least - self.deadline.seconds_left()) > 0 and not self.run.resumed:
            needed = math.ceil(10 * (self.deadline.minutes or self.deadline.limit) + lack / 6) / 10
            require(not self.deadline.minutes, f"These images and labels need at least --minutes {needed:g} here.")
            say(f"Even two images of each class take long here, so this run needs about {math.ceil(needed)} minutes.")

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


def _sample(labels: Labels, count: int) -> Labels:
    """Return a fixed random choice of the labels, in which the classes keep their shares."""
    return labels.take(
        np.sort(np.random.default_rng(0).permutation(len(labels))[: max(count, 2 * len(labels.classes))])
    )
