"""Make a classifier, a segmenter or a detector from labels."""

import copy
from dataclasses import dataclass, field

from selftaught.commands import command
from selftaught.commands.options import FinetuneOptions
from selftaught.console import say
from selftaught.data.files import Skipped
from selftaught.engine.distributed.worker import distributed
from selftaught.model.network import weights_digest
from selftaught.model.registry import for_training, is_random, open_model
from selftaught.reporting import sections
from selftaught.runs.folder import open_run
from selftaught.runs.request import Request
from selftaught.tasks import task_named
from selftaught.tasks.label_order import keep_label_order
from selftaught.tasks.splits import left_unscored, unseen
from selftaught.training import recipes
from selftaught.training.setup import origin_of


@dataclass(frozen=True)
class Finetuned:
    """The result of `finetune`. The metrics are the task's, on the test images if there are any."""

    out: str
    classes: list[str]
    labels: int
    skipped: list[Skipped]
    steps: int
    images_per_second: float
    warnings: list[str]
    verdict: str = ""
    accuracy: float | None = None  # this and the next two: of a classifier
    balanced_accuracy: float | None = None
    recall: dict[str, float] | None = None
    miou: float | None = None  # this and the next: of a segmenter
    iou: dict[str, float] | None = None
    ap: float | None = None  # this and the next: of a detector, as COCO defines them
    ap50: float | None = None
    held_out: int = 0  # of `labels`, those that judged the fine-tuned classifier against its probe
    probe_kept: bool = False  # the classifier is that probe, since fine-tuning did worse
    left_out: list[Skipped] = field(default_factory=list)  # copies, and test images whose labels `model` has learned


@command(FinetuneOptions)
@distributed
def finetune(options: FinetuneOptions) -> Finetuned:
    """Train all of `model` on `train`, and save the result in `out`. `test` is scored once, at the end.

    A classifier that does worse than the linear probe that it began from is replaced by that probe.
    With `task` "segment", labels are a folder of images and masks; with "detect", a COCO JSON file.
    """
    request = Request.read(options)
    task = task_named(options.task)
    request.check(task.method)
    train_labels, test_labels = task.read(options.train, request)
    size, backbone = request.options.size, request.options.backbone
    model = open_model(options.model, train_labels.files, size, backbone, options.device, request.seed)
    model = for_training(model, train_labels.files)
    model.domain = request.options.domain or model.domain
    origin = origin_of(model, is_random(options.model))

    with open_run(options.out, options, request.identity() | {"task": task.name}) as run:
        keep_label_order(run)
        scored = test_labels and unseen(test_labels, model)
        learned = left_unscored(test_labels, scored) if test_labels and scored else []
        train, test = task.load(model, train_labels, scored, request, run)
        run.expect_content("starting weights", weights_digest(model))
        run.expect_content("labels or images", train.digest())
        if earlier := run.earlier_result(Finetuned, test):
            return earlier
        say(train.summary())

        guard = task.guard(train, run)
        stage = recipes.finetuning(model, origin, guard.train, request, task, run)
        if guard.held_out:  # they choose the model, so they cannot score it either
            stage.model.labelled |= guard.held_out.marks()
        before = copy.deepcopy(stage.model)
        stage.announce(origin)
        run.begin()
        outcome = stage.run(run.folder, request.budget)
        objection = guard.keep_the_better(stage.model, before, run)

        assessment = task.assess(stage.method, before, train, test, run.folder)
        result = Finetuned(
            out=str(run.folder),
            classes=list(train.labels.classes),
            labels=len(train),
            skipped=train.skipped + assessment.skipped,
            steps=outcome.steps,
            images_per_second=outcome.images_per_second,
            warnings=outcome.warnings + [objection] * bool(objection),
            verdict=assessment.verdict,
            held_out=len(guard.held_out or ()),
            probe_kept=bool(objection),
            left_out=train.left_out + assessment.left_out + learned,
            **assessment.metrics,
        )
        skipped = sections.of_skipped(result.skipped)
        run.write_report(result.verdict, stage.section(outcome, before), assessment.section, skipped)
        return run.finish(result)
