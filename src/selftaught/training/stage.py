"""One stretch of training on images that ends in a saved model. Every training command is made of these."""

import hashlib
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
from selftaught.engine.plan import usual_steps
from selftaught.engine.records import CHECKPOINT
from selftaught.errors import UserError
from selftaught.method import Method
from selftaught.model import Model, save
from selftaught.model.calibration import calibrate
from selftaught.model.folder import read_weights
from selftaught.model.task_nets import save_task_net
from selftaught.nets.backbones import licence
from selftaught.nets.freezing import merge
from selftaught.reporting import sections
from selftaught.views import DOMAINS
from selftaught.views.thumbnails import thumbnail

OUTCOME = "outcome.json"
Score = Callable[[Model], Row]


@dataclass(frozen=True)
class Stage:
    """A method with its images, ready to train. `recipes` builds one."""

    title: str
    method: Method
    source: Images | Mixed | Stream
    runtime: Runtime
    seed: int

    @property
    def model(self) -> Model:
        return self.method.model

    @property
    def images(self) -> Images:
        """Monitors and reports read these images, in any order. Of a stream, they are a sample."""
        if isinstance(self.source, Stream):
            return self.source.sample
        return self.source.unlabelled if isinstance(self.source, Mixed) else self.source

    @property
    def usual_steps(self) -> int:
        """The stage takes so many steps when time is no limit."""
        return usual_steps(type(self.method), len(self.source) // self.method.settings.batch_size)

    def announce(self, weights: str) -> None:
        """Print the plan. `weights` says where the starting weights came from."""
        model, settings, sides = self.model, self.method.settings, self.method.sides
        processes = f", in {group.size()} processes" * (group.size() > 1)
        local = f" and {settings.augment.local_views} x {sides[1]} px" * (settings.augment.local_views > 0)
        own = {k: v for k, v in vars(settings).items() if k not in ("augment", "optim", "batch_size") and v is not None}
        say(
            f"Plan: {self.method.name} on {model.architecture.name} from {weights} weights, "
            f"on {self.images.device}{processes}.\n"
            f"  {len(self.source):,} {model.architecture.channels}-channel images at {model.preprocessing.size} px; "
            f"views {settings.augment.views} x {sides[0]} px{local}; batch {settings.batch_size}; "
            f"{settings.optim.optimizer}\n"
            f"  {' '.join(f'{key}={value}'.lower() for key, value in own.items()) or 'no settings of its own'}\n"
            f"  domain {model.domain}: {DOMAINS[model.domain]}"
        )
        if weights != "random" and (terms := licence(model.architecture)):  # a run's may descend from them
            whose = "the starting" if model.architecture.licence else f"{model.architecture.name}'s public"
            say(f"  licence of {whose} weights: {terms}")

    def run(
        self, folder: Path, budget: Budget, watch: bool = True, score: Score | None = None, test: Images | None = None
    ) -> Outcome:
        """Train the model in place and save it in `folder`; or resume that; or, if it is done, load the weights.

        `watch` monitors the model's health, with any further figures from `score`.
        A method with a task of its own, such as filling holes, is scored on the `test` images.
        """
        model = self.model.place(self.images.device)
        if outcome := saved_outcome(folder):
            merge(model.backbone)
            try:
                read_weights(model, folder / "model.safetensors")
            except UserError as error:
                raise UserError(f"{error} {_remedy(folder)}") from error
            (folder / CHECKPOINT).unlink(missing_ok=True)  # a kill may have left it
            return outcome
        monitor = Monitor(lambda: check_health(model, self.images, score)) if watch else None
        order = hashlib.sha256(self.images.store.hashes[self.images.rows].tobytes()).hexdigest()[:16]
        outcome = train(
            self.method, self.source, folder, budget, model.device, self.seed, self.runtime, monitor, self.title, order
        )
        merge(model.backbone)
        if self.method.task:
            count = min(TASK_SAMPLE, max(64, outcome.steps * self.method.settings.batch_size // 20))
            task, pictures = score_own_task(self.method, test or self.images, count)
            shown = {name: [thumbnail(image) for image in images[:6]] for name, images in pictures.items()}
            outcome = replace(outcome, task=task | {"held_out": int(test is not None)}, pictures=shown)
        if self.method.task_net:
            save_task_net(self.method.task_net, folder)
        if self.method.needs_calibration():
            calibrate(model, self.images)
        save(model, folder)
        write_sealed(folder / OUTCOME, asdict(outcome))
        (folder / CHECKPOINT).unlink()
        return outcome

    def section(self, outcome: Outcome, before: Model) -> sections.Section:
        """Return what the report shows of this stage, which began with the model `before`."""
        model = self.model
        facts = {
            "backbone": model.architecture.name,
            "images": f"{len(self.source):,} at {model.preprocessing.size} px",
        }
        return (
            sections.of_outcome(self.method, outcome, facts, model.device)
            | sections.of_features(self.images, before, model, model.classes)
            | sections.of_views(self.method, self.images)
        )


def saved_outcome(folder: Path) -> Outcome | None:
    """Return the outcome of the stage in this folder, if it is finished."""
    return Outcome(**read_sealed(folder / OUTCOME, _remedy(folder))) if (folder / OUTCOME).exists() else None


def _remedy(folder: Path) -> str:
    return f"Restore it from a copy, or delete {folder / OUTCOME} to train this stage again."
