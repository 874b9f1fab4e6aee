"""Fine-tune for segmentation or detection."""

import copy
import hashlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from selftaught.console import say
from selftaught.data.batches import WithTargets
from selftaught.data.files import report_skipped
from selftaught.data.store import open_store
from selftaught.data.survey import typical_side
from selftaught.devices import seeded
from selftaught.errors import require
from selftaught.method.supervised.dense import DenseSettings
from selftaught.model.calibration import calibrate, rebase
from selftaught.model.folder import read_weights
from selftaught.model.registry import open_model, working_size
from selftaught.model.task_nets import WEIGHTS
from selftaught.settings import convert
from selftaught.workflows import evidence
from selftaught.workflows.dense_tasks import DRAWN, Annotated
from selftaught.workflows.finetuned import Finetuned
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import open_run
from selftaught.workflows.stage import Stage
from selftaught.workflows.start import copies_of_test, origin_of, stored_side, weights_digest


def finetune_dense(task: type[Annotated], request: Request, arguments: dict[str, Any]) -> Finetuned:
    flags, kind = request.flags, task.method
    request.check(kind)
    require(not flags.labels_per_class, "An image can hold several classes, so use --label-fraction here.")
    binary = convert("binary", request.overrides.get("binary", False), bool)
    known = task.read(arguments["train"], binary)
    asked = task.read(arguments["test"], binary, known.labels) if arguments["test"] else None
    model = open_model(
        arguments["model"], known.files, flags.size, arguments["backbone"], arguments["device"], flags.seed
    )
    origin, side = origin_of(arguments["model"], model), typical_side(known.files)
    model.domain = flags.domain or model.domain
    model.cut_head(0)

    with open_run(arguments["out"], "finetune") as run:
        run.expect(request.identity() | {"task": kind.name})
        run.expect_content("starting weights", weights_digest(model))
        largest = 256 if model.device.type == "cpu" else 512
        model.set_size(
            flags.size or run.choose("size", lambda: working_size(model.architecture.name, side, False, largest))
        )
        store = open_store(known.files, stored_side(model.preprocessing.size, side), model.preprocessing.pixels)
        report_skipped(store.files.skipped)
        known = known.take(np.flatnonzero(np.isin(known.files.names, store.files.names)))
        targets = known.targets(store.images.shape[-1])
        rows = np.flatnonzero(~copies_of_test(store, asked.files if asked else None, "labelled"))
        count = max(2, round((flags.label_fraction or 1) * len(rows)))
        rows = np.sort(np.random.default_rng(flags.seed).permutation(rows)[:count])
        require(len(rows) > 1, "Training needs at least two labelled images that are not test images.")
        run.expect_content(
            "labels or images", hashlib.sha256(store.hashes[rows].tobytes() + targets[rows].tobytes()).hexdigest()
        )

        if run.finished(asked):
            return replace(run.result(Finetuned), out=str(run.folder))

        config = request.configure(kind, model, len(rows), origin, model.device, run)
        assert isinstance(config.settings, DenseSettings)
        source = WithTargets(store, model.device, rows, targets[rows])
        if not config.settings.freeze_norm:
            if origin == "trained":
                rebase(model, source)
            calibrate(model, source)
        before = copy.deepcopy(model)
        with seeded(flags.seed):
            method = kind(model, config.settings, known.classes).to(model.device)
        say(f"{len(rows):,} images, with {known.summary()}")
        run.begin()
        stage = Stage("Fine-tuning", method, source, config.runtime, flags.seed)
        stage.announce(f"{origin} weights")
        outcome = stage.run(run.folder, request.budget)

        net: Any = method.task_net
        read_weights(net, run.folder / WEIGHTS)  # as `predict` will have it, before batch norm was measured again
        shown, skipped = asked or known.take(rows[:DRAWN]), store.files.skipped + (asked.files.skipped if asked else [])
        report_skipped(asked.files.skipped if asked else [])
        scores, pictures = shown.mark(net, skipped)
        done = Finetuned(
            str(run.folder),
            list(known.classes),
            len(rows),
            skipped,
            outcome.steps,
            outcome.images_per_second,
            outcome.warnings,
        )
        done = replace(done, **scores) if asked else done
        sections = evidence.of_training(stage, outcome, before, model), evidence.of_skipped(skipped), {"task": pictures}
        evidence.publish(run, command_line("finetune", arguments), done.verdict(), *sections)
        run.finish(asdict(done), asked)
        return done
