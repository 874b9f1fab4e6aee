"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# File and class names are not markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    """Print a message on standard error."""
    console.print(message)


def warn(message: str) -> None:
    """Print a warning on standard error, in yellow."""
    console.print(f"Warning: {message}", style="yellow")


def progress_bar() -> Progress:
    """Return a progress bar that shows only on a terminal, and vanishes when it ends."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def duration(seconds: float) -> str:
    """Return a rough length of time, such as "40 s", "3 min" or "2.5 h"."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(count: float, noun: str) -> str:
    """Return a number with its noun, such as "1 step" or "1,200 steps"."""
    number = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
    return f"{number} {noun}{'s' * (number != '1')}"
