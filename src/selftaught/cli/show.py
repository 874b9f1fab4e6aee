"""Results as text for people: one function for each command."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from selftaught.workflows.demo import Demo
    from selftaught.workflows.embed import Embedded
    from selftaught.workflows.evaluate import Evaluation
    from selftaught.workflows.export import Exported
    from selftaught.workflows.methods import Methods
    from selftaught.workflows.pretrain import Pretrained

console = Console(markup=False, emoji=False, highlight=False)


def line(text: str) -> None:
    console.print(text, soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, title in enumerate(header):
        grid.add_column(title, justify="right" if number else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    console.print(grid)


def pretrain(result: "Pretrained") -> None:
    line(
        f"Trained on {result.images:,} images for {result.steps:,} steps, at {result.images_per_second:,.0f} a second."
    )
    names = {"spread": "feature spread", "rank": "effective rank", "knn": "kNN on a sample"}
    shown = [key for key in names if key in result.before and key in result.after]
    table(("", "before", "after"), [(names[k], f"{result.before[k]:.3g}", f"{result.after[k]:.3g}") for k in shown])
    for warning in result.warnings:
        line(f"Warning: {warning}")
    line(f"The model is in {result.out}.")


def evaluate(result: "Evaluation") -> None:
    models = [result, *result.against]
    few = [
        (f"{points[0].labels_per_class} per class", *(f"{p.mean:.1%} ± {100 * p.std:.1f}" for p in points))
        for points in zip(*(model.few_labels for model in models), strict=False)
    ]
    table(
        ("", *(model.model for model in models)),
        [
            ("size", *(f"{model.size} px" for model in models)),
            (f"kNN (k = {result.k})", *(f"{model.knn:.1%}" for model in models)),
            ("linear probe", *(f"{model.linear:.1%}" for model in models)),
            *few,
            ("feature spread", *(f"{model.spread:.2f}" for model in models)),
            ("effective rank", *(f"{model.rank:.0f}" for model in models)),
        ],
    )
    line(f"Accuracy on {result.test_images:,} test images. ± is the deviation over ten draws of the labels.")


def embed(result: "Embedded") -> None:
    line(f"Wrote {result.images:,} vectors of {result.width} numbers to {result.out}.")


def export(result: "Exported") -> None:
    line(f"Wrote for {result.format}: {', '.join(result.files)}")


def methods(result: "Methods") -> None:
    for method in result.methods:
        line(f"{method.name}: {method.summary} {method.paper or ''}")
        settings = (
            f"{key}={str(value).replace(' ', '').strip('()').lower()}" for key, value in method.settings.items()
        )
        console.print(" ".join(settings), style="dim", end="\n\n")
    line("Change any of these with --set KEY=VALUE. The defaults follow your data; these are for photos at 224 px.")


def demo(result: "Demo") -> None:
    evaluate(result.evaluation)
