"""One stretch of training that ends in a saved model. Every training command is made of these."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from selftaught.atomic import read_sealed, write_sealed
from selftaught.console import say
from selftaught.data.batches import Images, Mixed
from selftaught.data.shards.stream import Stream
from selftaught.engine import Budget, Outcome, Runtime, train
from selftaught.engine.distributed import group
from selftaught.engine.monitors import TASK_SAMPLE, Monitor, Row, check_health, score_own_task
from selftaught.engine.records import CHECKPOINT
from selftaught.errors import UserError
from selftaught.method import Method
from selftaught.model import Model, save
from selftaught.model.calibration import calibrate
from selftaught.model.folder import read_weights
from selftaught.model.task_nets import save_task_net
from selftaught.views import DOMAINS
from selftaught.views.thumbnails import thumbnail

OUTCOME = "outcome.json"
Score = Callable[[Model], Row]


@dataclass(frozen=True)
class Stage:
    title: str
    method: Method
    source: Images | Mixed | Stream
    runtime: Runtime
    seed: int

    @property
    def images(self) -> Images:
        """That monitors and reports may read in any order."""
        if isinstance(self.source, Stream):
            return self.source.sample
        return self.source.unlabelled if isinstance(self.source, Mixed) else self.source

    def announce(self, origin: str) -> None:
        model, settings = self.method.model, self.method.settings
        crew = f", in {group.size()} processes" * (group.size() > 1)
        local = f" and {settings.augment.local_views} x {self.method.sides[1]} px" * (settings.augment.local_views > 0)
        own = {k: v for k, v in vars(settings).items() if k not in ("augment", "optim", "batch_size") and v is not None}
        say(
            f"Plan: {self.method.name} on {model.architecture.name} from {origin}, on {self.images.device}{crew}.\n"
            f"  {len(self.source):,} {model.architecture.channels}-channel images at {model.preprocessing.size} px; "
            f"views {settings.augment.views} x {self.method.sides[0]} px{local}; batch {settings.batch_size}; "
            f"{settings.optim.optimizer}\n"
            f"  {' '.join(f'{key}={value}'.lower() for key, value in own.items()) or 'no settings of its own'}\n"
            f"  domain {model.domain}: {DOMAINS[model.domain]}"
        )

    def run(
        self,
        folder: Path,
        budget: Budget,
        watch: bool = True,
        score: Score | None = None,
        held_out: Images | None = None,
    ) -> Outcome:
        """Train `method.model` in place and save it; or resume; or, if that is done, load it."""
        model = self.method.model.place(self.images.device)
        if outcome := saved_outcome(folder):
            try:
                read_weights(model, folder / "model.safetensors")
            except UserError as error:
                raise UserError(f"{error} {_remedy(folder)}") from error
            (folder / CHECKPOINT).unlink(missing_ok=True)  # a kill may have left it
            return outcome
        monitor = Monitor(lambda: check_health(model, self.images, score)) if watch else None
        outcome = train(
            self.method, self.source, folder, budget, model.device, self.seed, self.runtime, monitor, self.title
        )
        if self.method.task:
            count = min(TASK_SAMPLE, max(64, outcome.steps * self.method.settings.batch_size // 20))
            task, pictures = score_own_task(self.method, held_out or self.images, count)
            shown = {name: [thumbnail(image) for image in images[:6]] for name, images in pictures.items()}
            outcome = replace(outcome, task=task | {"held_out": int(held_out is not None)}, pictures=shown)
        if self.method.task_net:
            save_task_net(self.method.task_net, folder)
        if self.method.needs_calibration():
            calibrate(model, self.images)
        save(model, folder)
        write_sealed(folder / OUTCOME, asdict(outcome))
        (folder / CHECKPOINT).unlink()
        return outcome


def saved_outcome(folder: Path) -> Outcome | None:
    return Outcome(**read_sealed(folder / OUTCOME, _remedy(folder))) if (folder / OUTCOME).exists() else None


def _remedy(folder: Path) -> str:
    return f"Restore it from a copy, or delete {folder / OUTCOME} to train this stage again."
