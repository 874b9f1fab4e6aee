"""Where training on unlabelled images starts: the method, the backbone with its weights, and the decoded images."""

import copy
import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from selftaught.console import say
from selftaught.data.batches import Images
from selftaught.data.clips import find_frames
from selftaught.data.files import Files, report_skipped
from selftaught.data.shards.index import Shards, names_shards
from selftaught.data.store import Store, open_store
from selftaught.data.survey import plain_survey, typical_length, typical_side
from selftaught.data.tiling import in_tiles
from selftaught.devices import pick_device
from selftaught.errors import require, unknown
from selftaught.method import METHODS, TextMethod
from selftaught.method.base import Method, Origin
from selftaught.model import Model
from selftaught.model.calibration import calibrate
from selftaught.model.folder import load_images_model, read_weights
from selftaught.model.network import weights_digest
from selftaught.model.registry import backbone_name, new_model
from selftaught.model.size import stored_side, working_size
from selftaught.nets.backbones import DINOV2, OWN, public_config
from selftaught.nets.own import from_file
from selftaught.nets.places import is_place
from selftaught.runs.folder import Run
from selftaught.runs.options import StartOptions
from selftaught.runs.request import Request
from selftaught.tasks.label_order import keep_label_order
from selftaught.tasks.splits import copies_of_test
from selftaught.training import continued

DEFAULT_BACKBONE = "resnet18"


@dataclass(frozen=True)
class Start:
    """A model before training, and the unlabelled images that it may learn from. Recipes train a copy of it."""

    model: Model
    weights: str  # "random", "public", a path, or the place that the backbone was named by
    origin: Origin
    images: Images
    shards: Shards | None = None  # that training streams; `images` is then a sample of them

    @property
    def store(self) -> Store:
        return self.images.store

    def require_no_labels(self) -> None:
        """Refuse weights that have learned from labels, since held-out labels could not then score them fairly."""
        require(
            not self.model.labelled,
            f"{self.weights} has learned from labels, which could then not score it. "
            "Start from the run that it was fine-tuned from: for a run of fit, its folder pretrained.",
        )

    def baseline(self) -> Model:
        """Return a copy of the model to compare with. Random weights get batch-norm statistics, to be fair to them."""
        model = copy.deepcopy(self.model)
        if self.origin == "random":
            calibrate(model, self.images)
        return model.eval()


def find_method(method: str | type[Method] | None) -> type[Method] | type[TextMethod]:
    """Return the method that `--method` names: one of the registry's, or a class of the user's."""
    if isinstance(method, type):
        return method
    if method and ".py:" in method:
        own = from_file(method)
        require(isinstance(own, type) and issubclass(own, Method), f"{method} is not a selftaught.method.Method.")
        return own
    if method is not None and method not in METHODS:
        raise unknown("method", method, METHODS)
    return METHODS[method or "multiview"]


def unlabelled_files(folder: str | Path, method: type[Method] = Method) -> Files:
    """Find the images below a folder, and as many frames of its videos as the method wants."""
    require(not names_shards(folder), "Only pretrain reads shards. Run it first, and give its run here as --weights.")
    return find_frames(folder, method.reads)


def origin_of(model: Model, random: bool) -> Origin:
    """Tell where a model's weights come from, which decides how boldly they are trained."""
    pretrained_here = len(model.head) or (model.pretrained_by and not model.classes)  # a head comes only from that
    return "random" if random else "adapted" if pretrained_here else "trained"


