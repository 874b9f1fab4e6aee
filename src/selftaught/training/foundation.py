"""Where the closed-form route starts: a frozen encoder, the pool of images, and a plan for the two."""

import math
import time
import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.files import Files, Skipped
from selftaught.data.parallel import read_all
from selftaught.data.pixels import Shape
from selftaught.data.store import Store, open_store
from selftaught.data.survey import survey
from selftaught.data.tiling import in_tiles
from selftaught.devices import pick_device
from selftaught.engine import Budget
from selftaught.errors import UserError, require
from selftaught.features.plan import DEFAULT_MINUTES, MOST_IMAGES, Demand, Plan, Rung, make_plan
from selftaught.features.summaries import WORD_IMAGES, with_words
from selftaught.method import Multiview
from selftaught.model import Model
from selftaught.model.calibration import calibrate
from selftaught.model.network import checked_precision
from selftaught.model.registry import backbone_name, stock_model
from selftaught.model.size import native_size
from selftaught.model.timing import seconds_per_image
from selftaught.nets import backbones
from selftaught.runs.folder import Run
from selftaught.runs.request import Request
from selftaught.tasks.splits import copies_of_test
from selftaught.training.setup import start_from, unlabelled_files

FOUNDATION = backbones.DINOV2
LARGER = {FOUNDATION: ("vit_base_patch14_dinov2", 3.6)}  # with its work, against the smaller one's
STORED = 64  # pixels; enough to find copies, and for the report's thumbnails
RESERVE = 14  # seconds for loading torch before the clock starts, the closed form, and the report
SLOW_START = 45  # seconds
BATCHES = 6  # between looks at the clock
ELONGATED = 1.4  # the aspect from which images keep their shape


def deadline_of(request: Request) -> Budget:
    """Return the request's budget, with this route's own default. Call this once the encoder is loaded.

    It counts from the request's first moment. The default starts anew after a slow download, or the model would suffer.
    """
    budget = replace(request.budget, limit=DEFAULT_MINUTES)
    is_late = not budget.minutes and budget.seconds_left() < 60 * DEFAULT_MINUTES - SLOW_START
    return budget.cut_to(60 * DEFAULT_MINUTES) if is_late else budget


def describe(model: Model) -> str:
    """Name an encoder with the size that it reads."""
    height, width = model.preprocessing.input_shape
    return f"{model.architecture.name} at {f'{width} x ' * (height != width)}{height} px"


