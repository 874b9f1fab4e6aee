"""Each command's arguments. A class's docstring is that command's `--help`, so none of this imports torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from selftaught.errors import require
from selftaught.runs import options as shared
from selftaught.runs.options import Help, ModelName, PathName
from selftaught.settings import Overrides

COUNTS = (1, math.inf)


@dataclass(frozen=True)
class DemoOptions(shared.Options):
    """Try it all on handwritten digits, offline.

    It runs `fit` with three labels for each digit, in under a minute. Then open report.html in the run's folder.
    """

    out: shared.RunFolder = "runs/demo"
    _: KW_ONLY
    device: shared.Device = None


@dataclass(frozen=True)
class InspectOptions(shared.LabelOptions):
    """See what is in a folder, and what is wrong with it.

    Run it before training. It finds bad files, duplicates, rare classes, and test images that training would see.
    """

    images: shared.Images
    _: KW_ONLY
    train: Annotated[PathName | None, Help("LABELS", "Also count these labels' classes.")] = None
    test: Annotated[PathName | None, Help("LABELS", "Also look for copies of these images.")] = None
    tile: shared.Tile = None


@dataclass(frozen=True)
class FitOptions(shared.PretrainingOptions, shared.SupervisedOptions):
    """Images and a few labels in; the best classifier out.

    Adapts a frozen DINOv2 to the images, spreads the labels over them, and says how good the result is, within three
    minutes or --minutes. After labels change, or with more minutes, the same --out carries on. Any flag of training,
    such as --method, --backbone or --steps, pretrains a network instead. --task learns several labels an image, a
    number or a grade, or anomalies from good images alone.
    """

    images: shared.Images
    train: Annotated[PathName | None, Help("LABELS", f"Labels to learn from: {shared.LABELS}.")] = None
    out: shared.RunFolder = ""  # it is required, but follows `train`, which some tasks do without
    _: KW_ONLY
    task: Annotated[str | None, Help("KIND", "classify (default), multilabel, regress or anomaly.")] = None
    recall: Annotated[
        str | Mapping[str, float] | None,
        Help("CLASS=R", "Set a threshold that catches this share of a class on new images, such as defect=0.95."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.out, "Give --out, the folder for the run.")


@dataclass(frozen=True)
class AdaptOptions(shared.Options):
    """Fit a foundation model to your images, in minutes.

    It needs no labels and takes no gradient step. RUN is then a MODEL for embed, search, suggest, evaluate, distill and
    export. For a classifier, use `fit`, which does this too.
    """

    images: shared.Images
    out: shared.RunFolder
    _: KW_ONLY
    minutes: Annotated[float | None, Help("N", "About how long to take. Default: three at most.")] = None
    domain: Annotated[
        str | None,
        Help("KIND", "Which changes to ignore: photo, overhead, microscopy or upright. Default: only shifts."),
    ] = None
    backbone: Annotated[shared.Network, Help("NAME", "Any that pretrain takes. Default: DINOv2.")] = None
    weights: Annotated[PathName | None, Help("START", "public, random, a run folder or a safetensors file.")] = None
    size: shared.ModelSize = None
    tile: shared.Tile = None
    bands: shared.Bands = None
    seed: Annotated[int | None, Help("N", "Another seed takes other images first.", within=shared.SEEDS)] = None
    precision: shared.Precision = None
    device: shared.Device = None


@dataclass(frozen=True)
class PretrainOptions(shared.LabelOptions, shared.PretrainingOptions):
    """Learn an encoder from unlabelled images, videos or text.

    Ctrl-C saves and stops, and the same command carries on. Public weights already suit everyday photos, so check that
    it helped: `evaluate RUN --train LABELS --test LABELS --against public:resnet18`. For a classifier, use `fit`.
    """

    images: Annotated[
        PathName,
        Help("IMAGES", "A folder of images or videos; for a text method, a file of sentences.", positional=True),
    ]
    out: shared.RunFolder
    _: KW_ONLY
    train: Annotated[PathName | None, Help("LABELS", "With --test: show kNN accuracy on the way.")] = None
    test: shared.Test = None


@dataclass(frozen=True)
class EvaluateOptions(shared.LabelOptions, shared.InferenceOptions):
    """Score a model's frozen features on labelled images.

    With --train and --test it gives kNN, linear and few-label accuracy. Add --against public:resnet18 to see whether
    pretraining helped. Retrieval needs only --test, whose classes may be new to the model. A text encoder takes a CSV
    of scored pairs as --test.
    """

    model: shared.AnyModel
    train: Annotated[PathName | None, Help("LABELS", f"Labels for the probes: {shared.LABELS}.")] = None
    test: shared.Test = None
    _: KW_ONLY
    against: Annotated[
        Sequence[ModelName] | None, Help("MODEL...", "Other models to put beside it.", repeated=True)
    ] = None
    layer: Annotated[int | str | None, Help("N|all", "Score an earlier stage, or every stage.")] = None
    images: shared.LabelledImages = None


@dataclass(frozen=True)
class FinetuneOptions(shared.SupervisedOptions):
    """Make a classifier, a segmenter or a detector.

    For a classifier from few labels, prefer `fit`, which also checks that fine-tuning beats a frozen model.
    To segment, LABELS is a folder that holds images/ and masks/. To detect, it is a COCO JSON file.
    --set head_layer=1 keeps the first layer of the projection head, as SimCLR v2 does.
    """

    model: shared.AnyModel
    train: shared.Train
    out: shared.RunFolder
    _: KW_ONLY
    task: Annotated[str | None, Help("KIND", "classify (default), segment or detect.")] = None
    size: shared.ModelSize = None
    backbone: shared.OwnBackbone = None
    images: shared.LabelledImages = None


@dataclass(frozen=True)
class DistillOptions(shared.StartOptions, shared.SupervisedOptions):
    """Teach a smaller student, on unlabelled images.

    MODEL is the teacher and --backbone the student. It learns the teacher's classes, or else its features.
    Try tiny or mobilenetv3_small_100, and add --test to see what the student loses.
    """

    model: shared.AnyModel
    images: shared.Images
    out: shared.RunFolder
    _: KW_ONLY
    train: Annotated[PathName | None, Help("LABELS", "True labels to mix with the teacher's.")] = None
    teacher_size: Annotated[int | None, Help("PIXELS", "The teacher's --size.", within=shared.SIZES)] = None
    teacher_backbone: Annotated[shared.Network, Help("FILE.py:FUNCTION", "The teacher's module, if your own.")] = None


@dataclass(frozen=True)
class PredictOptions(shared.Options):
    """Label images with a trained model.

    MODEL is a run of fit, finetune or distill. Sort the CSV by confidence to find what to check by hand. A detector
    writes boxes; a segmenter, colorization, inpainting and super-resolution write pictures.
    """

    model: shared.AnyModel
    images: shared.Images
    out: Annotated[PathName, Help("PATH", "A CSV with a row for each image; or a folder for pictures.")]
    _: KW_ONLY
    masks: Annotated[PathName | None, Help("FOLDER", "White where to inpaint. Default: the middle.")] = None
    heatmaps: Annotated[PathName | None, Help("FOLDER", "Also draw where in each image the evidence lies.")] = None
    tile: shared.Tile = None
    backbone: shared.OwnBackbone = None
    device: shared.Device = None


@dataclass(frozen=True)
class LabelOptions(shared.LabelOptions):
    """Label images in the browser, while a model learns.

    The page shows the images most worth labelling, guesses their classes, and says how accurate it is. Its Finish
    button runs `fit`. Each label goes into the CSV at once, and the same command carries on from it.
    """

    images: shared.Images
    out: Annotated[PathName, Help("FILE.csv", "The labels, which --train reads. Its other columns are kept.")]
    _: KW_ONLY
    task: Annotated[str, Help("KIND", "classify, or multilabel for several labels an image.")] = "classify"
    port: Annotated[int | None, Help("N", "On 127.0.0.1. Default: 8765, or any if taken.", within=(0, 65535))] = None
    no_browser: Annotated[bool, Help("", "Only print the page's address.")] = False
    run: Annotated[PathName | None, Help("RUN", "The folder for Finish. Default: FILE-run, beside the CSV.")] = None
    minutes: Annotated[float | None, Help("N", "About how long Finish may take. Default: three at most.")] = None
    domain: Annotated[str | None, Help("KIND", "As for fit: photo, overhead, microscopy or upright.")] = None
    backbone: Annotated[shared.Network, Help("NAME", "As for fit, so Finish pretrains it. Default: DINOv2.")] = None
    weights: Annotated[PathName | None, Help("START", "public, random, a run folder or a safetensors file.")] = None
    size: Annotated[
        int | None, Help("PIXELS", "The side that the model reads. Default: as time allows.", within=shared.SIZES)
    ] = None
    tile: shared.Tile = None
    bands: shared.Bands = None
    seed: Annotated[int, Help("N", "Another seed shows other images.", within=shared.SEEDS)] = 0
    device: shared.Device = None


@dataclass(frozen=True)
class SuggestOptions(shared.LabelOptions, shared.InferenceOptions):
    """Choose which images to label first.

    It picks typical and varied images. public:resnet18 will do as MODEL. For a second round, give the filled sheet
    as --train, with a new --out.
    """

    model: shared.AnyModel
    images: shared.Images
    out: Annotated[PathName, Help("FILE.csv", "Fill in its label column, then give it to --train.")]
    _: KW_ONLY
    count: Annotated[int, Help("N", "Ten for each class is a good start.", short="-n", within=COUNTS)] = 100
    train: Annotated[PathName | None, Help("LABELS", "Labels so far, to keep and to add to.")] = None
    task: Annotated[str, Help("KIND", "What --train holds: classify, multilabel or regress.")] = "classify"
    seed: Annotated[int, Help("N", "Another seed gives another choice.", within=shared.SEEDS)] = 0


@dataclass(frozen=True)
class SearchOptions(shared.InferenceOptions):
    """Find similar images, or near-duplicates.

    With --query, it lists the nearest images to each query. Without, it lists sets of copies: look for those before
    you split a folder into training and test images.
    """

    model: shared.AnyModel
    images: shared.Images
    _: KW_ONLY
    query: Annotated[PathName | None, Help("PATH", "An image, or a folder of them.")] = None
    count: Annotated[int, Help("N", "Matches for each query.", short="-n", within=COUNTS)] = 10
    threshold: Annotated[
        float | None, Help("COSINE", "Also count embeddings this close as duplicates; try 0.98.", within=(0, 1))
    ] = None
    out: Annotated[PathName | None, Help("FILE.csv", "Also write the results here.")] = None


@dataclass(frozen=True)
class ReportOptions(shared.Options):
    """Put runs side by side on one HTML page.

    Each run already has a report.html of its own. A page holds thumbnails of your images, so share it with care.
    """

    runs: Annotated[Sequence[PathName] | PathName, Help("RUN...", "Finished runs.", positional=True, repeated=True)]
    out: Annotated[PathName | None, Help("FILE.html", "Default: report.html, inside a lone run.")] = None


@dataclass(frozen=True)
class EmbedOptions(shared.InferenceOptions):
    """Write a vector for each image or sentence.

    Each comes with its image's path, or its line of the text file. Compare vectors by cosine. public:resnet18 as MODEL
    needs no training.
    """

    model: shared.AnyModel
    images: shared.Images
    out: Annotated[PathName, Help("FILE", "A file ending in .npz, .parquet or .csv.")]
    _: KW_ONLY
    layer: shared.Layer = None
    tile: shared.Tile = None
    precision: shared.Precision = None


@dataclass(frozen=True)
class ExportOptions(shared.LabelOptions):
    """Write a model that loads without selftaught.

    Choose onnx to deploy it, or for tiny, resnet9 or your own module. Choose timm or torchvision to go on in PyTorch;
    they come with a load.py that also prepares the images.
    """

    model: shared.AnyModel
    out: Annotated[PathName, Help("PATH", "A folder, or a .onnx, .safetensors, .pt or .pth file.")]
    _: KW_ONLY
    format: Annotated[str | None, Help("NAME", "timm (default), torchvision, onnx, detectron2, transformers.")] = None
    int8: Annotated[bool, Help("", "For onnx: quantise a transformer, which then runs quicker on a CPU.")] = False
    test: Annotated[PathName | None, Help("LABELS", "Measure what --int8 costs on these labelled images.")] = None
    images: Annotated[PathName | None, Help("IMAGES", "Or on these, as agreement with fp32.")] = None
    layer: shared.Layer = None
    size: shared.ModelSize = None
    backbone: shared.OwnBackbone = None


@dataclass(frozen=True)
class StudyOptions(shared.LabelOptions, shared.StartOptions):
    """See whether a paper's finding holds on your images.

    --minutes is for the whole study; --epochs is for each cell. On a CPU, use --backbone tiny.
    """

    name: Annotated[PathName, Help("NAME", "See `selftaught studies`; or a TOML file of your own.", positional=True)]
    images: shared.Images
    train: shared.Train
    test: Annotated[PathName, shared.FOR_SCORING]
    out: shared.RunFolder
    _: KW_ONLY
    seeds: Annotated[int, Help("N", "Three show the spread. More can be added later.", within=(1, 100))] = 1
    vary: Annotated[Overrides | None, Help("KEY=A,B", "Replace an axis, or add one.", repeated=True)] = None
    method: shared.MethodName = None


@dataclass(frozen=True)
class StudiesOptions(shared.Options):
    """List the papers' experiments that `study` repeats."""


@dataclass(frozen=True)
class MethodsOptions(shared.Options):
    """List the pretraining methods and their settings.

    Give a name to --method, and a setting to --set. If in doubt, keep the default method, multiview.
    """


@dataclass(frozen=True, kw_only=True)
class CacheOptions(shared.Options):
    """See how much disk decoded images and features take.

    Runs share this cache, and their models do not depend on it. Set SELFTAUGHT_CACHE to keep it on another disk.
    """

    clear: Annotated[bool, Help("", "Delete it. Images are decoded again when needed.")] = False


# In the order of `selftaught --help`.
COMMANDS: tuple[type[shared.Options], ...] = (
    *(DemoOptions, InspectOptions, FitOptions, AdaptOptions, PretrainOptions, EvaluateOptions, FinetuneOptions),
    *(DistillOptions, PredictOptions, SuggestOptions, SearchOptions, ReportOptions, EmbedOptions, ExportOptions),
    *(LabelOptions, StudyOptions, StudiesOptions, MethodsOptions, CacheOptions),
)
