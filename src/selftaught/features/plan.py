"""Turning a deadline into the work of the closed-form route: which encoder, at what size, on how many images."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from selftaught.features.summaries import WORD_IMAGES

DEFAULT_MINUTES = 2.85  # so that a run without --minutes ends within three
MOST_IMAGES = 10_000  # a larger pool adds nothing that can be measured
MOST_VIEWS = 400
LABELS_SHARE = 0.6  # of the time, at most
TEST_SHARE = 0.3
VIEWS_SHARE = 0.15  # of the passes that are left for the pool


class Rung(NamedTuple):
    """One way to run the closed-form route."""

    backbone: str
    size: int
    seconds: float  # to decode and embed one image
    extra: float  # that the baseline takes for a labelled image, if it cannot share that pass
    least: int  # images in the pool, below which a cheaper rung with more of them does better


class Demand(NamedTuple):
    """How many images there are of each kind."""

    pool: int
    labels: int = 0
    tests: int = 0


@dataclass(frozen=True)
class Plan:
    """The work that fits a budget. A run stores its plan, so resuming repeats every choice that the clock made."""

    minutes: float
    folder: int  # images that the pool was chosen from
    backbone: str
    size: int
    pool: int
    views: int
    labels: int
    tests: int

    def rung_among(self, rungs: list[Rung]) -> Rung:
        """Return the rung that this plan is for, or the cheapest if none matches."""
        return next((rung for rung in rungs if (rung.backbone, rung.size) == (self.backbone, self.size)), rungs[0])


def make_plan(rungs: list[Rung], demand: Demand, minutes: float, seconds: float, earlier: Plan | None) -> Plan:
    """Plan the highest of `rungs`, which come cheapest first, that `seconds` allow. Earlier work is free."""
    if earlier and minutes <= earlier.minutes:  # the labels, the test images or the folder have changed
        plan = _plan_on(earlier.rung_among(rungs), demand, minutes, seconds, None)
        grown = ("labels", "tests") if demand.pool == earlier.folder else ("labels", "tests", "folder", "pool", "views")
        return replace(earlier, **{name: max(getattr(plan, name), getattr(earlier, name)) for name in grown})
    plans = [_plan_on(rung, demand, minutes, seconds, earlier) for rung in rungs]
    most_labels = max(plan.labels for plan in plans)  # no unlabelled image is worth a label
    able = [(plan, rung) for plan, rung in zip(plans, rungs, strict=True) if plan.labels == most_labels]
    return next((plan for plan, rung in able[::-1] if plan.pool >= min(demand.pool, rung.least)), able[0][0])


def seconds_for(rung: Rung, demand: Demand) -> float:
    """Return how long a rung takes with every label, and the smallest pool that makes it worth while."""
    pool = min(demand.pool, rung.least)
    passes = WORD_IMAGES + pool + min(MOST_VIEWS, pool * VIEWS_SHARE / (1 - VIEWS_SHARE))
    labels = demand.labels * (rung.seconds + rung.extra)
    training = max(passes * rung.seconds + labels, labels / LABELS_SHARE)
    return training + min(demand.tests * (rung.seconds + rung.extra), training * TEST_SHARE / (1 - TEST_SHARE))


def _plan_on(rung: Rung, demand: Demand, minutes: float, seconds: float, earlier: Plan | None) -> Plan:
    same = earlier and (earlier.backbone, earlier.size) == (rung.backbone, rung.size)
    paid = earlier if earlier and same else Plan(0, 0, "", 0, 0, 0, 0, 0)
    each = rung.seconds + rung.extra
    labels = min(demand.labels, paid.labels + math.floor(LABELS_SHARE * seconds / each))
    tests = min(demand.tests, paid.tests + math.floor(TEST_SHARE * seconds / each))
    left = seconds - (labels - paid.labels + tests - paid.tests) * each
    passes = max(0, math.floor(left / rung.seconds) - WORD_IMAGES) + paid.pool + paid.views
    views = min(MOST_VIEWS, demand.pool, max(8, math.floor(VIEWS_SHARE * passes)))
    pool = min(MOST_IMAGES, demand.pool, max(views, WORD_IMAGES, passes - views))
    return Plan(minutes, demand.pool, rung.backbone, rung.size, pool, views, labels, tests)