def in_pool_order(files: Files, seed: int, count: int = MOST_IMAGES) -> Files:
    """Return up to `count` files in a random order that follows from their names, so a shorter pool is a prefix."""
    keys = np.fromiter((zlib.crc32(name.rpartition(b"/")[2][::-1]) for name in files.names), np.uint64, len(files))
    mixed = (keys + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return files.take(np.argsort(mixed, kind="stable")[:count])


@dataclass(frozen=True)
class Foundation:
    """A frozen encoder, with the images that it may be adapted to, in the order in which it takes them."""

    model: Model
    weights: str
    files: Files
    shape: float  # the width over the height that images are read at
    decoding: float  # seconds for one image
    loaded: dict[str, Model] = field(default_factory=dict)  # larger encoders, by name

    @classmethod
    def open(cls, run: Run, images: str | Path, request: Request) -> "Foundation":
        """Find the images, and load the encoder that the request names, or else the default one."""
        options = request.options
        files = in_pool_order(unlabelled_files(images), request.seed)
        if options.backbone is None and options.weights in (None, "public"):
            files = in_pool_order(in_tiles(files, request.tile), request.seed)
            pixels = survey(files, request.bands)
            weights = "public"
            model = stock_model(FOUNDATION, True, pixels, native_size(FOUNDATION)).place(pick_device(options.device))
            model.tile = request.tile
        else:
            model, weights = _named(run, files, request)
            files = in_pool_order(in_tiles(files, model.tile), request.seed)
        is_public_vit = weights == "public" and backbones.reads_any_size(model.architecture.name)
        model.precision = checked_precision(request.overrides.get("precision", "bf16" if is_public_vit else "fp32"))
        began = time.perf_counter()
        read = partial(model.preprocessing.pixels.read, side=model.preprocessing.size)
        aspects = [aspect for _, (_, aspect) in read_all(read, files.take(np.arange(len(files))[:16]), [], "Reading")]
        decoding = (time.perf_counter() - began) / 16
        any_shape = weights == "public" and backbones.reads_any_shape(model.architecture.name)
        return cls(model, weights, files, _common_aspect(aspects) if any_shape else 1.0, decoding)

    def rungs(self, size: int | None, larger: bool) -> list[Rung]:
        """Time the encoder, and list the ways to run it, cheapest first. `size` is the user's, if they gave one."""
        model = self.model
        name, full = model.architecture.name, model.preprocessing.size
        pace = seconds_per_image(model, model.batch_size() // 2)

        def rung(backbone: str, side: int, work: float, least: int) -> Rung:
            shares_pass = (backbone, side, self.shape) == (name, full, 1)
            seconds = work * pace * (side / full) ** 2 + 2 * self.decoding  # once more for the store
            return Rung(backbone, side, seconds, 0 if shares_pass else pace + self.decoding, least)

        scales = (0.5, 0.75, 1) if self.weights == "public" else (1,)
        rungs = [rung(name, side, 1, 600) for side in ([size] if size else sorted({*map(model.side_at, scales)}))]
        if larger and name in LARGER:
            rungs.append(rung(LARGER[name][0], size or full, LARGER[name][1], 1200))
        return rungs

    def plan(self, run: Run, rungs: list[Rung], demand: Demand, budget: Budget, reserve: float) -> Plan:
        """Return the run's plan for this budget, less `reserve` seconds. More minutes extend an earlier plan.

        Only a budget that the user has given reaches a larger encoder, which costs a download and slows predictions.
        """
        minutes = budget.minutes or budget.limit
        earlier = Plan(**stored) if (stored := run.record["chosen"].get("plan")) else None
        again = run.record["chosen"].get("demand") != list(demand) or not earlier or minutes > earlier.minutes
        run.choose("demand", lambda: list(demand), again=True)

        def best(able: list[Rung]) -> dict:
            allowed = able[0].backbone, earlier and earlier.backbone
            able = [rung for rung in able if budget.minutes or rung.backbone in allowed]
            plan = make_plan(able, demand, minutes, max(0.0, budget.seconds_left() - reserve), earlier)
            if self._can_get(plan.backbone):
                return asdict(plan)
            return best([rung for rung in able if rung.backbone != plan.backbone])

        return Plan(**run.choose("plan", lambda: best(rungs), again))

    def reading(self, plan: Plan) -> str:
        """Name how the plan's encoder reads images. A finished run stands only while this stays the same."""
        return f"{plan.backbone} {plan.size} {plan.views} {self.model.precision}"

    def _can_get(self, backbone: str) -> bool:
        """Tell whether the weights of this encoder are at hand or can be downloaded."""
        try:
            self._plain(backbone)
        except UserError:
            say(f"There is time for {backbone}, but its weights cannot be downloaded, so the smaller encoder is used.")
            return False
        return True

    def _plain(self, backbone: str) -> Model:
        model = self.model
        if backbone == model.architecture.name:
            return model
        if backbone not in self.loaded:
            larger = stock_model(backbone, True, model.preprocessing.pixels, model.preprocessing.size)
            larger.tile = model.tile
            larger.precision = model.precision
            self.loaded[backbone] = larger.place(model.device)
        return self.loaded[backbone]

    def pool(self, count: int, test: Files | None) -> tuple[Store, np.ndarray]:
        """Decode the first images small, and return their store with the rows that are not copies of test images."""
        store = open_store(self.files.take(np.arange(len(self.files))[:count]), STORED, self.model.preprocessing.pixels)
        rows = np.flatnonzero(~copies_of_test(store, test and in_tiles(test, self.model.tile), "unlabelled"))
        require(len(rows) > 1, f"Only {len(rows)} of the images in {self.files.root} can be used; it takes two.")
        return store, rows

    def encoder(self, plan: Plan) -> Model:
        """Return the plain encoder that the plan names, at its size and in the images' shape."""
        return self.encoder_at(plan.backbone, plan.size)

    def encoder_at(self, backbone: str, size: int) -> Model:
        """Return that plain encoder, at this size and in the images' shape."""
        model = self._plain(backbone).with_adapter(None)
        model.set_size(size)
        if self.shape != 1:
            model.preprocessing = replace(model.preprocessing, shape=_shape(size, self.shape, backbone))
        return model


def summariser(run: Run, encoder: Model, pool: Files) -> Model:
    """Give the encoder its words. The run keeps the images that they came from, so added images cost only their own."""
    names = list(pool)
    kept = run.choose("word images", lambda: names[:WORD_IMAGES])
    kept = run.choose("word images", lambda: names[:WORD_IMAGES], again=not {*kept} <= {*names})
    return with_words(encoder, Files.of(pool.root, kept))


def summarise_pool(model: Model, files: Files, budget: Budget, reserve: float, least: int) -> tuple[Files, Tensor]:
    """Embed the files in order, until only `reserve` seconds are left. The first `least` are embedded in any case."""
    key = model.cache_key()
    found = []
    skipped: list[Skipped] = []
    chunk = BATCHES * model.batch_size()
    for start in range(0, len(files), chunk):
        if start >= least and budget.seconds_left() < reserve:
            break
        found.append(model.summaries(Files(files.root, files.names[start : start + chunk]), key=key))
        skipped += found[-1].skipped
        if start and not start % (8 * chunk):
            say(f"  {start + len(found[-1].files):,} of {len(files):,} images")
    names = np.concatenate([part.files.names for part in found])
    return Files(files.root, names, skipped), torch.from_numpy(np.concatenate([part.vectors for part in found]))


def _named(run: Run, files: Files, request: Request[Any]) -> tuple[Model, str]:
    """Load the backbone or the run that the user names, as training would start from it."""
    options = request.options
    is_run = Path(str(options.weights)).is_dir()
    name = backbones.OWN if is_run else backbone_name(options.backbone or FOUNDATION)
    public = options.weights in (None, "public") and backbones.public_config(name)
    changes = {"backbone": options.backbone or (None if is_run else FOUNDATION)}
    changes |= {"size": options.size or (native_size(name) if public else None)}
    some = files.take(np.arange(len(files))[:256])
    start = start_from(run, some, replace(request, options=replace(options, **changes)), Multiview)
    if start.origin == "random":
        calibrate(start.model, Images(start.store, start.model.device))
    return start.model.eval(), start.weights


def _common_aspect(aspects: list[float]) -> float:
    """Return the images' aspect if nearly all of them are elongated the same way, and otherwise 1."""
    low, middle, high = np.quantile(aspects or [1], (0.2, 0.5, 0.8)).tolist()
    return middle if low >= ELONGATED or high <= 1 / ELONGATED else 1.0


def _shape(size: int, aspect: float, backbone: str) -> Shape:
    """Return the height and width, in whole patches, that have this aspect and about the area of a square of `size`."""
    step = patch if (patch := backbones.patch_size(backbone)) > 1 else 16
    stretch = min(math.sqrt(max(aspect, 1 / aspect)), size / step, 2048 / size)
    short, long = (step * max(1, round(size * factor / step)) for factor in (1 / stretch, stretch))
    return (short, long) if aspect > 1 else (long, short)
