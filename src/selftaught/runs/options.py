"""The options that several commands share.

An option is a dataclass field with its `Help`. That one declaration gives the flag, the Python argument and the help
of both. This module does not import torch, so `--help` is quick.
"""

import math
import os
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Union

from selftaught.data.labels.hints import Hints
from selftaught.errors import UserError, require
from selftaught.settings import Overrides

if TYPE_CHECKING:
    from torch import nn

    from selftaught.method import Method
    from selftaught.model import Model


@dataclass(frozen=True)
class Help:
    """How an option appears on the command line, and what it may hold."""

    metavar: str
    text: str
    positional: bool = False
    repeated: bool = False
    short: str | None = None
    setting: bool = False  # --config and --set may give it too, and a run resumes only with the same value
    within: tuple[float, float] | None = None  # a whole number may equal the lower limit; a fraction may not


class Option(NamedTuple):
    """One field of an `Options` class."""

    name: str
    annotation: Any
    default: Any
    help: Help

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def text_type(self) -> type:
        """The type that its value has when it is typed on a command line."""
        members = typing.get_args(self.annotation) or (self.annotation,)
        return next((kind for kind in (str, int, float, bool) if kind in members), str)


@dataclass(frozen=True)
class Options:
    """The arguments of one command. A subclass's docstring is that command's `--help`."""

    def __post_init__(self) -> None:
        for option in self.declared():
            value = getattr(self, option.name)
            if option.help.repeated and isinstance(value, str):  # one value, not a sequence of letters
                object.__setattr__(self, option.name, [value])
            _check_kind(option, value)
            if option.help.within and isinstance(value, int | float):
                _check_range(option, value, *option.help.within)

    @classmethod
    def command(cls) -> str:
        """Return the name of the command that takes these options."""
        return cls.__name__.removesuffix("Options").lower()

    @classmethod
    def declared(cls) -> Iterator[Option]:
        """Yield the options in the order of the function's arguments."""
        for field in sorted(fields(cls), key=lambda field: field.kw_only is True):
            annotation, help = typing.get_args(field.type)
            yield Option(field.name, annotation, field.default, help)


def _check_kind(option: Option, value: Any) -> None:
    """Refuse data in memory where a path or a name is wanted."""
    if value is None and option.default is None:
        return
    kinds = _kinds(option.annotation)
    several = option.help.repeated and isinstance(value, Sequence)
    for member in value if several else [value]:
        if Path in kinds:
            is_model = typing.ForwardRef("Model") in kinds and _is_network(member)
            fits = is_model or isinstance(member, str | os.PathLike)
        elif Mapping in kinds:
            fits = isinstance(member, str) or isinstance(value, Mapping)
        else:
            fits = kinds - {Sequence} != {str, type(None)} or isinstance(member, str)
        if not fits:
            wanted = "a path" if Path in kinds else "a dict or texts" if Mapping in kinds else "a text"
            fix = IN_PLACE_OF_DATA.get(option.help.metavar, option.help.text)
            raise UserError(f"{option.name} takes {wanted}, but got {type(member).__name__}. {fix}")


