"""Results as text for people: one function for each command."""

from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from selftaught.console import counted

if TYPE_CHECKING:
    from selftaught.commands.adapt import Adapted
    from selftaught.commands.cache import Cache
    from selftaught.commands.distill import Distilled
    from selftaught.commands.embed import Embedded
    from selftaught.commands.evaluate import Evaluation
    from selftaught.commands.export import Exported
    from selftaught.commands.finetune import Finetuned
    from selftaught.commands.fit import Fitted
    from selftaught.commands.inspect import Inspection
    from selftaught.commands.label import Labelling
    from selftaught.commands.methods import Methods
    from selftaught.commands.predict import Predicted
    from selftaught.commands.pretrain import Pretrained
    from selftaught.commands.report import Reported
    from selftaught.commands.search import Found
    from selftaught.commands.studies import Studies
    from selftaught.commands.study import Studied
    from selftaught.commands.suggest import Suggested

console = Console(markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Escape what cannot be printed: file names need not be valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def line(text: str) -> None:
    """Print a line of text."""
    console.print(printable(text), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table, with its first column on the left and the rest on the right."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, title in enumerate(header):
        grid.add_column(printable(title), justify="right" if number else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(printable, row))
    console.print(grid)


def percent(value: float | None) -> str:
    """Format a fraction, or leave a blank if there is none."""
    return "" if value is None else f"{value:.1%}"


def ending(result: "Adapted | Pretrained | Finetuned | Distilled | Fitted") -> None:
    """Print a training run's warnings, and where its model is."""
    for warning in result.warnings:
        line(f"Warning: {warning}")
    line(f"The model is in {result.out}. Its report is {Path(result.out, 'report.html')}.")


def pretrain(result: "Pretrained") -> None:
    """Print the speed, and the monitors' figures before and after."""
    steps = counted(result.steps, "step")
    line(f"Trained on {result.images:,} examples for {steps}: {result.images_per_second:,.0f} a second.")
    names = {"spread": "feature spread", "rank": "effective rank", "knn": "kNN on a sample"}
    shown = [key for key in names if key in result.before and key in result.after]
    table(("", "before", "after"), [(names[k], f"{result.before[k]:.3g}", f"{result.after[k]:.3g}") for k in shown])
    if result.task:
        line(result.verdict)
    ending(result)


def adapt(result: "Adapted") -> None:
    """Print what was adapted to how many images."""
    line(f"Adapted {result.backbone} at {result.size} px to {counted(result.images, 'image')}.")
    ending(result)


def evaluate(result: Any) -> None:
    """Print a column of scores for each model."""
    models = [result, *result.against]
    if hasattr(result, "spearman"):
        table(("", *(model.model for model in models)), [("Spearman", *(f"{model.spearman:.3f}" for model in models))])
        line(f"Between the cosines of {result.pairs:,} pairs and their scores.")
        return
    if result.layers:
        _layers(models)
    probes = [
        (f"kNN (k = {result.k})", *(percent(model.knn) for model in models)),
        ("linear probe", *(percent(model.linear) for model in models)),
    ]
    few = [
        (f"{points[0].labels_per_class} per class", *(_mean_of_draws(p.mean, p.std) for p in points))
        for points in zip(*(model.few_labels for model in models), strict=False)
    ]
    table(
        ("", *(model.model for model in models)),
        [
            ("size", *(f"{model.size} px" for model in models)),
            *(probes + few if result.k else []),
            *((f"recall at {k}", *(percent(model.recall_at.get(k)) for model in models)) for k in result.recall_at),
            ("feature spread", *(f"{model.spread:.2f}" for model in models)),
            ("effective rank", *(f"{model.rank:.0f}" for model in models)),
        ],
    )
    line(f"On {result.test_images:,} test images." + " ± is the deviation over ten draws of the labels." * bool(few))


def _mean_of_draws(mean: float, deviation: float) -> str:
    """Draws that take every label are all the same, and their deviation of zero would read as certainty."""
    return percent(mean) + f" ± {100 * deviation:.1f}" * (deviation > 1e-6)


def _layers(models: "list[Evaluation]") -> None:
    rows = [
        (
            f"{model.model}, " + (f"layer {row.layer}" if row.layer else "output"),
            *map(percent, (row.knn, row.linear, row.recall_at.get("1"))),
        )
        for model in models
        for row in (*model.layers, model)
    ]
    table(("", "kNN", "linear probe", "recall at 1"), rows)


def embed(result: "Embedded") -> None:
    """Print where the vectors are."""
    line(f"Wrote {counted(result.images, 'vector')} of {result.width} numbers to {result.out}.")


def export(result: "Exported") -> None:
    """Print the files that were written."""
    line(f"Wrote for {result.format}: {', '.join(result.files)}")
    for note in result.notes:
        line(note)


def methods(result: "Methods") -> None:
    """Print each method with its settings."""
    for method in result.methods:
        line(f"{method.name}: {method.summary} {method.paper or ''}")
        settings = (
            f"{key}={str(value).replace(' ', '').strip('()').lower()}" for key, value in method.settings.items()
        )
        console.print(" ".join(settings), style="dim", end="\n\n")
    line("Change any of these with --set KEY=VALUE. The defaults follow your data; these are for photos at 224 px.")


def cache(result: "Cache") -> None:
    """Print the cache's place and size."""
    freed = f" Freed {result.freed / 1e9:.2f} GB." * bool(result.freed)
    line(f"{result.folder} holds {result.bytes / 1e9:.2f} GB, and at most {result.cap / 1e9:g}.{freed}")


def inspect(result: "Inspection") -> None:
    """Print the counts, and the first ten of each kind of trouble."""

    def some(title: str, items: Sequence[str]) -> None:
        line(f"{title}: {len(items):,}" + "".join(f"\n  {item}" for item in items[:10]) + "\n  ..." * (len(items) > 10))

    line(f"Images: {result.images:,} ({'; '.join(f'{count:,} of {kind}' for kind, count in result.kinds.items())})")
    line(f"Sizes: {', '.join(f'{name} {size}' for name, size in result.sizes.items())}")
    if result.classes:
        some("Classes or top folders", [f"{name}: {count:,}" for name, count in result.classes.items()])
    some("Files that cannot be used", [f"{item.path}: {item.reason}" for item in result.skipped])
    some("Sets of near-duplicates", [", ".join(names[:5]) + ", ..." * (len(names) > 5) for names in result.duplicates])
    if result.test_copies:
        some("Test images that also appear in training", result.test_copies)
    for warning in result.warnings:
        line(f"Warning: {warning}")


def studies(result: "Studies") -> None:
    """Print each study's question."""
    for study in result.studies:
        line(f"{study.name}: {study.question}")


def study(result: "Studied") -> None:
    """Print each cell's scores, and each finding."""
    rows = [
        (
            f"{'*' if row.options == result.best else ' '} {', '.join(row.options.values())}",
            percent(row.validation),
            (percent(row.accuracy) or "failed") + ("" if row.deviation is None else f" ± {100 * row.deviation:.1f}"),
        )
        for row in result.cells
    ]
    table((f"  {', '.join(result.cells[0].options)} (* wins)", "held-out labels", "test"), rows)
    for finding in result.findings:
        line(f"{finding.says} Here: {finding.verdict}; {finding.evidence}.")
    line(f"report.html, results.csv and best.json, for pretrain --config, are in {result.out}.")


def fit(result: "Fitted") -> None:
    """Print the candidates and the verdict."""

    def figure(value: float | None, error: float | None = None) -> str:
        if "accuracy" in result.metric:
            return percent(value) + ("" if error is None else f" ± {100 * error:4.1f}")
        return ("" if value is None else f"{value:.3f}") + ("" if error is None else f" ± {error:.3f}")

    rows = [
        (
            f"{'*' if row.name == result.chosen else ' '} {row.name}",
            f"{row.size} px",
            figure(row.accuracy, row.error),
            figure(row.test_balanced_accuracy if row.test_score is None else row.test_score),
        )
        for row in result.candidates
    ]
    if rows:
        header = f"  {result.metric} (* kept)", "size", "held-out labels", "test" * (result.measured_on == "test")
        table(header, rows)
    if result.gain is not None and result.chosen != max(result.candidates, key=lambda row: row.accuracy or 0).name:
        line("The held-out labels are too few to show that another is better than the one kept.")
    line(f"{result.verdict} {result.advice}".strip())
    if result.suspects:
        line(f"{counted(result.suspects, 'label')} may be wrong: see {Path(result.out, 'suspect-labels.csv')}.")
    ending(result)


demo = fit


def finetune(result: "Finetuned") -> None:
    """Print each class's score and the verdict."""
    line(f"Trained on {result.labels:,} labels of {len(result.classes)} classes for {counted(result.steps, 'step')}.")
    for metric, values in (("IoU", result.iou), ("recall", result.recall)):
        if values:
            table(("class", metric), [(name, percent(value)) for name, value in values.items()])
    line(result.verdict)
    ending(result)


def distill(result: "Distilled") -> None:
    """Print the student beside its teacher."""
    rows = [("parameters", f"{result.parameters:,}", f"{result.teacher_parameters:,}")]
    if result.accuracy is not None:
        rows.append(("test accuracy", percent(result.accuracy), percent(result.teacher_accuracy)))
    table(("", f"student ({result.backbone})", "teacher"), rows)
    ending(result)


def predict(result: "Predicted") -> None:
    """Print how many images got each label."""
    if result.counts:
        table(("label", "images"), [(name, f"{count:,}") for name, count in list(result.counts.items())[:20]])
    line(f"Wrote {counted(result.images, 'prediction')} to {result.out}.")
    if result.unfamiliar:
        line(f"Unlike the images that the model was fitted on, so not to be trusted: {result.unfamiliar:,}.")


def label(result: "Labelling") -> None:
    """Print where the labels are, and the run if one was made."""
    run = f"The classifier is in {result.run}." if result.run else "The same command carries on, and --train reads it."
    line(f"{result.out} has {counted(result.labels, 'label')}. {run}")


def suggest(result: "Suggested") -> None:
    """Print where the sheet is."""
    line(
        f"Chose {len(result.paths):,} of {result.images:,} images. Label them in {result.out}, then use it as --train."
    )


def search(result: "Found") -> None:
    """Print the matches or the sets; only the first five if a file has them all."""
    most = 5 if result.out else None
    for query, matches in islice(groupby(result.matches, lambda match: match.query), most):
        table((f"like {query}", "similarity"), [(match.path, f"{match.similarity:.3f}") for match in matches])
    for names in result.duplicates[:most]:
        line("\n".join(names) + "\n")
    if not result.matches:
        line(f"Found {counted(len(result.duplicates), 'set')} of near-duplicates among {result.images:,} images.")
    if result.out:
        line(f"The whole list is in {result.out}.")


def report(result: "Reported") -> None:
    """Print where the page is."""
    line(f"Wrote {result.out}.")