def start_from(
    run: Run,
    files: Files,
    request: Request[StartOptions],
    method: type[Method],
    test: Files | None = None,
    teacher: Model | None = None,
) -> Start:
    """Build the starting model and decode the images for it.

    Copies of `test` images are kept out of training. A student reads images as its `teacher` does.
    """
    options = request.options
    device = pick_device(options.device)
    model = _earlier_run(options, teacher)
    reader = model or teacher  # whose way of reading images this model keeps
    pixels = reader.preprocessing.pixels if reader else None
    same_bands = not pixels or request.bands in (None, pixels.bands)
    require(same_bands, "The model that this one starts or learns from reads other bands. Leave --bands out.")
    tile = request.tile or (reader.tile if reader else None)
    files = in_tiles(files, tile)
    side = typical_side(files)

    continues = continued.is_asked(request)
    usual = DINOV2 if continues else method.default_backbone(side) or DEFAULT_BACKBONE
    backbone = usual if options.backbone is None else options.backbone
    name = backbone_name(backbone)
    wants_public = method.public_start or continues or is_place(name)
    weights = str(options.weights or ("public" if wants_public and public_config(name) else "random"))
    require(
        weights != "public" or public_config(name), f"The backbone {name} has no public weights. Use --weights random."
    )
    usual_size = partial(working_size, name, side, weights != "random", "train", device)
    size = options.size or (model.preprocessing.size if model else run.choose("size", usual_size))
    if (length := typical_length(files)) > 16 * size:
        say(f"Images of about {length:,} px shrink to {size}. To keep their detail, use --tile {2 * size}.")
    largest = max(size, teacher.preprocessing.size if teacher else 0)
    if pixels is None and run.choose("plain", lambda: "images" in run.record["chosen"]):  # begun by 0.3.0 or earlier
        pixels = plain_survey(files, request.bands)
    store = open_store(files, stored_side(largest, side), pixels, request.bands)
    rows = _usable_rows(run, store, test and in_tiles(test, tile))

    if model is None:
        mean, std = run.choose("statistics", lambda: store.statistics(rows))
        model = new_model(backbone, weights == "public", size, store.pixels, (tuple(mean), tuple(std)), request.seed)
        if weights not in ("public", "random"):
            read_weights(model.backbone.get_submodule("module") if name == OWN else model.backbone, Path(weights))
    if weights == "public" and is_place(name):  # its weights are not those that timm has for the network
        weights = name
    origin = origin_of(model, weights == "random")
    model.set_size(size)
    model.cut_head(0)
    if weights not in ("public", "random"):
        run.expect_content("starting weights", weights_digest(model))
    model.domain = options.domain or (teacher or model).domain
    model.tile = tile
    return Start(model.place(device), weights, origin, Images(store, device, rows))


def _earlier_run(options: StartOptions, teacher: Model | None) -> Model | None:
    """Load the run that `--weights` names, if it names one."""
    weights = str(options.weights)
    if options.weights in (None, "public", "random") or Path(weights).is_file():
        return None
    if not Path(weights).exists():
        raise unknown("weights", weights, ("public", "random", "the path of a run or a safetensors file"))
    model = load_images_model(weights, backbone=options.backbone, device="cpu")
    name = model.architecture.name
    same = options.backbone is None or backbone_name(options.backbone) == name
    require(same, f"{weights} holds a {name}. Leave --backbone out.")
    alike = not teacher or teacher.preprocessing.pixels == model.preprocessing.pixels
    require(alike, f"{weights} and the teacher read different bands or ranges of values. Leave --weights out.")
    return model


def _usable_rows(run: Run, store: Store, test: Files | None) -> np.ndarray:
    report_skipped(store.files.skipped)
    keep_label_order(run)
    # By content and in any order, since moving a file to another class folder only changes its label.
    run.expect_content("images", hashlib.sha256(np.sort(store.hashes).tobytes()).hexdigest())
    copies = store.hashes[copies_of_test(store, test, "unlabelled")]
    kept_out = np.array(run.choose("kept_out", copies.tolist), np.int64)
    seen = len(np.setdiff1d(copies, kept_out))
    require(not seen, f"The run in {run.folder} has trained on {seen:,} of these test images. Choose a new --out.")
    rows = np.flatnonzero(~np.isin(store.hashes, kept_out))
    require(
        len(rows) > 1, f"Only {len(rows)} of the images in {store.files.root} can be used; training needs at least two."
    )
    return rows
