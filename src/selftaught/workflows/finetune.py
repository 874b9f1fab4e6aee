"""Make a classifier from labels."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from torch import nn

from selftaught.data.labels.classes import read_splits
from selftaught.data.store import open_store
from selftaught.data.survey import typical_side
from selftaught.engine.distributed.worker import distributed
from selftaught.errors import unknown
from selftaught.evaluation.splits import draw_per_class
from selftaught.method import Finetune
from selftaught.method.supervised.finetune import FinetuneSettings
from selftaught.model.calibration import calibrate, rebase
from selftaught.model.registry import ModelName, open_model
from selftaught.settings import Overrides
from selftaught.workflows import evidence, verdicts
from selftaught.workflows.dense_tasks import TASKS
from selftaught.workflows.exam import Exam, unseen
from selftaught.workflows.finetune_dense import finetune_dense
from selftaught.workflows.finetuned import Finetuned
from selftaught.workflows.labelled import Labelled, chosen_labels, with_probe
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import open_run
from selftaught.workflows.stage import Stage
from selftaught.workflows.start import origin_of, stored_side, weights_digest

PROBE_LABELS = 3000  # enough to start the classifier from


@distributed
def finetune(
    model: ModelName,
    train: str | Path,
    out: str | Path,
    *,
    test: str | Path | None = None,
    task: str | None = None,
    labels_per_class: int | None = None,
    label_fraction: float | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    domain: str | None = None,
    seed: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
    processes: int | None = None,
    config: str | Path | None = None,
    set: Overrides | None = None,
) -> Finetuned:
    """Train all of `model` on `train`, and save the classifier in `out`. `test` is scored once, at the end.

    The classifier starts as a linear probe, so that its first gradients do not wreck the features.
    With `task` "segment", labels are a folder of images and masks; with "detect", a COCO JSON file.
    """
    arguments = dict(locals())
    request = Request.read(arguments)
    if task in TASKS:
        return finetune_dense(TASKS[task], request, arguments)
    if task not in (None, "classify"):
        raise unknown("task", str(task), ["classify", *TASKS])
    request.check(Finetune)
    known, asked = read_splits(train, test)
    known = chosen_labels(known, request.flags)
    start = open_model(model, known.files, request.flags.size, backbone, device, request.flags.seed)
    asked = asked and unseen(asked, start)
    start.domain = request.flags.domain or start.domain
    origin = origin_of(model, start)

    with open_run(out, "finetune") as run:
        run.expect(request.identity())
        run.expect_content("starting weights", weights_digest(start))
        side = stored_side(start.preprocessing.size, typical_side(known.files))
        data = Labelled.of(known, open_store(known.files, side, start.preprocessing.pixels), asked)
        data.require_classes()
        run.expect_content("labels or images", data.digest())
        exam = Exam.of(asked, data.store)
        if run.finished(exam):
            return replace(run.result(Finetuned), out=str(run.folder))

        chosen = request.configure(Finetune, start, len(data), origin, start.device, run)
        assert isinstance(chosen.settings, FinetuneSettings)
        start.cut_head(chosen.settings.head_layer)
        source = data.source(start.device)
        if not chosen.settings.freeze_norm:
            if origin == "trained":
                rebase(start, source)
            calibrate(start, source)
        count = max(2, PROBE_LABELS // len(known.classes))
        some = data.take(draw_per_class(data.labels.targets, count, np.random.default_rng(0)))
        tuned = with_probe(start, some.features(start), some.labels)
        tuned.note_labelled(data.labels.files)
        data.announce()
        run.begin()
        stage = Stage("Fine-tuning", Finetune(tuned, chosen.settings), source, chosen.runtime, request.flags.seed)
        stage.announce(f"{origin} weights")
        outcome = stage.run(run.folder, request.budget)

        marked = exam.mark(tuned) if exam else None
        done = Finetuned(
            out=str(run.folder),
            classes=list(known.classes),
            labels=len(data),
            skipped=data.store.files.skipped + (exam.skipped if exam else []),
            steps=outcome.steps,
            images_per_second=outcome.images_per_second,
            warnings=outcome.warnings,
            **(asdict(marked.scores) if marked else {}),
        )
        evidence.publish(
            run,
            command_line("finetune", arguments),
            verdicts.on_classifier(marked),
            evidence.of_training(stage, outcome, start, tuned, data.labels),
            evidence.of_marks(marked, "test images"),
            evidence.of_curves(exam.curves({"before": start}, some) if exam else {}),
            evidence.of_skipped(done.skipped),
        )
        run.finish(asdict(done), exam)
        return done
