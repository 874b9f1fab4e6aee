"""This module runs a reader over many files on every core, in order and in bounded memory."""

import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import numpy as np
from joblib import cpu_count
from joblib.externals.loky import get_reusable_executor

from selftaught.console import progress_bar
from selftaught.data.files import Files, Skipped, Unavailable
from selftaught.data.formats.decode import forget_scenes

T = TypeVar("T")
# Small files hold the interpreter lock, so they need processes; those repay their start from about here.
PROCESSES_FROM = 4000


def read_all(
    read: Callable[[Path], T], files: Files, skipped: list[Skipped], title: str, chunk: int = 128
) -> Iterator[tuple[int, T]]:
    """Yield (row, read(path)) for each file that can be read, and add the others to `skipped`."""
    workers = cpu_count()
    chunk = max(1, min(chunk, len(files) // (4 * workers)))
    starts = iter(range(0, len(files), chunk))
    tiled = bool((np.char.find(files.names, b"#xywh=") >= 0).any())  # threads share the decoded scene
    # Unlike the standard process pool, loky needs no `if __name__ == "__main__"` in the user's script.
    executor = (
        nullcontext(get_reusable_executor(workers, initializer=_leave_ctrl_c_to_parent))
        if len(files) >= PROCESSES_FROM and not tiled
        else ThreadPoolExecutor(workers)
    )
    with executor as pool, progress_bar() as bar:
        task = bar.add_task(title, total=len(files))
        pending: deque = deque()
        while True:
            while len(pending) < 2 * workers and (start := next(starts, None)) is not None:
                part = Files(files.root.absolute(), files.names[start : start + chunk])
                pending.append((start, pool.submit(read_some, read, part)))
            if not pending:
                forget_scenes()
                return
            first, future = pending.popleft()
            for row, result in enumerate(future.result(), first):
                if isinstance(result, Skipped):
                    skipped.append(result)
                else:
                    yield row, result
            bar.advance(task, chunk)


def read_some(read: Callable[[Path], T], files: Files) -> list[T | Skipped]:
    """Read these files in the calling thread. A file that fails gives a `Skipped` in place of its result."""
    results: list[T | Skipped] = []
    for name in files:
        try:
            results.append(read(files.root / name))
        except MemoryError:  # it may pass, so the store must not remember the file as a bad one
            raise
        except Exception as error:  # decoders raise every kind of error on damaged files
            kind = Unavailable if isinstance(error, OSError) and error.errno else Skipped  # decoders set no errno
            results.append(kind(name, getattr(error, "strerror", None) or str(error) or type(error).__name__))
    return results


def _leave_ctrl_c_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
