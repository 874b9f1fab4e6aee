"""Write one vector for each image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from selftaught.atomic import replacing
from selftaught.commands import command
from selftaught.commands.options import EmbedOptions
from selftaught.data.clips import find_frames
from selftaught.data.files import Skipped, report_skipped
from selftaught.data.sentences import read_text
from selftaught.data.tables import write_csv
from selftaught.data.tiling import in_tiles
from selftaught.errors import require
from selftaught.extras import need_extra
from selftaught.model.network import checked_precision
from selftaught.model.registry import open_model
from selftaught.model.text import is_text, open_text_model
from selftaught.runs.outputs import claim, remember, unedited


@dataclass(frozen=True)
class Embedded:
    """The result of `embed`."""

    out: str
    images: int
    width: int
    skipped: list[Skipped]


@command(EmbedOptions)
def embed(options: EmbedOptions) -> Embedded:
    """Write `.npz`, `.parquet` or `.csv`. For vectors in memory, use `load(model).embed(images)`.

    A text encoder takes a text file as `images`, and its output has sentences in the place of paths.
    """
    suffix = Path(options.out).suffix.lower()
    if suffix == ".parquet":
        need_extra("parquet", "pyarrow")
    path = claim(options.out, WRITERS, unedited("embed"))
    key = "sentence" if is_text(options.model) else "path"
    names, vectors, skipped = _of_sentences(options) if key == "sentence" else _of_images(options)
    report_skipped(skipped)
    WRITERS[suffix](path, key, names, vectors)
    remember(path, "embed")
    return Embedded(str(path), len(names), vectors.shape[1], skipped)


def _of_images(options: EmbedOptions) -> tuple[list[str], np.ndarray, list[Skipped]]:
    files = find_frames(options.images)
    model = open_model(options.model, in_tiles(files, options.tile), options.size, options.backbone, options.device)
    if options.layer is not None:
        model.cut_at(options.layer)
    model.precision = checked_precision(options.precision or model.precision)
    found = model.embed(files, tile=options.tile or None)
    return found.paths, found.vectors, found.skipped


def _of_sentences(options: EmbedOptions) -> tuple[list[str], np.ndarray, list[Skipped]]:
    require(options.layer is None and options.size is None, "--layer and --size are for models of images.")
    sentences = read_text(options.images).sentences
    return sentences, open_text_model(options.model, options.device).embed(sentences), []


def _write_npz(path: Path, key: str, names: list[str], vectors: np.ndarray) -> None:
    arrays: dict[str, Any] = {f"{key}s": np.array(names), "embeddings": vectors}
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def _write_parquet(path: Path, key: str, names: list[str], vectors: np.ndarray) -> None:
    import pyarrow
    import pyarrow.parquet

    lists = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    names = [name.encode(errors="surrogateescape").decode(errors="backslashreplace") for name in names]  # only UTF-8
    with replacing(path) as partial:
        pyarrow.parquet.write_table(pyarrow.table({key: names, "embedding": lists}), partial, row_group_size=10_000)


def _write_csv(path: Path, key: str, names: list[str], vectors: np.ndarray) -> None:
    header = [key, *(f"embedding_{number}" for number in range(vectors.shape[1]))]
    write_csv(path, header, ((name, *vector) for name, vector in zip(names, vectors, strict=True)))


WRITERS = {".npz": _write_npz, ".parquet": _write_parquet, ".csv": _write_csv}
