"""Sharing the time of `fit` between pretraining and the candidates."""

from selftaught.console import duration, warn
from selftaught.engine import Budget
from selftaught.model import Model
from selftaught.model.timing import seconds_per_image

CANDIDATES_SHARE = 0.6  # the candidates' training, against that of pretraining
REPORT_IMAGES = 2500  # that the report, and starting each stage, pass through the network


def pretraining_budget(budget: Budget, start: Model, native: Model | None, labels: int, tests: int) -> Budget:
    """Return pretraining's share of the time that scoring the candidates leaves."""
    if budget.steps or budget.epochs:
        return budget
    # Each candidate reads every label once, and each fine-tuning reads its own twice more as it starts.
    scoring = (15 * labels + 3 * tests + REPORT_IMAGES) * seconds_per_image(start)
    scoring += (labels + tests) * seconds_per_image(native) if native else 0
    left = budget.seconds_left()
    if scoring > 0.6 * left:
        warn(
            f"Scoring these labels takes about {duration(scoring)}, so the run will overshoot. Give it more --minutes."
        )
    return budget.cut_to(max(left - scoring, 0.4 * left, 1) / (1 + CANDIDATES_SHARE))
