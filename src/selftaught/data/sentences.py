"""This module reads sentences, or tables of pairs of them, and makes batches of their tokens."""

import csv
import hashlib
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from selftaught.data.batches import Batch, to_device
from selftaught.errors import UserError, require

TABLES = {".csv": ",;\t", ".tsv": "\t"}
HEADINGS = {"sent0", "sent1", "sentence1", "sentence_a", "anchor", "premise", "query", "text1", "sentence", "text"}
MOST_BYTES = 2**31


@dataclass(frozen=True)
class Text:
    """This holds the rows of a text file or of a table, and the pairs' scores if it has them."""

    rows: list[tuple[str, ...]]  # a sentence; or two that mean the same, and perhaps a third that does not
    scores: np.ndarray | None = None  # of pairs, for how alike they are

    @property
    def sentences(self) -> list[str]:
        """Return the sentences of all rows in one list."""
        return [sentence for row in self.rows for sentence in row]

    def alike(self) -> "Text":
        """Return the pairs whose score is in the top fifth of the scale, or all rows if there are no scores."""
        if self.scores is None:
            return self
        least = self.scores.min() + 0.8 * np.ptp(self.scores)
        return Text([row for row, score in zip(self.rows, self.scores, strict=True) if score >= least])


def pair_hash(row: tuple[str, ...]) -> str:
    """Return a digest of a row's first two sentences, in either order."""
    return hashlib.sha256(repr(sorted(row[:2])).encode()).hexdigest()[:12]


def read_text(source: str | Path) -> Text:
    """Read a text file with a sentence on each line, or a CSV or TSV of pairs."""
    path = Path(source).expanduser()
    require(path.is_file(), f"{path} is not a file. Give a text file with a sentence on each line, or a CSV of pairs.")
    require(path.stat().st_size <= MOST_BYTES, f"{path} is over {MOST_BYTES // 2**30} GB. Give a part of it.")
    try:
        content = path.read_text(encoding="utf-8-sig")
        require("\0" not in content, f"{path} is not UTF-8 text. Save it as UTF-8.")
        if path.suffix.lower() in TABLES:
            return _from_table(path, content)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except csv.Error as error:
        raise UserError(f"Cannot read {path} as a table: {error}. Look for an unclosed quote.") from None
    rows: list[tuple[str, ...]] = [(sentence,) for line in content.split("\n") if (sentence := line.strip())]
    require(rows, f"{path} has no sentences. Put one on each line.")
    return Text(rows)


def _from_table(path: Path, content: str) -> Text:
    def parsed(mark: str) -> list[tuple[str, ...]]:
        quoting: Literal[0, 3] = csv.QUOTE_NONE if path.suffix.lower() == ".tsv" else csv.QUOTE_MINIMAL
        reader = csv.reader(io.StringIO(content), delimiter=mark, quoting=quoting)
        return [cells for row in reader if any(cells := tuple(cell.strip() for cell in row))]

    rows = max(map(parsed, TABLES[path.suffix.lower()]), key=lambda table: sum(len(row) in (2, 3) for row in table))
    scored = bool(rows) and len(rows[-1]) == 3 and math.isfinite(_number(rows[-1][2]))
    if rows and (rows[0][0].lower() in HEADINGS or (scored and math.isnan(_number(rows[0][-1])))):
        rows = rows[1:]
    require(rows, f"{path} has no rows.")
    for row in rows:
        fits = len(row) == len(rows[-1]) <= 3 and all(row) and (not scored or math.isfinite(_number(row[2])))
        require(fits, f"{path}: each row needs two sentences, and perhaps a score or a third; but one is {row!r:.200}.")
    for column in list(zip(*rows, strict=True))[: 2 if scored else 3]:
        labels = all(math.isfinite(_number(cell)) for cell in column) or len(set(column)) <= min(50, len(column) // 10)
        problem = f"{path} has a column of labels or numbers, such as {column[0]!r}."
        require(not labels, f"{problem} Keep only the sentences.")
    return Text([row[:2] for row in rows], np.array([_number(row[2]) for row in rows])) if scored else Text(rows)


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


class Sentences:
    """This source gives batches of `tokens` (batch, sentences in a row, length), where -1 is padding."""

    def __init__(
        self, text: Text, tokenise: Callable[[Sequence[str]], list[list[int]]], batch_size: int, device: torch.device
    ) -> None:
        sentences = text.sentences
        tokenised = (tokenise(sentences[start : start + 4096]) for start in range(0, len(sentences), 4096))
        blocks = [[np.array(ids, np.int32) for ids in block] for block in tokenised]
        self.tokens = np.concatenate([np.concatenate(block) for block in blocks])
        self.lengths = np.array([len(ids) for block in blocks for ids in block]).reshape(len(text.rows), -1)
        self.starts = self.lengths.cumsum().reshape(self.lengths.shape) - self.lengths
        self.batch_size = batch_size
        self.device = torch.device(device.type)  # each process has its own GPU

    def __len__(self) -> int:
        return len(self.lengths)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Order an epoch so that each batch has sentences of about one length, and so little padding."""
        items = rng.permutation(len(self))
        size = self.batch_size
        whole = len(items) // size * size
        pools = np.split(items[:whole], range(16 * size, whole, 16 * size))
        batches = np.concatenate([pool[self.lengths[pool].max(1).argsort(kind="stable")] for pool in pools])
        return np.concatenate([rng.permutation(batches.reshape(-1, size)).ravel(), items[whole:]])

    def batch(self, items: np.ndarray) -> Batch:
        lengths = self.lengths[items, :, None]  # (B, sentences in a row, 1)
        starts = self.starts[items, :, None]
        places = np.arange(lengths.max())
        tokens = np.where(places < lengths, self.tokens[starts + np.minimum(places, lengths - 1)], -1)
        return {"tokens": to_device(tokens.astype(np.int64), self.device), "index": to_device(items, self.device)}
