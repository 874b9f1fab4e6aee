"""Teach a smaller or better student from unlabelled images."""

from dataclasses import asdict, dataclass

from selftaught.commands import command
from selftaught.commands.options import DistillOptions
from selftaught.console import warn
from selftaught.data.files import Files, Skipped
from selftaught.data.labels.classes import read_labels
from selftaught.data.survey import typical_side
from selftaught.devices import pick_device
from selftaught.engine.distributed.worker import distributed
from selftaught.errors import require
from selftaught.method import Distill
from selftaught.model import Model
from selftaught.model.network import weights_digest
from selftaught.model.registry import for_training, is_saved, open_model
from selftaught.model.size import working_size
from selftaught.nets.readouts import OneClass
from selftaught.reporting import sections
from selftaught.runs.folder import open_run
from selftaught.runs.request import Request
from selftaught.tasks import CLASSIFY, task_of
from selftaught.tasks.base import SelfFitting
from selftaught.tasks.labelled import Labelled
from selftaught.tasks.splits import all_skipped, unseen
from selftaught.training import recipes
from selftaught.training.setup import start_from, unlabelled_files


@dataclass(frozen=True)
class Distilled:
    """The result of `distill`."""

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


@command(DistillOptions)
@distributed
def distill(options: DistillOptions) -> Distilled:
    """Train the student `backbone` to give what the teacher `model` gives: its classes, or else its features.

    `train` mixes true labels in. `test` is scored once, at the end.
    """
    request = Request.read(options)
    request.check(Distill)
    files = unlabelled_files(options.images)
    teacher = _open_teacher(options, files)
    labelled = options.train or options.test
    require(teacher.classes or not labelled, "--train and --test need a teacher with classes. Fine-tune it first.")
    if teacher.classes and teacher.readout != OneClass(teacher.classes):
        warn("The student gets no threshold, so it does not keep the teacher's promise of --recall.")
    train_labels, test_labels = (
        CLASSIFY.read(options.train, request, teacher.classes) if options.train else (None, None)
    )
    test_labels = test_labels or (read_labels(options.test, teacher.classes, options.hints) if options.test else None)

    with open_run(options.out, options, request.identity() | {"teacher_size": teacher.preprocessing.size}) as run:
        run.expect_content("teacher weights", weights_digest(teacher))
        start = start_from(run, files, request, Distill, test_labels.files if test_labels else None, teacher)
        train = Labelled.of(train_labels, start.store, test_labels) if train_labels else None
        test = Labelled.of(unseen(test_labels, teacher, start.model), start.store) if test_labels else None
        run.expect_content("labels", train.digest() if train else "")
        if earlier := run.earlier_result(Distilled, test):
            return earlier

        stage = recipes.distillation(start.model, start.origin, teacher, start.images, train, request, run)
        student = stage.model
        if options.backbone is None and student.backbone_parameters() > teacher.backbone_parameters():
            warn(f"The student, {student.architecture.name}, is larger than its teacher. --backbone chooses another.")
        stage.announce(start.weights)
        run.begin()
        outcome = stage.run(run.folder, request.budget)

        predictions = test.predict(student) if test else None
        result = Distilled(
            out=str(run.folder),
            images=len(start.images),
            skipped=all_skipped(start.store, train, test),
            backbone=student.architecture.name,
            parameters=student.backbone_parameters(),
            teacher_parameters=teacher.backbone_parameters(),
            steps=outcome.steps,
            images_per_second=outcome.images_per_second,
            warnings=outcome.warnings,
            teacher_accuracy=test.predict(teacher).scores.accuracy if test else None,
            **(asdict(predictions.scores) if predictions else {}),
        )
        scores = predictions.section() if predictions else {}
        skipped = sections.of_skipped(result.skipped)
        run.write_report(_verdict(result), stage.section(outcome, start.baseline()), scores, skipped)
        return run.finish(result)


def _open_teacher(options: DistillOptions, files: Files) -> Model:
    """Open the teacher. It runs in every step, so a stock one takes the size for training."""
    device = pick_device(options.device)
    size = options.teacher_size
    if size is None and not is_saved(options.model):
        size = working_size(str(options.model).partition(":")[2], typical_side(files), True, "train", device)
    has_bank = isinstance(task_of(options.model), SelfFitting)
    require(not has_bank, "An anomaly model cannot be distilled: its answers come from its bank of patches.")
    return for_training(open_model(options.model, files, size, options.teacher_backbone, str(device)), files)


def _verdict(result: Distilled) -> str:
    student, teacher = result.parameters / 1e6, result.teacher_parameters / 1e6
    size = f"With {student:.1f} million parameters to the teacher's {teacher:.1f} million"
    if result.accuracy is None:
        return f"{size}, the student is trained, but not measured: evaluate it against the teacher."
    scores = f"{result.accuracy:.1%} of the test images, and the teacher on {result.teacher_accuracy:.1%}"
    return f"{size}, the student is right on {scores}."
