"""What the loop keeps on disk: the last two checkpoints, and metrics as JSON lines and for TensorBoard."""

import json
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import nn

from selftaught.atomic import replacing
from selftaught.console import warn
from selftaught.engine.board import Board
from selftaught.engine.monitors import Row
from selftaught.engine.plan import Plan
from selftaught.errors import Damaged, UserError, require, writing
from selftaught.model.folder import read_weights, write_tensors

CHECKPOINT = "checkpoint.safetensors"
PREVIOUS = "checkpoint-previous.safetensors"
METRICS = "metrics.jsonl"


@dataclass
class Position:
    """A position says where a run stands. It is saved inside the checkpoint, so the two cannot disagree."""

    plan: Plan
    order: str | None = None  # a digest of the training items in their order; 0.3.0 kept none
    step: int = 0
    dropped: list[int] = field(default_factory=list)  # steps that were not finite
    timed_steps: int = 0
    timed_seconds: float = 0.0
    rows: int = 0  # of metrics
    rows_checksum: int = 0
    main_rows: list[Row] = field(default_factory=list)  # what the outcome needs, should the metrics be lost


class Records:
    """The records are the checkpoints of `state` and the metrics of one training, kept in `folder`."""

    def __init__(self, folder: Path, state: nn.Module) -> None:
        self.folder, self.state = folder, state
        self.history: list[Row] = []
        self.checksum = 0  # of the history's lines
        self.board: Board | None = None
        self.unbounded = self._not_finite()  # a user's module may keep a mask of infinities

    def has_checkpoint(self) -> bool:
        return any((self.folder / name).exists() for name in (CHECKPOINT, PREVIOUS))

    def is_finite(self) -> bool:
        """Tell whether every tensor of the state that began finite still is."""
        return self._not_finite() <= self.unbounded

    def save(self, position: Position) -> None:
        """Write a checkpoint, and keep the one before it in case this one is damaged later."""
        assert self.board
        position.rows, position.rows_checksum = len(self.history), self.checksum
        first, *later = self.history
        position.main_rows = [first, *(row for row in later[:-1] if "spread" in row), *later[-1:]]
        if (self.folder / CHECKPOINT).exists():
            self.forget_previous()  # first, so that there are never three
        notes = {"position": json.dumps(asdict(position))}
        write_tensors(self.folder / CHECKPOINT, self.state.state_dict(), notes, keep_as=self.folder / PREVIOUS)
        with writing(self.folder / "tensorboard"):
            self.board.flush()

    def forget_previous(self) -> None:
        """Delete the older of the two checkpoints."""
        (self.folder / PREVIOUS).unlink(missing_ok=True)

    def restore(self) -> Position:
        """Go back to the last good checkpoint, and forget the metrics that came after it."""
        path, previous = self.folder / CHECKPOINT, self.folder / PREVIOUS
        if not path.exists():  # stopped between the two renames of a save
            previous.replace(path)
        try:
            saved = json.loads(read_weights(self.state, path)["position"])
        except UserError as error:
            if not (isinstance(error, Damaged) and previous.exists()):
                raise UserError(f"{error} Restore it from a copy, or delete it to train from the start.") from error
            warn(f"{error} Going back to the checkpoint before it.")
            previous.replace(path)
            return self.restore()
        require("plan" in saved, f"{path} is from an older release. Finish the run with that, or delete this file.")
        position = Position(**saved | {"plan": Plan(**saved["plan"])})
        self.rewind(position)
        return position

    def rewind(self, position: Position) -> None:
        """Cut the metrics back to those that `position` had seen, and open them for logging."""
        self.close()
        path = self.folder / METRICS
        kept = b""
        with suppress(FileNotFoundError), path.open("rb") as file:
            kept = b"".join(file.readlines()[: position.rows])
        if position.rows_checksum != zlib.crc32(kept):
            warn(f"{path} is damaged. The training is not affected, but its curves so far keep only a few points.")
            kept = b"".join(map(_line, position.main_rows))
        with replacing(path) as partial:
            partial.write_bytes(kept)
        self.history, self.checksum = list(map(json.loads, kept.splitlines())), zlib.crc32(kept)
        with writing(self.folder / "tensorboard"):
            self.board = Board(self.folder / "tensorboard", position.step)

    def log(self, step: int, row: Row) -> None:
        """Add a row of figures to the history, the metrics file and TensorBoard."""
        assert self.board
        self.history.append({"step": step} | row)
        self.checksum = zlib.crc32(line := _line(self.history[-1]), self.checksum)
        with writing(self.folder / METRICS), (self.folder / METRICS).open("ab") as file:
            file.write(line)
            self.board.log(step, row)

    def close(self) -> None:
        if self.board:
            board, self.board = self.board, None
            with suppress(OSError):  # all up to the last checkpoint is written, and the rest will be done again
                board.close()

    def _not_finite(self) -> set[str]:
        return {name for name, tensor in self.state.state_dict().items() if not tensor.isfinite().all()}


def _line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()
