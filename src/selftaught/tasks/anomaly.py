"""Anomalies: from good images alone, a score and a heat map for each image, and a threshold."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from selftaught.console import counted, say
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, Skipped, report_skipped
from selftaught.data.labels.classes import Labels, read_labels
from selftaught.data.parts import split_tile
from selftaught.data.survey import typical_side
from selftaught.devices import tuned
from selftaught.engine import Budget
from selftaught.errors import UserError, require, unknown
from selftaught.evaluation.duplicates import Pictures, copy_units
from selftaught.features.bank import Bank, with_relatives
from selftaught.features.detail import FEWEST, MOST_TILES, Detail, choose_detail, tile_counts
from selftaught.model import Model, save
from selftaught.model.anomaly import ANOMALY, DEPTHS, GOOD, Anomalies, AnomalyModel
from selftaught.model.patches import stages_at
from selftaught.model.task_nets import Options, save_task_net
from selftaught.reporting import sections
from selftaught.runs.folder import Run, open_run
from selftaught.runs.outputs import claim, unedited
from selftaught.runs.request import Request
from selftaught.settings import convert
from selftaught.tasks.anomaly_verdict import Findings, against_threshold
from selftaught.tasks.base import OpenFoundation, SelfFitting, Written
from selftaught.tasks.fitted import Fitted
from selftaught.tasks.heatmaps import claim_heatmaps, write_heatmaps
from selftaught.tasks.linear import write_answers
from selftaught.tasks.splits import COPY_OF_TEST, left_out

if TYPE_CHECKING:
    from selftaught.training.foundation import Foundation

MINUTES = 1.0  # to fit, unless the user says otherwise
TEST_SECONDS = 110  # that test images may then add
RESERVE = 12  # seconds for loading torch before the clock starts, choosing the bank, and the report
CHUNK = 2**13  # patches between looks at the clock
FALSE_ALARMS = 0.05
SETTINGS = ("false_alarms", "precision")
NOT_TAKEN = (
    *("train", "recall", "labels_per_class", "label_fraction"),
    *("method", "steps", "epochs", "batch_size", "processes"),
)


class DetectAnomalies(SelfFitting):
    """It learns from good images. In test labels every class but `good` is an anomaly, and the metric is AUROC."""

    name = "anomaly"
    nets = (AnomalyModel,)
    predict_options = ("heatmaps",)

    def fit(self, request: Request[Any], open_foundation: OpenFoundation) -> Fitted:
        options = request.options
        false_alarms = _checked_settings(request)
        _require_good_images(find_frames(options.images))
        test = _read_test(request) if options.test else None
        budget = replace(request.budget, limit=MINUTES)

        with open_run(options.out, options, request.identity() | {"minutes": None, "task": self.name}) as run:
            whole = replace(request, options=replace(options, tile=None))  # the model cuts its own tiles
            foundation = _on_whole_images(open_foundation(run, options.images, whole))
            detail, minutes = _plan(run, foundation, request, len(test or ()), budget)
            store, rows = foundation.pool(detail.images, test.files if test else None)
            report_skipped(store.files.skipped)
            if earlier := run.earlier_result(Fitted, store, _digest(detail, minutes, test), foundation.model.precision):
                return earlier
            units = copy_units(Pictures.of(store, rows), store.files.take(rows).units_by_file())
            _require_two(units)
            run.begin()

            encoder = foundation.encoder_at(foundation.model.architecture.name, detail.size)
            blank = AnomalyModel(encoder, Options(detail.size, stages=stages_at(encoder, DEPTHS), tiles=detail.tiles))
            say(f"Plan: {_described(blank)}, on {len(rows):,} of {len(foundation.files):,} good images.")
            files, patches = _embed(blank, store.files.take(rows), budget)
            units = units[np.isin(store.files.names[rows], files.names)]
            _require_two(units)
            units = with_relatives(patches, blank.grid, units)
            with tuned(encoder.device):
                bank = Bank.fit(patches, blank.grid, units, encoder.device)
            threshold, expected = bank.threshold(false_alarms)
            model = _save(encoder, blank.options, bank, threshold, run.folder)

            held_out = Anomalies(files, bank.scores, bank.heat.numpy(), model.threshold.item())
            findings = Findings(held_out, units, bank.suspects, false_alarms, expected)
            if test:
                some = test.take(_spread_over_classes(test, detail.tests))
                tested = model.predict(some.files)
                report_skipped(tested.files.skipped)
                findings = replace(findings, tested=tested, labels=some.only(tested.files))
            copies = store.files.take(np.setdiff1d(np.arange(len(store)), rows))
            result = Fitted(
                out=str(run.folder),
                verdict=findings.verdict(),
                chosen=_described(model),
                candidates=[],
                classes=[GOOD, ANOMALY],
                labels=0,
                images=len(files),
                kept_out=len(copies),
                skipped=list(dict.fromkeys(files.skipped + findings.skipped)),
                warnings=findings.warnings() + _on_sampling(len(findings.labels or ()), len(test or ()), detail),
                left_out=left_out(copies, COPY_OF_TEST) + findings.set_aside(),
                advice=_advice(foundation, detail, len(files) + len(copies) + len(files.skipped), request),
                task=self.name,
                **findings.measures(),
            )
            facts = {"encoder": result.chosen, "good images": f"{len(files):,}", "bank": f"{len(model.bank):,} patches"}
            shown = (
                "task",
                "metric",
                "score",
                "accuracy_error",
                "measured_on",
                "measured_images",
                "warnings",
                "advice",
            )
            run.write_report(
                result.verdict,
                {"facts": facts, "history": [], "anomaly": findings.section(encoder.preprocessing.pixels)},
                sections.of_skipped(result.skipped),
                {key: getattr(result, key) for key in shown},
            )
            return run.finish(result)

    def predict(self, net: AnomalyModel, files: Files, out: Path, **options: Any) -> Written:
        """Write a CSV of path, label and score. A heat map is red where an image reaches the threshold."""
        claim(out, [".csv"], unedited("predict"))
        pictures = claim_heatmaps(options.get("heatmaps"), files)
        found = net.predict(files)
        if pictures:
            maps = (against_threshold(heat, found.threshold) for heat in found.heat)
            write_heatmaps(pictures, found.files, maps, net.net.preprocessing.pixels)
        return write_answers(found, out)


def _digest(detail: Detail, minutes: float, test: Labels | None) -> str:
    """Return a digest of what the result depends on, beside the good images."""
    content = test and (list(test.files.hashes()), test.classes, test.targets.tolist())
    return hashlib.sha256(repr((detail, minutes, content)).encode()).hexdigest()[:16]


def _checked_settings(request: Request[Any]) -> float:
    """Refuse what this task has no use for, and return the share of good images that may raise an alarm."""
    for name in NOT_TAKEN:
        problem = (
            f"--task anomaly learns from good images alone, without training. Leave --{name.replace('_', '-')} out."
        )
        require(getattr(request.options, name) is None, problem)
    for key in request.overrides.keys() - {*SETTINGS}:
        raise unknown("setting", key, SETTINGS)
    share = convert("false_alarms", request.overrides.get("false_alarms", FALSE_ALARMS), float)
    require(0 < share < 1, f"false_alarms must lie between 0 and 1, such as 0.01, but is {share}.")
    require(request.tile is None or request.tile >= 8, f"--tile must be at least 8 pixels, but is {request.tile}.")
    return share


def _require_good_images(files: Files) -> None:
    folders = {name.partition("/")[0] for name in files if "/" in name}
    if len(folders) > 1 and (good := next((name for name in folders if name.lower() == GOOD), None)):
        others = ", ".join(sorted(folders - {good})[:3])
        raise UserError(f"{files.root} also holds {others}, which would count as good. Give {files.root / good}.")
    _require_two(files.units_by_file())


def _require_two(units: np.ndarray) -> None:
    if len(np.unique(units)) < 2:
        found = "There is only one good image" if len(units) < 2 else "The good images are copies or parts of one file"
        raise UserError(
            f"{found}, so none can be held out to set the threshold. Give at least two, and better {FEWEST} or more."
        )


def _read_test(request: Request[Any]) -> Labels:
    test = read_labels(request.options.test, None, request.options.hints)
    require(
        GOOD in map(str.lower, test.classes),
        f"{request.options.test} has no class '{GOOD}', only {', '.join(test.classes[:12])}. Give the good images "
        "that name; every other class is an anomaly.",
    )
    return test


def _spread_over_classes(test: Labels, count: int) -> np.ndarray:
    """Return the rows of about `count` test images, with the same share of each class."""
    order = np.random.default_rng(0).permutation(len(test))
    classes = [order[test.targets[order] == number] for number in range(len(test.classes))]
    return np.sort(np.concatenate([rows[: -(-len(rows) * count // len(test))] for rows in classes]))


def _on_whole_images(foundation: "Foundation") -> "Foundation":
    """Undo the tiles that an earlier run, given as --weights, would cut the images into."""
    foundation.model.tile = None
    files = foundation.files
    names = dict.fromkeys(split_tile(name)[0] for name in files)
    return replace(foundation, files=Files.of(files.root, names, files.skipped))


def _plan(
    run: Run, foundation: "Foundation", request: Request[Any], tests: int, budget: Budget
) -> tuple[Detail, float]:
    """Return the run's plan, and the minutes that it was made for. More minutes, or other images, make a new one."""
    images, minutes = len(foundation.files), budget.minutes or budget.limit
    earlier = run.record["chosen"].get("planned for")
    again = not earlier or minutes > earlier["minutes"] or images != earlier["images"]

    def choose() -> dict:
        size = request.options.size or (foundation.model.preprocessing.size if request.tile else None)
        rungs = foundation.rungs(size, larger=False)
        side = typical_side(foundation.files)
        counts = [1] if size else tile_counts(side, rungs[-1].size)
        if request.tile:
            counts = [max(1, round(side / request.tile))]
            least = -(-side // MOST_TILES)
            require(counts[0] <= MOST_TILES, f"Images of about {side:,} px need a --tile of at least {least}.")
        extra = 0 if budget.minutes else TEST_SECONDS
        seconds = max(0.0, budget.seconds_left() - RESERVE)
        return asdict(choose_detail(rungs, counts, foundation.decoding, images, tests, seconds, extra))

    planned = run.choose("planned for", lambda: {"minutes": minutes, "images": images}, again)
    return Detail(**run.choose("detail", choose, again)), planned["minutes"]


def _embed(model: AnomalyModel, files: Files, budget: Budget) -> tuple[Files, Tensor]:
    """Return the patches (N, patches, width) of the first files, for as long as the budget lasts."""
    count = model.grid[0] * model.grid[1]
    step = max(1, CHUNK // count)
    parts = [Files(files.root, files.names[start : start + step]) for start in range(0, len(files), step)]
    patches = torch.empty(len(files), count, len(model.centre), dtype=torch.float16)
    names: list[bytes] = []
    skipped: list[Skipped] = list(files.skipped)
    for part in model.embed_patches(parts):
        patches[len(names) : len(names) + len(part.files)] = torch.from_numpy(part.vectors).unflatten(1, (count, -1))
        names += list(part.files.names)
        skipped += part.skipped
        if len(names) >= FEWEST and budget.seconds_left() < RESERVE:
            break
    return Files(files.root, np.array(names, dtype="S"), skipped), patches[: len(names)]


def _save(encoder: Model, options: Options, bank: Bank, threshold: float, folder: Path) -> AnomalyModel:
    model = AnomalyModel(encoder, replace(options, bank=len(bank.patches))).eval()
    model.centre.copy_(bank.centre)
    model.bank.copy_(bank.patches)
    model.threshold.fill_(threshold)
    (folder / "model.json").unlink(missing_ok=True)  # a kill must not pair new weights with an old record
    save_task_net(model, folder)
    save(encoder, folder)
    return model


def _on_sampling(used: int, tests: int, detail: Detail) -> list[str]:
    if detail.tests >= tests:
        return []
    return [f"Time allowed only {used:,} of the {tests:,} test images. Give more --minutes to use all."]


def _described(model: AnomalyModel) -> str:
    height, width = model.input_shape
    tiles = f", in {counted(model.options.tiles**2, 'tile')}" * (model.options.tiles > 1)
    return f"{model.net.architecture.name} at {f'{width} x ' * (height != width)}{height} px{tiles}"


def _advice(foundation: "Foundation", detail: Detail, read: int, request: Request[Any]) -> str:
    """Say what more time would buy."""
    side = typical_side(foundation.files)
    is_fixed = request.tile or request.options.size
    if not is_fixed and detail.tiles < tile_counts(side, detail.size)[-1]:
        shrunk = f"Images of about {side:,} px were read at {detail.size * detail.tiles:,}"
        return f"{shrunk}. If the defects are small, give more --minutes, or --tile."
    return "More --minutes would learn from more of the good images." if read < len(foundation.files) else ""
