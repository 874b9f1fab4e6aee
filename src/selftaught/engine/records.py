"""What the loop keeps on disk: the checkpoint, and metrics as JSON lines and for TensorBoard."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors
from tensorboardX import SummaryWriter
from torch import nn

from selftaught.engine.monitors import Row
from selftaught.errors import UserError
from selftaught.model.folder import read_weights, write_tensors

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"


@dataclass
class Position:
    """Where a run stands. It is saved inside the checkpoint, so the two cannot disagree."""

    step: int = 0
    dropped: list[int] = field(default_factory=list)  # steps that were not finite
    timed_steps: int = 0
    timed_seconds: float = 0.0
    rows: int = 0  # of metrics


class Records:
    def __init__(self, folder: Path, state: nn.Module) -> None:
        self.folder, self.state = folder, state
        self.history: list[Row] = []
        self.board: SummaryWriter | None = None

    def save(self, position: Position) -> None:
        position.rows = len(self.history)
        write_tensors(self.folder / CHECKPOINT, self.state.state_dict(), {"position": json.dumps(asdict(position))})

    def restore(self) -> Position:
        """Go back to the checkpoint, and forget the metrics that came after it."""
        path = self.folder / CHECKPOINT
        try:
            read_weights(self.state, path)
        except UserError as error:
            raise UserError(f"{error} Delete that file to train again from the start.") from error
        with safetensors.safe_open(path, "pt") as file:
            position = Position(**json.loads(file.metadata()["position"]))
        self.rewind(position)
        return position

    def rewind(self, position: Position) -> None:
        self.close()
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / METRICS).open("a+b") as file:
            file.seek(0)
            kept = file.readlines()[: position.rows]
            file.truncate(sum(map(len, kept)))
        self.history = [json.loads(line) for line in kept]
        # An absolute path, since the writer takes a leading "s3:" or "gs:" for a bucket.
        self.board = SummaryWriter(str(self.folder.absolute() / "tensorboard"), purge_step=position.step + 1)

    def log(self, step: int, row: Row) -> None:
        assert self.board
        self.history.append({"step": step} | row)
        with (self.folder / METRICS).open("a") as file:
            file.write(json.dumps(self.history[-1]) + "\n")
        for name, value in row.items():
            self.board.add_scalar(name, value, step)

    def close(self) -> None:
        if self.board:
            self.board.close()
