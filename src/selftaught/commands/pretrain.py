"""Learn an encoder from unlabelled images, videos or sentences."""

import hashlib
from dataclasses import dataclass, field, replace

from selftaught.commands import command
from selftaught.commands.options import PretrainOptions
from selftaught.data.clips import find_frames
from selftaught.data.files import Skipped
from selftaught.data.labels.classes import read_splits
from selftaught.data.sentences import read_text
from selftaught.data.shards.index import names_shards, open_shards
from selftaught.data.shards.stream import Stream
from selftaught.engine import Outcome
from selftaught.engine.distributed.worker import distributed
from selftaught.engine.monitors import Row
from selftaught.engine.records import CHECKPOINT
from selftaught.errors import require
from selftaught.method import Method, TextMethod, Trainable
from selftaught.reporting import sections
from selftaught.runs.folder import Run, open_run
from selftaught.runs.request import Request
from selftaught.training import recipes
from selftaught.training.monitoring import KnnMonitor, keep_out_of_stream, own_task_images, scoring_digest
from selftaught.training.setup import find_method, start_from, unlabelled_files
from selftaught.training.stage import saved_outcome
from selftaught.training.text import TextStage, unseen_sentences


@dataclass(frozen=True)
class Pretrained:
    """The result of `pretrain`."""

    out: str
    images: int  # or sentences
    skipped: list[Skipped]
    method: str
    backbone: str
    size: int  # pixels, or tokens
    steps: int
    epochs: float
    images_per_second: float
    before: Row  # the monitors' figures for the starting weights
    after: Row
    warnings: list[str]
    task: Row = field(default_factory=dict)  # the method's own scores; `held_out` is 1 if they are on `test`
    verdict: str = ""


@command(PretrainOptions)
@distributed
def pretrain(options: PretrainOptions) -> Pretrained:
    """Train an encoder on the images below a folder, and save it in `out`. The same call again resumes the run.

    `images` may also name WebDataset or Parquet shards, by a pattern or a URL, which are streamed.
    With `train` and `test` labels, kNN accuracy is shown along the way. It never steers training.
    A method with a task of its own, such as `mae`, is scored on that too; for this, `test` needs no labels.
    """
    request = Request.read(options)
    kind = find_method(request.options.method)
    with open_run(options.out, options, request.identity() | {"method": kind.name}) as run:
        return _on_images(kind, request, run) if issubclass(kind, Method) else _on_text(kind, request, run)


def _on_images(kind: type[Method], request: Request[PretrainOptions], run: Run) -> Pretrained:
    options = request.options
    request.check(kind)
    complete = bool(options.train) == bool(options.test) or (options.test and kind.task)
    require(complete, "kNN during training needs both --train and --test.")
    train, test = read_splits(options.train, options.test, hints=options.hints) if options.train else (None, None)
    test_files = test.files if test else find_frames(options.test, kind.reads) if options.test else None
    shards = open_shards(options.images) if names_shards(options.images) else None
    files = shards.sample() if shards else unlabelled_files(options.images, kind)
    start = replace(start_from(run, files, request, kind), shards=shards)
    require(not (shards and start.model.tile), "Images in shards cannot be cut into tiles. Leave --tile out.")
    _expect_test(run, scoring_digest(start, test_files, train, test) if test_files else None, monitored=bool(train))
    if earlier := run.earlier_result(Pretrained):
        return earlier if shards else replace(earlier, skipped=start.store.files.skipped)

    before = start.baseline()
    stage = recipes.pretraining(kind, start, request, run)
    monitor = KnnMonitor(start, train, test) if train and test else None
    unseen = own_task_images(stage.method, start, test_files) if test_files and kind.task else None
    if unseen and test_files:
        keep_out_of_stream(stage.source, start, test_files)
    stage.announce(start.weights)
    run.begin()
    outcome = stage.run(run.folder, request.budget, score=monitor.knn if monitor else None, test=unseen)

    skipped = stage.source.skipped if isinstance(stage.source, Stream) else start.store.files.skipped
    backbone, size = stage.model.architecture.name, stage.model.preprocessing.size
    result = _result(run, kind, outcome, len(shards or start.store), skipped, backbone, size)
    curves = {"before": monitor.curve(before), "after": monitor.curve(stage.model)} if monitor else {}
    run.write_report(
        result.verdict, stage.section(outcome, before), sections.of_skipped(skipped), sections.of_curves(curves)
    )
    return run.finish(result)


def _on_text(kind: type[TextMethod], request: Request[PretrainOptions], run: Run) -> Pretrained:
    options = request.options
    unused = [name for name in ("size", "domain", "tile", "bands", "train") if getattr(options, name) is not None]
    require(not unused, f"{kind.name} learns from text, and has no use for --{', --'.join(unused)}.")
    text = kind.rows_of(read_text(options.images))
    require(len(text.rows) > 1, f"{options.images} has too few different sentences: training needs at least two.")
    test = unseen_sentences(options.test, text) if options.test else None
    run.expect_content("sentences", hashlib.sha256(repr(text.rows).encode()).hexdigest())
    _expect_test(run, hashlib.sha256(repr(test.rows).encode()).hexdigest() if test else None)
    if not (result := run.earlier_result(Pretrained)):
        stage = TextStage.of(kind, text, test, request, run)
        run.begin()
        outcome = stage.run(run.folder)
        result = _result(run, kind, outcome, len(text.rows), [], stage.method.model.name, stage.method.settings.tokens)
        run.write_report(result.verdict, stage.section(outcome))
        run.finish(result)
    (run.folder / CHECKPOINT).unlink(missing_ok=True)  # a kill may have left it
    return result


def _expect_test(run: Run, digest: str | None, monitored: bool = False) -> None:
    """Refuse other test data once scores have been taken. They need earlier weights, or heads that are not saved."""
    scored = monitored or not digest or run.record.get("result") or saved_outcome(run.folder)
    began_with = run.choose("test", lambda: digest, again=not scored)
    require(
        digest in (None, began_with),
        f"The run in {run.folder} began {'with other' if began_with else 'without'} test data, and can be scored only "
        "while it trains. Use evaluate, or choose a new --out.",
    )


def _result(
    run: Run, kind: type[Trainable], outcome: Outcome, images: int, skipped: list[Skipped], backbone: str, size: int
) -> Pretrained:
    return Pretrained(
        out=str(run.folder),
        images=images,
        skipped=skipped,
        method=kind.name,
        backbone=backbone,
        size=size,
        steps=outcome.steps,
        epochs=outcome.epochs,
        images_per_second=outcome.images_per_second,
        before=outcome.history[0],
        after=outcome.history[-1],
        warnings=outcome.warnings,
        task=outcome.task,
        verdict=_verdict(outcome, kind.task),
    )


def _verdict(outcome: Outcome, task: str | None) -> str:
    before, after = outcome.history[0], outcome.history[-1]
    if task and outcome.task:
        return f"On {'held-out' if outcome.task['held_out'] else 'training'} data, {task.format(**outcome.task)}."
    if "knn" in before and "knn" in after:
        return f"kNN accuracy on a sample of the test images went from {before['knn']:.1%} to {after['knn']:.1%}."
    if outcome.warnings:
        return "Pretraining ended with a warning."
    return "Pretraining showed no sign of trouble. Only labels can tell whether it helped: run evaluate or fit."
