"""This module judges whether a study's scores bear out what the paper found."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from selftaught.experiments.declaration import SHARES, Cell, Choice, Finding

NEAR = 0.02  # a shortfall in accuracy that still counts as keeping up
REVEALING = 1500  # test images that a probe for a change learns from and is scored on, half each
Verdict = Literal["agrees", "disagrees", "too close to tell", "not measured"]


@dataclass(frozen=True)
class Result:
    """A result holds a cell's scores, one set for each seed that finished."""

    cell: Cell
    seeds: list[dict[str, float]]

    def values(self, measure: str) -> list[float]:
        """Return one measure's value for each seed that has it."""
        return [scores[measure] for scores in self.seeds if measure in scores]


@dataclass(frozen=True)
class Judged:
    """This holds a paper's claim, the verdict on it, and the figures behind that verdict."""

    says: str
    verdict: Verdict
    evidence: str


class Mean(NamedTuple):
    """This holds a mean score and its squared standard error."""

    value: float
    variance: float


def judge(finding: Finding, results: Sequence[Result], test_images: int) -> Judged:
    """Judge a finding by the results. A difference counts beyond two standard errors, of the seeds and the test set."""
    measure = "collapsed" if finding.collapses is not None else finding.measure
    compared = [finding.of, finding.beats or finding.keeps_up_with or finding.of]
    if failed := [r.cell.name for r in results if not r.values(measure) and any(map(r.cell.among, compared))]:
        return Judged(finding.says, "not measured", f"the cell {failed[0]} failed")
    results = [result for result in results if result.values(measure)]

    def chosen(choice: Choice) -> list[Result]:
        return [result for result in results if result.cell.among(choice)]

    ours = chosen(finding.of)
    if ours and finding.collapses is not None:
        runs = [value for result in ours for value in result.values(measure)]
        right = [bool(value) == finding.collapses for value in runs]
        verdict: Verdict = "agrees" if all(right) else "too close to tell" if any(right) else "disagrees"
        return Judged(finding.says, verdict, f"{sum(runs):.0f} of {len(runs)} runs collapsed")
    theirs = chosen(finding.beats or finding.keeps_up_with or {})
    if finding.best:
        rivals = [result for result in results if all(result.cell.settings != own.cell.settings for own in ours)]
        theirs = sorted(rivals, key=lambda result: statistics.mean(result.values(measure)))[-1:]
    if not (ours and theirs):
        return Judged(finding.says, "not measured", "its cells were left out")

    a, b = (_mean(side, measure, test_images) for side in (ours, theirs))
    gap = a.value - b.value
    error = math.sqrt(a.variance + b.variance)
    margin = 0 if finding.beats else NEAR  # "among the best" is keeping up with the best other
    clear = abs(gap + margin) > 2 * error
    verdict = "too close to tell" if not clear else "agrees" if gap + margin > 0 else "disagrees"
    if measure in SHARES:
        evidence = f"{a.value:.1%} against {b.value:.1%}: {100 * gap:+.1f} ± {100 * error:.1f} points"
    else:
        evidence = f"{a.value:.3g} against {b.value:.3g}" + (f", ± {error:.2g}" if error < math.inf else "")
    if finding.best:
        evidence += f" (the best other: {theirs[0].cell.name})"
    return Judged(finding.says, verdict, evidence)


def _mean(results: Sequence[Result], measure: str, test_images: int) -> Mean:
    """Average a measure over cells.

    With one seed, a fraction has only its sampling error, and others an unknown one.
    """
    value = statistics.mean(statistics.mean(result.values(measure)) for result in results)
    variance = 0.0
    for result in results:
        values = result.values(measure)
        unknown = 0.0 if measure in SHARES else math.inf
        variance += (statistics.variance(values) / len(values) if len(values) > 1 else unknown) / len(results) ** 2
    if measure in SHARES:
        count = test_images if measure in ("accuracy", "knn") else min(test_images, REVEALING) // 2
        smoothed = (value * count + 2) / (count + 4)  # so that a perfect score still has an error
        variance += smoothed * (1 - smoothed) / max(1, count)
    return Mean(value, variance)
