"""Each command hands its arguments to the function of the same name."""

import contextlib
import dataclasses
import json as json_module
import sys
from typing import Annotated, Any

import typer
from typer import Option

import selftaught
from selftaught.cli import options as o
from selftaught.launchers import launched

app = typer.Typer(
    help="Learn from unlabelled images, see whether it helped, and get a model that loads anywhere. "
    "Start with `selftaught demo`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help starts in a third of the time
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def call(name: str, arguments: dict[str, Any]) -> None:
    from selftaught.cli import show

    arguments = dict(arguments)
    as_json = arguments.pop("json")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # whatever a library or the user's module prints
            result = getattr(selftaught, name)(**arguments)
    except (selftaught.UserError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    except KeyboardInterrupt as stop:
        typer.echo(f"Stopped. {stop}", err=True)
        raise typer.Exit(130) from None
    if (place := launched()) and place.rank and arguments.get("processes", 1) != 1:
        return  # the first process speaks for all
    if as_json:
        typer.echo(json_module.dumps(dataclasses.asdict(result)))
    else:
        getattr(show, name)(result)


@app.command()
def demo(out: o.Run = "runs/demo", device: o.Device = None, json: o.Json = False) -> None:
    """Try it all on handwritten digits: offline, in under a minute."""
    call("demo", locals())


@app.command()
def inspect(
    images: o.Images,
    train: Annotated[str | None, Option(metavar="LABELS", help="Also count these labels' classes.")] = None,
    test: Annotated[str | None, Option(metavar="LABELS", help="Also look for copies of these images.")] = None,
    tile: o.Tile = None,
    json: o.Json = False,
) -> None:
    """See what is in a folder, and what is wrong with it, before training."""
    call("inspect", locals())


@app.command()
def fit(
    images: o.Images,
    train: o.Train,
    out: o.Run,
    test: o.MaybeTest = None,
    labels_per_class: o.PerClass = None,
    label_fraction: o.Fraction = None,
    minutes: o.Minutes = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    domain: o.Domain = None,
    tile: o.Tile = None,
    bands: o.Bands = None,
    method: o.Method = None,
    backbone: o.Backbone = None,
    weights: o.Weights = None,
    size: o.Size = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = None,
    device: o.Device = None,
    processes: o.Processes = None,
    config: o.Config = None,
    set: o.Set = None,
    json: o.Json = False,
) -> None:
    """Images and a few labels in; the best classifier out.

    Pretrains, compares the ways to a classifier on held-out labels, keeps what wins, and says whether pretraining
    helped. --epochs and --steps set the pretraining; the rest follows in proportion. After labels change, the same
    command keeps the pretraining and redoes the rest.
    """
    call("fit", locals())


@app.command()
def pretrain(
    images: o.Images,
    out: o.Run,
    method: o.Method = None,
    backbone: o.Backbone = None,
    weights: o.Weights = None,
    size: o.Size = None,
    batch_size: o.BatchSize = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    minutes: o.Minutes = None,
    domain: o.Domain = None,
    tile: o.Tile = None,
    bands: o.Bands = None,
    seed: o.Seed = None,
    device: o.Device = None,
    processes: o.Processes = None,
    train: Annotated[str | None, Option(metavar="LABELS", help="With --test: show kNN accuracy on the way.")] = None,
    test: o.MaybeTest = None,
    config: o.Config = None,
    set: o.Set = None,
    json: o.Json = False,
) -> None:
    """Learn an encoder from unlabelled images, videos or text.

    Ctrl-C saves and stops. Afterwards, `evaluate RUN --against public:resnet18` shows whether it helped.
    """
    call("pretrain", locals())


@app.command()
def evaluate(
    model: o.Model,
    train: Annotated[str | None, Option(metavar="LABELS", help=f"Labels for the probes: {o.LABELS}.")] = None,
    test: o.MaybeTest = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    against: Annotated[list[str] | None, Option(metavar="MODEL...", help="Other models to put beside it.")] = None,
    layer: Annotated[str | None, Option(metavar="N|all", help="Score an earlier stage, or every stage.")] = None,
    size: o.ModelSize = None,
    backbone: o.OwnBackbone = None,
    device: o.Device = None,
    json: o.Json = False,
) -> None:
    """Score frozen features by kNN, linear and few-label probes, and by retrieval.

    Retrieval needs only --test, whose classes may be new to the model. A text encoder takes a CSV of scored pairs.
    """
    against = [*(against or ()), *(more or ())] or None  # an option takes one value; the rest arrive as `more`
    del more
    call("evaluate", locals())


@app.command()
def finetune(
    model: o.Model,
    train: o.Train,
    out: o.Run,
    test: o.MaybeTest = None,
    task: Annotated[str | None, Option(metavar="KIND", help="classify (default), segment or detect.")] = None,
    labels_per_class: o.PerClass = None,
    label_fraction: o.Fraction = None,
    size: o.ModelSize = None,
    batch_size: o.BatchSize = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    minutes: o.Minutes = None,
    domain: o.Domain = None,
    seed: o.Seed = None,
    backbone: o.OwnBackbone = None,
    device: o.Device = None,
    processes: o.Processes = None,
    config: o.Config = None,
    set: o.Set = None,
    json: o.Json = False,
) -> None:
    """Make a classifier, a segmenter or a detector of a model, from labels.

    To segment, LABELS is a folder that holds images/ and masks/. To detect, it is a COCO JSON file.
    --set head_layer=1 keeps the first layer of the projection head, as SimCLR v2 does.
    """
    call("finetune", locals())


@app.command()
def distill(
    model: o.Model,
    images: o.Images,
    out: o.Run,
    backbone: o.Backbone = None,
    weights: o.Weights = None,
    train: Annotated[str | None, Option(metavar="LABELS", help="True labels to mix with the teacher's.")] = None,
    test: o.MaybeTest = None,
    labels_per_class: o.PerClass = None,
    label_fraction: o.Fraction = None,
    size: o.Size = None,
    teacher_size: o.ModelSize = None,
    teacher_backbone: o.OwnBackbone = None,
    batch_size: o.BatchSize = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    minutes: o.Minutes = None,
    domain: o.Domain = None,
    seed: o.Seed = None,
    device: o.Device = None,
    processes: o.Processes = None,
    config: o.Config = None,
    set: o.Set = None,
    json: o.Json = False,
) -> None:
    """Teach a smaller student, on unlabelled images.

    MODEL is the teacher and --backbone the student. It learns the teacher's classes, or else its features.
    """
    call("distill", locals())


@app.command()
def predict(
    model: o.Model,
    images: o.Images,
    out: Annotated[str, Option(metavar="PATH", help="A CSV for path, label and confidence; or a folder for pictures.")],
    masks: Annotated[str | None, Option(metavar="FOLDER", help="White where to inpaint. Default: the middle.")] = None,
    tile: o.Tile = None,
    backbone: o.OwnBackbone = None,
    device: o.Device = None,
    json: o.Json = False,
) -> None:
    """Label images; or give masks, boxes, colour or detail, with a run of that task."""
    call("predict", locals())


@app.command()
def suggest(
    model: o.Model,
    images: o.Images,
    out: Annotated[str, Option(metavar="FILE.csv", help="Fill in its label column, then give it to --train.")],
    count: Annotated[int, Option("--count", "-n", metavar="N", help="Ten for each class is a good start.")] = 100,
    train: Annotated[str | None, Option(metavar="LABELS", help="Labels so far, to keep and to add to.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Another seed gives another choice.")] = 0,
    size: o.ModelSize = None,
    backbone: o.OwnBackbone = None,
    device: o.Device = None,
    json: o.Json = False,
) -> None:
    """Choose which images to label first."""
    call("suggest", locals())


@app.command()
def search(
    model: o.Model,
    images: o.Images,
    query: Annotated[str | None, Option(metavar="PATH", help="An image, or a folder of them.")] = None,
    count: Annotated[int, Option("--count", "-n", metavar="N", help="Matches for each query.")] = 10,
    threshold: Annotated[
        float | None, Option(metavar="COSINE", help="Also count embeddings this close as duplicates; try 0.98.")
    ] = None,
    out: Annotated[str | None, Option(metavar="FILE.csv", help="Also write the results here.")] = None,
    size: o.ModelSize = None,
    backbone: o.OwnBackbone = None,
    device: o.Device = None,
    json: o.Json = False,
) -> None:
    """Find images like --query or, without one, near-duplicates."""
    call("search", locals())


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Finished run folders.")],
    out: Annotated[str | None, Option(metavar="FILE.html", help="Default: report.html, inside a lone run.")] = None,
    json: o.Json = False,
) -> None:
    """Put runs side by side on one HTML page."""
    call("report", locals())


@app.command()
def embed(
    model: o.Model,
    images: o.Images,
    out: Annotated[str, Option(metavar="FILE", help="A file ending in .npz, .parquet or .csv.")],
    layer: o.Layer = None,
    tile: o.Tile = None,
    size: o.ModelSize = None,
    backbone: o.OwnBackbone = None,
    device: o.Device = None,
    json: o.Json = False,
) -> None:
    """Write one vector for each image with its path, or for each line of a text file."""
    call("embed", locals())


@app.command()
def export(
    model: o.Model,
    out: Annotated[str, Option(metavar="PATH", help="A folder, or a .onnx, .safetensors, .pt or .pth file.")],
    format: Annotated[
        str | None, Option(metavar="NAME", help="timm (default), torchvision, onnx, detectron2, transformers.")
    ] = None,
    layer: o.Layer = None,
    size: o.ModelSize = None,
    backbone: o.OwnBackbone = None,
    json: o.Json = False,
) -> None:
    """Write a model that loads without selftaught."""
    call("export", locals())


@app.command()
def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help="See `selftaught studies`; or a TOML file of your own.")],
    images: o.Images,
    train: o.Train,
    test: Annotated[str, Option(metavar="LABELS", help="Labels of other images, used only for scoring.")],
    out: o.Run,
    minutes: o.Minutes = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    seeds: Annotated[int, Option(metavar="N", help="Three show the spread. More can be added later.")] = 1,
    vary: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="Replace an axis, or add one.")] = None,
    method: o.Method = None,
    backbone: o.Backbone = None,
    weights: o.Weights = None,
    size: o.Size = None,
    batch_size: o.BatchSize = None,
    domain: o.Domain = None,
    device: o.Device = None,
    config: o.Config = None,
    set: o.Set = None,
    json: o.Json = False,
) -> None:
    """See whether a paper's finding holds on your images.

    --minutes is for the whole study; --epochs is for each cell. On a CPU, use --backbone tiny.
    """
    call("study", locals())


@app.command()
def studies(json: o.Json = False) -> None:
    """List the studies."""
    call("studies", locals())


@app.command()
def methods(json: o.Json = False) -> None:
    """List the pretraining methods and their settings."""
    call("methods", locals())


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete it. Images are decoded again when needed.")] = False,
    json: o.Json = False,
) -> None:
    """See how much disk the decoded images take."""
    call("cache", locals())
