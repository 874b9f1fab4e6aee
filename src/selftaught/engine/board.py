"""Metrics for TensorBoard."""

import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from selftaught.engine.monitors import Row


class Board(EventsWriter):
    """A board writes TensorBoard's event files, in the caller's thread.

    The thread of `SummaryWriter` dies on a full disk, and the caller then waits for ever.
    """

    def __init__(self, folder: Path, step: int) -> None:
        """Begin a file that makes TensorBoard forget what earlier ones say of the steps after `step`.

        The path is absolute, since the writer takes a leading "s3:" or "gs:" for a bucket. The name ends in the step,
        since the writer names files by the second and would overwrite one of the same name.
        """
        folder.mkdir(exist_ok=True)
        super().__init__(str(folder.absolute() / "events"), f".{step:09}")
        self.write_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def log(self, step: int, row: Row) -> None:
        """Record each figure of `row` at `step`."""
        for name, value in row.items():
            self.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
