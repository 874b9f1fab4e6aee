"""Write one vector for each image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from selftaught.atomic import replacing
from selftaught.data.clips import find_frames
from selftaught.data.files import Skipped, report_skipped
from selftaught.data.sentences import read_text
from selftaught.data.tables import write_csv
from selftaught.data.tiling import in_tiles
from selftaught.errors import require
from selftaught.extras import need_extra
from selftaught.model.registry import ModelName, open_model
from selftaught.model.text import is_text, open_text_model
from selftaught.workflows.outputs import claim, remember, unedited


@dataclass(frozen=True)
class Embedded:
    out: str
    images: int
    width: int
    skipped: list[Skipped]


def embed(
    model: ModelName,
    images: str | Path,
    out: str | Path,
    *,
    layer: int | None = None,
    tile: int | None = None,
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Embedded:
    """Write `.npz`, `.parquet` or `.csv`. For vectors in memory, use `load(model).embed(images)`.

    A text encoder takes a text file as `images`, and its output has sentences in the place of paths.
    """
    suffix = Path(out).suffix.lower()
    if suffix == ".parquet":
        need_extra("parquet", "pyarrow")
    path = claim(out, WRITERS, unedited)
    if is_text(model):
        require((layer, size) == (None, None), "--layer and --size are for models of images.")
        names = read_text(images).sentences
        key, vectors, skipped = "sentence", open_text_model(model, device).embed(names), []
    else:
        files = in_tiles(find_frames(images), tile)
        net = open_model(model, files, size, backbone, device)
        if layer is not None:
            net.cut_at(layer)
        found = net.embed(files if tile else in_tiles(files, net.tile))
        key, names, vectors, skipped = "path", found.paths, found.vectors, found.skipped
    report_skipped(skipped)
    WRITERS[suffix](path, key, names, vectors)
    remember(path)
    return Embedded(str(path), len(names), vectors.shape[1], skipped)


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