def _is_network(value: Any) -> bool:
    """Tell whether this is a torch module, which it cannot be if nothing has imported torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _kinds(annotation: Any) -> set[Any]:
    """Return all the types that an annotation is made of."""
    members = typing.get_args(annotation)
    if not members:
        return {annotation}
    containers = {typing.get_origin(annotation)} & {Mapping, Sequence}
    return containers.union(*map(_kinds, members))


def _check_range(option: Option, value: float, low: float, high: float) -> None:
    if option.text_type is float:
        require(low < value <= high, f"{option.flag} must be above {low} and at most {high}, but is {value}.")
    span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    require(low <= value <= high, f"{option.flag} must be {span}, but is {value}.")


IN_PLACE_OF_DATA = {  # by the option's metavar
    "MODEL": "Give a run's folder, such as a result's .out, or public:NAME, or what selftaught.load returns.",
}
LABELS = "a folder of class folders, or a sheet (CSV, .xlsx, .jsonl) of path, label and optionally group"
FOR_SCORING = Help("LABELS", "Labels of other images, as for --train, used only for scoring.")
SIZES = (8, 2048)
SEEDS = (0, 2**32 - 1)

PathName = str | Path
Network = Union[str, "nn.Module", None]
ModelName = Union[str, Path, "Model"]

Images = Annotated[PathName, Help("IMAGES", "A folder of images, flat or nested. It needs no labels.", positional=True)]
AnyModel = Annotated[
    ModelName,
    Help(
        "MODEL",
        "A run folder; a timm model as public:NAME, such as public:resnet18, or untrained as random:NAME; "
        "or a Hugging Face encoder as text:NAME.",
        positional=True,
    ),
]
RunFolder = Annotated[PathName, Help("RUN", "The folder for the run. The same command again resumes it.")]
Train = Annotated[PathName, Help("LABELS", f"Labels to learn from: {LABELS}.")]
Test = Annotated[PathName | None, FOR_SCORING]
LabelledImages = Annotated[
    PathName | None, Help("IMAGES", "The folder of a sheet's images, if its paths do not start at the sheet.")
]
Device = Annotated[str | None, Help("NAME", "cpu, cuda, cuda:N or mps. Default: the best there is.")]
Precision = Annotated[
    str | None, Help("TYPE", "fp32 gives the same digits everywhere; bf16 is quicker on hardware that has it.")
]
Layer = Annotated[int | None, Help("N", "Cut after this stage; see `evaluate --layer all`.")]
Tile = Annotated[
    int | None, Help("PIXELS", "Cut larger images into tiles of this side, so that their detail is kept.", setting=True)
]
Bands = Annotated[
    str | Sequence[int] | None,
    Help("N,N,...", "Use only these bands, counted from 1, such as 4,3,2.", setting=True),
]
ModelSize = Annotated[
    int | None,
    Help("PIXELS", "The side that images are resized to. Default: the model's own.", setting=True, within=SIZES),
]
OwnBackbone = Annotated[
    Network, Help("FILE.py:FUNCTION", "Only for a run on your own module: that module again.", setting=True)
]
MethodName = Annotated[
    Union[str, "type[Method]", None],
    Help(
        "NAME",
        "Keep the default, multiview, unless you want a paper's: see `selftaught methods`. Or FILE.py:CLASS.",
        setting=True,
    ),
]


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(Options):
    """The options of commands that run a finished model."""

    size: ModelSize = None
    backbone: OwnBackbone = None
    device: Device = None


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    """The options of every command that reads labels."""

    path_column: Annotated[str | None, Help("NAME", "A sheet's column of images. Default: path, or the like.")] = None
    label_column: Annotated[
        str | Sequence[str] | None, Help("NAME", "Its column of labels. Default: label, or the like.", repeated=True)
    ] = None
    group_column: Annotated[
        str | None,
        Help("NAME", "Its column of groups, which no split divides; or none. Default: group, patient_id or the like."),
    ] = None
    unlabelled: Annotated[
        str | None, Help("LABEL", "The label or folder that means no label. With '', every label is a class.")
    ] = None

    @property
    def hints(self) -> Hints:
        """Return what the reader of labels needs of these options, with the command's images if it has any."""
        images = getattr(self, "images", None)
        return Hints(images, self.path_column, self.label_column, self.group_column, self.unlabelled)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """The options of every command that trains."""

    minutes: Annotated[
        float | None,
        Help("N", "About how long to take, all told. With no budget, a run aims at 30 or less.", setting=True),
    ] = None
    epochs: Annotated[
        float | None, Help("N", "Passes over the images. Give one of --epochs, --steps and --minutes.", setting=True)
    ] = None
    steps: Annotated[
        int | None, Help("N", "Updates of the weights. Unlike minutes, they make a run repeatable.", setting=True)
    ] = None
    domain: Annotated[
        str | None,
        Help(
            "KIND",
            "Which changes leave an image's meaning alone: photo; overhead or microscopy (any way up); "
            "upright (characters, X-rays, aligned parts). Default: the model's own, or photo.",
            setting=True,
        ),
    ] = None
    size: Annotated[
        int | None,
        Help(
            "PIXELS",
            "The side that images are resized to. Doubling it quadruples the work.",
            setting=True,
            within=SIZES,
        ),
    ] = None
    batch_size: Annotated[
        int | None, Help("N", "Images in a step. Lower it if memory runs out.", setting=True, within=(2, math.inf))
    ] = None
    device: Device = None
    config: Annotated[PathName | None, Help("FILE", "Settings as TOML or JSON. Flags and --set win over it.")] = None
    set: Annotated[
        Overrides | None,
        Help("KEY=VALUE", "Any other setting, such as lr=0.02; `selftaught methods` lists them.", repeated=True),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SingleRunOptions(TrainingOptions):
    """The options of commands that train one model, as a study does not."""

    seed: Annotated[
        int | None, Help("N", "Seeds weights, order, views and label draws. Default: 0.", setting=True, within=SEEDS)
    ] = None
    precision: Precision = None
    processes: Annotated[
        int | None, Help("N", "Share each step among N GPUs or processes. Across machines, use torchrun.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class StartOptions(TrainingOptions):
    """The options that choose the network to train and its first weights."""

    backbone: Annotated[
        Network,
        Help(
            "NAME",
            "Any timm model, resnet9, tiny (for small images on a CPU), or FILE.py:FUNCTION. Default: resnet18.",
            setting=True,
        ),
    ] = None
    weights: Annotated[
        PathName | None,
        Help(
            "START",
            "public, random, a run folder or a safetensors file. Default: public, but random for a paper's method.",
            setting=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class PretrainingOptions(SingleRunOptions, StartOptions):
    """The options of a pretraining stage, wherever it runs."""

    method: MethodName = None
    tile: Tile = None
    bands: Bands = None


@dataclass(frozen=True, kw_only=True)
class SupervisedOptions(LabelOptions, SingleRunOptions):
    """The options of commands that learn from labels."""

    test: Test = None
    labels_per_class: Annotated[
        int | None, Help("N", "Use only N labels of each class, drawn by --seed.", setting=True, within=(1, math.inf))
    ] = None
    label_fraction: Annotated[
        float | None, Help("F", "Or this share of the labels, evenly over the classes.", setting=True, within=(0, 1))
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        both = self.labels_per_class is not None and self.label_fraction is not None
        require(not both, "Give only one of --labels-per-class and --label-fraction.")
