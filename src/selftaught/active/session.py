"""A labelling session: the sheet, the pool as it grows, and all that the page may ask of them."""

import queue
import shlex
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from selftaught.active.learner import Learner, Progress
from selftaught.active.pictures import Picture, Pictures
from selftaught.active.pool import Pool
from selftaught.active.record import Answer, Change, Record
from selftaught.active.screens import Screen, Screens, View
from selftaught.console import say
from selftaught.data.files import Files
from selftaught.errors import Damaged, UserError, require


@dataclass(frozen=True)
class Finish:
    """How far the finishing run is. Once it is done, `command` predicts with it."""

    stage: Literal["", "working", "done", "failed"] = ""
    message: str = ""
    folder: str = ""
    command: str = ""


@dataclass(frozen=True)
class Status:
    """All that the page shows around the images."""

    sheet: str
    several: bool
    classes: list[dict[str, Any]]  # each with its name and count
    labelled: int
    restored: int  # rows that were put back after another program's save
    images: int
    embedded: int
    shape: float
    bands: int
    progress: Progress
    run: Finish


@dataclass(frozen=True)
class Saved:
    """The answers that are on disk after some changes, and the images that someone else had answered first."""

    answers: dict[str, Answer]
    conflicts: list[str]


class Session:
    """One thread calls `work`, which does all that is slow; any may call the rest. `files` are in random order."""

    def __init__(self, record: Record, files: Files, seed: int = 0) -> None:
        self.record = record
        self.files = files
        self.names = set(files)
        self.screens = Screens(files, seed)
        self.pool: Pool | None = None
        self.pictures: Pictures | None = None
        self.finish = Finish()
        self._lock = threading.RLock()
        self._learned: tuple[int, Learner] | None = None  # with the version of the record that it saw
        self._orders: queue.Queue[str] = queue.Queue()

    def work(self, pools: Iterator[Pool], fit: Callable[[], Any]) -> None:
        """Take in the pools as they come, and call `fit` whenever the page asks, until it asks to stop."""
        is_growing = True
        while True:
            try:
                order = self._orders.get(block=not is_growing, timeout=1)  # Windows sees no Ctrl-C while it waits
            except queue.Empty:
                pool = next(pools, None)
                is_growing = pool is not None
                if pool:
                    self.take(pool)
                continue
            if order == "stop":
                return
            self.finish = self._fitted(fit)

    def take(self, pool: Pool) -> None:
        """Choose from this pool from now on."""
        self.pictures = self.pictures or Pictures(self.files, pool.model.preprocessing.pixels)
        self.pool = pool

    def status(self) -> Status:
        """Return where the session stands."""
        with self._lock:
            learner, record, pictures = self._learner(), self.record, self.pictures
            unread = len(learner.pool.files.skipped) - len(self.files.skipped) if learner else 0
            return Status(
                sheet=record.sheet.path.name,
                several=record.task == "multilabel",
                classes=[{"name": name, "count": count} for name, count in record.counts().items()],
                labelled=record.labelled(),
                restored=record.sheet.restored,
                images=len(self.files) - unread,
                embedded=len(learner.pool.files) if learner else 0,
                shape=pictures.shape if pictures else 1,
                bands=pictures.pixels.channels if pictures else 3,
                progress=learner.progress if learner else Progress(),
                run=self.finish,
            )

    def screen(self, view: View) -> Screen:
        """Return a view's images. There are none until the first are embedded."""
        with self._lock:
            learner = self._learner()
            return self.screens.show(view, learner) if learner else Screen([], False)

    def picture(self, wanted: Picture) -> tuple[bytes, str]:
        """Return one of the images that were found at the start, and its media type."""
        if not (self.pictures and wanted.name in self.names):
            raise UserError("There is no such image.")
        return self.pictures.encode(wanted)

    def change(self, changes: list[Change]) -> Saved:
        """Write these changes to the sheet. They are on disk when this returns."""
        for change in changes:
            require(change.name in self.names, f"{change.name} is not among the images.")
        with self._lock:
            self._refresh()
            conflicts = self.record.apply(changes)
            return Saved({change.name: self.record.answers.get(change.name, Answer()) for change in changes}, conflicts)

    def change_class(self, old: str | None, new: str | None) -> Status:
        """Rename a class. Without `old` this makes one, and without `new` it removes one."""
        with self._lock:
            self._refresh()
            if old is None:
                self.record.add_class(new or "")
            elif new is None:
                self.record.remove_class(old)
            else:
                self.record.rename_class(old, new)
            return self.status()

    def ask_to_finish(self) -> None:
        """Have `work` make the run, unless it is at that already."""
        with self._lock:
            if self.finish.stage != "working":
                self.finish = Finish("working")
                self._orders.put("finish")

    def report(self) -> Path:
        """Return the finished run's report."""
        require(self.finish.stage == "done", "There is no report yet. Press Finish first.")
        return Path(self.finish.folder, "report.html")

    def stop(self) -> None:
        """Have `work` return."""
        self._orders.put("stop")

    def close(self) -> None:
        """Look at the sheet once more, in case a spreadsheet has saved an old copy since the page last asked."""
        with self._lock:
            self._refresh()

    def _refresh(self) -> None:
        try:
            self.record.refresh()
        except UserError as error:  # it is no fault of the request, which may be sent again once the sheet is mended
            raise Damaged(str(error)) from None

    def _learner(self) -> Learner | None:
        """Return the model of the sheet and the pool as they are now."""
        self._refresh()
        record, pool = self.record, self.pool
        if not pool:
            return None
        if not (self._learned and self._learned[0] == record.version and self._learned[1].pool is pool):
            self._learned = record.version, Learner(pool, dict(record.answers), record.classes, record.task)
        return self._learned[1]

    def _fitted(self, fit: Callable[[], Any]) -> Finish:
        try:
            result = fit()
        except (UserError, OSError) as error:
            say(f"There is no classifier yet: {error}")
            return Finish("failed", str(error))
        say(f"{result.verdict} The run is in {result.out}.")
        words = ["selftaught", "predict", result.out, str(self.files.root), "--out", "predictions.csv"]
        return Finish("done", result.verdict, result.out, shlex.join(words))
