"""Sharing a study's budget among its cells."""

from typing import NamedTuple

from selftaught.console import counted, duration, say, warn
from selftaught.engine import Budget
from selftaught.engine.loop import seconds_per_step
from selftaught.errors import UserError
from selftaught.experiments.cells import TUNING_SHARE, Trial
from selftaught.experiments.declaration import Study
from selftaught.method import Method
from selftaught.model.timing import seconds_per_image

PROBE_SECONDS = 3
FAILURES = UserError, RuntimeError, ValueError, MemoryError  # that end a cell, but not the study


class Cost(NamedTuple):
    """What one cell costs, in seconds."""

    pretraining: float  # for each image that it sees
    training: float  # in all the stages that it does not share, for each image of the study's length
    scoring: float
    batch_size: int


def measure_costs(trials: list[Trial], scored_images: int) -> list[Cost]:
    """Time a few steps of each cell. A pretraining that several share is charged to the first."""
    paces: dict[str, tuple[float, float, int]] = {}
    charged = set[str]()
    costs = []
    for trial in trials:
        route, key = trial.route, trial.key()
        pretraining, embedding, batch_size = paces[key] = paces.get(key) or _pace(trial)
        passes = 1 if route.supervised else TUNING_SHARE * (bool(route.labels) + route.distilled)
        training = 3 * embedding * passes  # a step on labels costs about three passes forward
        if not route.supervised and key not in charged:
            training += pretraining
            charged.add(key)
        costs.append(Cost(pretraining, training * route.length, PROBE_SECONDS + embedding * scored_images, batch_size))
    return costs


def share_out(study: Study, costs: list[Cost], budget: Budget, seeds: int, epoch: int) -> list[float]:
    """Return the images that each cell's pretraining sees, before its own `length`. Equal time is the first cell's."""
    first = next((cost.pretraining for cost in costs if cost.pretraining), 1.0)
    shares = [first / (cost.pretraining or first) if study.equal == "time" else 1.0 for cost in costs]
    if budget.steps or budget.epochs:
        unit = budget.steps * costs[0].batch_size if budget.steps else (budget.epochs or 0) * epoch
    else:
        left = budget.seconds_left() / seeds
        training = max(left - sum(cost.scoring for cost in costs), left / 4, 1e-3)
        unit = training / (sum(cost.training * share for cost, share in zip(costs, shares, strict=True)) or 1)
        unit = unit if budget.minutes else min(unit, Method.epochs * epoch)
    return [unit * share for share in shares]


def announce(study: Study, trials: list[list[Trial]], costs: list[Cost], seen: list[float], epoch: int) -> None:
    """Print the size of the grid and about how long it takes. `trials` has a row for each seed."""
    seconds = len(trials) * sum(cost.training * count + cost.scoring for cost, count in zip(costs, seen, strict=True))
    seen = [count * trial.route.length for count, trial in zip(seen, trials[0], strict=True)]
    epochs = " to ".join(dict.fromkeys(f"{extreme(seen) / epoch:.3g}" for extreme in (min, max)))
    grid = f"{counted(len(costs), 'cell')} x {counted(len(trials), 'seed')}"
    say(f"{study.question}\n{grid} x {epochs} epochs: about {duration(seconds)}.")
    if min(count / cost.batch_size for cost, count in zip(costs, seen, strict=True)) < 100:
        warn("Some cells get under 100 steps, which shows little. Give more --minutes, or a smaller --backbone.")


def _pace(trial: Trial) -> tuple[float, float, int]:
    """Measure the seconds to pretrain on an image and to embed one, and return them with the batch size."""
    try:
        stage = trial.pretraining()
        batch_size = stage.method.settings.batch_size
        embedding = seconds_per_image(stage.model, 32)
        step = seconds_per_step(stage.method, stage.source, stage.model.device, stage.runtime)
    except FAILURES:  # it comes again, and is reported, in the cell's turn
        return 0.0, 0.0, 64
    return step / batch_size, embedding, batch_size
