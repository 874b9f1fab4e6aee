"""One stretch of training that ends in a saved model. Every training command is made of these."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from selftaught.atomic import write_json
from selftaught.console import say
from selftaught.data.batches import Images, Mixed
from selftaught.engine import Budget, Outcome, Runtime, train
from selftaught.engine.monitors import Monitor, Row, calibrate
from selftaught.engine.records import CHECKPOINT
from selftaught.method import Method
from selftaught.model import Model, save
from selftaught.model.folder import read_weights
from selftaught.views import DOMAINS

OUTCOME = "outcome.json"


@dataclass(frozen=True)
class Stage:
    title: str
    method: Method
    source: Images | Mixed
    runtime: Runtime
    seed: int

    @property
    def images(self) -> Images:
        return self.source.unlabelled if isinstance(self.source, Mixed) else self.source

    def announce(self, origin: str) -> None:
        model, settings = self.method.model, self.method.settings
        say(
            f"Plan: {self.method.name} on {model.architecture.name} from {origin}, on {self.images.device}.\n"
            f"  {len(self.source):,} {model.architecture.channels}-channel images at {model.preprocessing.size} px; "
            f"views {settings.augment.views} x {self.method.sides[0]} px; batch {settings.batch_size}; "
            f"{settings.optim.optimizer}\n"
            f"  domain {model.domain}: {DOMAINS[model.domain]}"
        )

    def run(
        self, folder: Path, budget: Budget, watch: bool = True, score: Callable[[Model], Row] | None = None
    ) -> Outcome:
        """Train `method.model` in place and save it; or resume; or, if that is done, load it."""
        model = self.method.model.place(self.images.device)
        if (folder / OUTCOME).exists():
            read_weights(model, folder / "model.safetensors")
            return Outcome(**json.loads((folder / OUTCOME).read_text()))
        monitor = Monitor(model, self.images, score) if watch else None
        outcome = train(
            self.method, self.source, folder, budget, model.device, self.seed, self.runtime, monitor, self.title
        )
        if self.method.needs_calibration():
            calibrate(model, self.images)
        save(model, folder)
        write_json(folder / OUTCOME, asdict(outcome))
        (folder / CHECKPOINT).unlink()
        return outcome
