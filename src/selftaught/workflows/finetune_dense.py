"""Fine-tune for segmentation or detection."""

import copy
import hashlib
import statistics
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from selftaught.console import say
from selftaught.data.batches import WithTargets
from selftaught.data.coco import Boxed, read_coco
from selftaught.data.files import Skipped
from selftaught.data.masks import Masked, read_masked
from selftaught.data.parallel import read_all
from selftaught.data.store import open_store
from selftaught.data.survey import typical_side
from selftaught.devices import seeded
from selftaught.engine.monitors import calibrate
from selftaught.errors import require
from selftaught.evaluation.dense import average_precision, overlaps
from selftaught.method.dense import Dense, DenseSettings
from selftaught.model.folder import read_weights
from selftaught.model.starts import open_model, working_size
from selftaught.model.task_nets import WEIGHTS
from selftaught.page.overlays import with_boxes, with_mask
from selftaught.settings import convert
from selftaught.workflows import evidence
from selftaught.workflows.finetuned import Finetuned
from selftaught.workflows.locating import CONFIDENT, locate
from selftaught.workflows.outputs import need_extra
from selftaught.workflows.request import Request, command_line
from selftaught.workflows.runs import open_run
from selftaught.workflows.stage import Stage
from selftaught.workflows.start import copies_of_test, origin_of, report_skipped, stored_side, weights_digest

DRAWN = 4


@dataclass(frozen=True)
class _Exam:
    test: Masked | Boxed | None

    def digest(self) -> str:
        if self.test is None:
            return ""
        truth = (
            list(self.test.masks.hashes()) if isinstance(self.test, Masked) else [b.tolist() for b in self.test.boxes]
        )
        return hashlib.sha256(repr((list(self.test.files.hashes()), truth)).encode()).hexdigest()[:16]


def finetune_dense(kind: type[Dense], request: Request, arguments: dict[str, Any]) -> Finetuned:
    flags, segmenting = request.flags, kind.name == "segment"
    request.check(kind)
    require(not flags.labels_per_class, "An image can hold several classes, so use --label-fraction here.")
    if not segmenting:
        need_extra("detect", "pycocotools")
    binary = convert("binary", request.overrides.get("binary", False), bool)
    read: Any = partial(read_masked, binary=binary) if segmenting else read_coco
    known = read(arguments["train"])
    asked = read(arguments["test"], like=known) if arguments["test"] else None
    model = open_model(
        arguments["model"], known.files, flags.size, arguments["backbone"], arguments["device"], flags.seed
    )
    model.domain, origin, side = (
        flags.domain or model.domain,
        origin_of(arguments["model"], model),
        typical_side(known.files),
    )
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
        targets = _targets(known, store.images.shape[-1])
        rows = np.flatnonzero(~copies_of_test(store, asked.files if asked else None, "labelled"))
        rows = np.sort(
            np.random.default_rng(flags.seed).permutation(rows)[
                : max(2, round((flags.label_fraction or 1) * len(rows)))
            ]
        )
        require(len(rows) > 1, "Training needs at least two labelled images that are not test images.")
        run.expect_content(
            "labels or images", hashlib.sha256(store.hashes[rows].tobytes() + targets[rows].tobytes()).hexdigest()
        )

        if run.finished(exam := _Exam(asked)):
            return replace(run.result(Finetuned), out=str(run.folder))

        config = request.configure(kind, model, len(rows), origin, model.device, run)
        assert isinstance(config.settings, DenseSettings)
        source = WithTargets(store, model.device, rows, targets[rows])
        if not config.settings.freeze_norm:
            calibrate(model, source)
        before = copy.deepcopy(model)
        with seeded(flags.seed):
            method = kind(model, config.settings, known.classes).to(model.device)
        say(f"{len(rows):,} images, with {len(known.classes)} classes: {', '.join(known.classes[:12])}")
        if segmenting and len(known.classes) > 2:
            say("If these values number the objects in an image, and are not classes, add --set binary=true.")
        run.begin()
        stage = Stage("Fine-tuning", method, source, config.runtime, flags.seed)
        stage.announce(f"{origin} weights")
        outcome = stage.run(run.folder, request.budget)

        net: Any = method.task_net
        read_weights(net, run.folder / WEIGHTS)  # as `predict` will have it, before batch norm was measured again
        shown, skipped = asked or known.take(rows[:DRAWN]), store.files.skipped + (asked.files.skipped if asked else [])
        report_skipped(asked.files.skipped if asked else [])
        scores, pictures = (_mark_masks if segmenting else _mark_boxes)(net, shown, skipped)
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
        sections = evidence.of_training(stage, outcome, before, model), {"task": pictures}
        evidence.publish(run, command_line("finetune", arguments), done.verdict(), *sections)
        run.finish(asdict(done), exam)
        return done


def _targets(known: Masked | Boxed, side: int) -> np.ndarray:
    if isinstance(known, Boxed):
        return known.padded()
    return np.stack([mask for _, mask in read_all(partial(known.read, side=side), known.masks, [], "Reading masks")])


def _image(net: Any, data: Masked | Boxed, row: int) -> torch.Tensor:
    return torch.tensor(net.net.preprocessing.pixels.read(data.files.root / data.files.name(row), 192)[0])


def _mark_masks(net: Any, data: Masked, skipped: list[Skipped]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    pictures: dict[str, list[str]] = {"true": [], "found": []}

    def pairs() -> Any:
        for row, found in locate(net, data.files, skipped):
            truth = data.read(data.masks.root / data.masks.name(row))
            for drawn, mask in zip(pictures.values(), (truth, found), strict=True):
                drawn += [with_mask(_image(net, data, row), mask)] if len(drawn) < DRAWN else []
            yield truth, found

    iou = overlaps(pairs(), data.classes)
    return {"miou": statistics.mean(iou.values()), "iou": iou}, pictures


def _mark_boxes(net: Any, data: Boxed, skipped: list[Skipped]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    found = dict(locate(net, data.files, skipped))
    sure = {row: boxes[boxes[:, 5] >= CONFIDENT] for row, boxes in list(found.items())[:DRAWN]}
    pictures = {
        name: [with_boxes(_image(net, data, row), boxes[row], tuple(data.shapes[row])) for row in sure]
        for name, boxes in (("true", dict(enumerate(data.boxes))), ("found", sure))
    }
    ap, ap50 = average_precision([data.boxes[row] for row in found], list(found.values()))
    return {"ap": ap, "ap50": ap50}, pictures
