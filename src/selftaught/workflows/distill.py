"""Teach a smaller or better student from unlabelled images."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from torch import nn

from selftaught.console import warn
from selftaught.data.batches import Images, Mixed
from selftaught.data.files import Skipped, sample_rows
from selftaught.data.labels.classes import read_labels, read_splits
from selftaught.data.survey import typical_side
from selftaught.devices import pick_device, seeded
from selftaught.engine.distributed.worker import distributed
from selftaught.errors import require
from selftaught.evaluation.probes import regress
from selftaught.method import Distill
from selftaught.method.supervised.distill import DistillSettings
from selftaught.model import Model
from selftaught.model.calibration import rebase, whole_images
from selftaught.model.registry import ModelName, is_saved, open_model, working_size
from selftaught.settings import Overrides
from selftaught.workflows import evidence, verdicts
from selftaught.workflows.exam import Exam, all_skipped, unseen
from selftaught.workflows.labelled import Labelled, chosen_labels
from selftaught.workflows.pretrain import starting_model
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import open_run
from selftaught.workflows.sources import unlabelled_files
from selftaught.workflows.stage import Stage
from selftaught.workflows.start import largest, start_from, store_like, weights_digest


@dataclass(frozen=True)
class Distilled:
    out: str
    images: int
    skipped: list[Skipped]
    backbone: str
    parameters: int
    teacher_parameters: int
    steps: int
    images_per_second: float
    warnings: list[str]
    teacher_accuracy: float | None = None  # this and the rest are on the test images, if there are any
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    recall: dict[str, float] | None = None


@distributed
def distill(
    model: ModelName,
    images: str | Path,
    out: str | Path,
    *,
    backbone: str | nn.Module | None = None,
    weights: str | Path | None = None,
    train: str | Path | None = None,
    test: str | Path | None = None,
    labels_per_class: int | None = None,
    label_fraction: float | None = None,
    size: int | None = None,
    teacher_size: int | None = None,
    teacher_backbone: str | nn.Module | None = None,
    batch_size: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    domain: str | None = None,
    seed: int | None = None,
    device: str | None = None,
    processes: int | None = None,
    config: str | Path | None = None,
    set: Overrides | None = None,
) -> Distilled:
    """Train the student `backbone` to give what the teacher `model` gives: its classes, or else its features.

    `train` mixes true labels in. `test` is scored once, at the end.
    """
    arguments = dict(locals())
    request = Request.read(arguments)
    request.check(Distill)
    with open_run(out, "distill") as run:
        files, where = unlabelled_files(run, images, Distill), pick_device(device)
        if not is_saved(model) and teacher_size is None:
            teacher_size = working_size(str(model).partition(":")[2], typical_side(files), True, largest(where))
        teacher = open_model(model, files, teacher_size, teacher_backbone, str(where))
        labelled = train or test
        require(teacher.classes or not labelled, "--train and --test need a teacher with classes. Fine-tune it first.")
        known, asked = read_splits(train, test, teacher.classes) if train else (None, None)
        known = chosen_labels(known, request.flags) if known else None
        asked = asked or (read_labels(test, teacher.classes) if test else None)

        run.expect(request.identity() | {"teacher_size": teacher.preprocessing.size})
        run.expect_content("teacher weights", weights_digest(teacher))
        start = start_from(run, files, request.flags, backbone, Distill, where, asked.files if asked else None, teacher)
        data = Labelled.of(known, store_like(start.store, known.files), asked) if known else None
        run.expect_content("labels", data.digest() if data else "")
        exam = Exam.of(asked and unseen(asked, teacher, start.model), start.store)
        if run.finished(exam):
            return replace(run.result(Distilled), out=str(run.folder))

        student, before, unlabelled = start.model, starting_model(start), Images(start.store, where, start.rows)
        chosen = request.configure(Distill, student, len(unlabelled), start.origin, where, run)
        assert isinstance(chosen.settings, DistillSettings)
        with seeded(request.flags.seed):
            method = Distill(student, chosen.settings, teacher)
        if start.origin != "random":
            student.place(where)  # its new head too
            if not chosen.settings.freeze_norm:
                rebase(student, unlabelled)
            fit_last_layer(student, teacher, unlabelled)
        source = Mixed(unlabelled, data.source(where)) if data else unlabelled
        student.labelled |= teacher.labelled
        if data:
            student.note_labelled(data.labels.files)
        if backbone is None and _parameters(student) > _parameters(teacher):
            warn(f"The student, {student.architecture.name}, is larger than its teacher. --backbone chooses another.")
        run.begin()
        stage = Stage("Distilling", method, source, chosen.runtime, request.flags.seed)
        stage.announce(f"{start.weights} weights")
        outcome = stage.run(run.folder, request.budget)

        marked = exam.mark(student) if exam else None
        done = Distilled(
            out=str(run.folder),
            images=len(unlabelled),
            skipped=all_skipped(start.store, data, exam),
            backbone=student.architecture.name,
            parameters=_parameters(student),
            teacher_parameters=_parameters(teacher),
            steps=outcome.steps,
            images_per_second=outcome.images_per_second,
            warnings=outcome.warnings,
            teacher_accuracy=exam.mark(teacher).scores.accuracy if exam else None,
            **(asdict(marked.scores) if marked else {}),
        )
        evidence.publish(
            run,
            command_line("distill", arguments),
            verdicts.on_student(done.parameters, done.teacher_parameters, done.accuracy, done.teacher_accuracy),
            evidence.of_training(stage, outcome, before, student),
            evidence.of_marks(marked, "test images"),
            evidence.of_skipped(done.skipped),
        )
        run.finish(asdict(done), exam)
        return done


def fit_last_layer(student: Model, teacher: Model, source: Images, count: int = 512) -> None:
    """Regress the teacher's outputs on the student's features, so that a blank layer's gradients do not wreck them."""
    items = np.sort(sample_rows(len(source), count))
    x = student.features(whole_images(source, items, student.preprocessing.size))
    batches = whole_images(source, items, teacher.preprocessing.size)
    y = teacher.features(batches, teacher.logits if teacher.classes else None)
    weight, bias = regress(x, y if teacher.classes else y - y.mean(0))
    last = student.classifier if teacher.classes else student.head.get_submodule("0.0")
    last.load_state_dict({"weight": weight, "bias": bias})


def _parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.backbone.parameters())
