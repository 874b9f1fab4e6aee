"""Saying plainly when a run has gone wrong."""

import statistics

import numpy as np

from selftaught.engine.monitors import Row
from selftaught.engine.step import PEAK


def diagnose(history: list[Row], chance: float | None, images: int) -> list[str]:
    """Return warnings about a run, from its logged rows. `chance` is the loss of guessing, if the method has one."""
    return collapse(history, images) or _stall(history, chance) + _spikes(history)


def collapse(history: list[Row], images: int) -> list[str]:
    """Return a warning if the features or projections have lost nearly all their variety, or else an empty list."""
    remedy = "Lower the rate (--set lr=...) or the weight decay (--set weight_decay=...)."
    checks = [row for row in history if "spread" in row]
    if checks and checks[-1]["spread"] < 0.02:
        return [
            f"The features have collapsed: all images get nearly the same vector (spread {checks[-1]['spread']:.3f}; "
            f"healthy runs are above 0.1). Check that the images differ. {remedy}"
        ]
    if checks and images >= 32 and checks[-1]["rank"] < 2.5:
        return [f"The features have collapsed to about {checks[-1]['rank']:.0f} dimensions. {remedy}"]
    ranks = [row["output_rank"] for row in history[-3:] if "output_rank" in row]
    if ranks and images >= 32 and history[-1]["step"] >= 20 and max(ranks) < 2:
        return [
            f"The projections have collapsed to about {ranks[-1]:.1f} dimensions, so the loss teaches nothing. "
            f"Keep the stop-gradient and the predictor. {remedy}"
        ]
    return []


def _stall(history: list[Row], chance: float | None) -> list[str]:
    losses = [row["loss"] for row in history if "loss" in row]
    if chance is None or len(losses) < 10 or history[-1]["step"] < 50:
        return []
    *earlier, late = (float(fifth.mean()) for fifth in np.array_split(losses, 5))
    early = max(earlier[:2])  # a queue starts with easy negatives, so the loss may rise at first
    if late > 0.98 * chance or (late > 0.995 * early and late > 0.85 * chance):
        return [
            f"Training has stalled: the loss went from {early:.2f} to {late:.2f}, and chance is {chance:.2f}. Try a "
            "rate ten times higher or lower (--set lr=...), milder views (--domain upright), or a longer run."
        ]
    return []


def _spikes(history: list[Row]) -> list[str]:
    rows = [row for row in history if PEAK in row]
    for number, row in enumerate(rows[10:], 10):
        usual = statistics.median(earlier[PEAK] for earlier in rows[number - 10 : number])
        if row[PEAK] > 20 * usual > 0:
            return [
                f"The first layers' gradient spiked to {row[PEAK] / usual:.0f} times its usual size near step "
                f"{row['step']:,}, which can quietly cost accuracy. Lower the rate (--set lr=...), and keep a "
                "transformer's patch projection frozen."
            ]
    return []
