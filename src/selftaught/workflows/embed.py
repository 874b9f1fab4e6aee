"""Write one vector for each image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from selftaught.atomic import replacing
from selftaught.data.files import Skipped, find_images
from selftaught.data.tables import write_csv
from selftaught.model import Embeddings
from selftaught.model.starts import ModelName, open_model
from selftaught.workflows.outputs import claim, need_extra, starts_with
from selftaught.workflows.start import report_skipped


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
    size: int | None = None,
    backbone: str | nn.Module | None = None,
    device: str | None = None,
) -> Embedded:
    """Write `.npz`, `.parquet` or `.csv`. For vectors in memory, use `load(model).embed(images)`."""
    suffix = Path(out).suffix.lower()
    if suffix == ".parquet":
        need_extra("parquet", "pyarrow")
    path = claim(out, WRITERS, _holds_embeddings)
    files = find_images(images)
    found = open_model(model, files, size, backbone, device).embed(files)
    report_skipped(found.skipped)
    WRITERS[suffix](path, found)
    return Embedded(str(path), len(found.files), found.vectors.shape[1], found.skipped)


def _write_npz(path: Path, found: Embeddings) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, paths=np.array(found.paths), embeddings=found.vectors)


def _write_parquet(path: Path, found: Embeddings) -> None:
    import pyarrow
    import pyarrow.parquet

    vectors = pyarrow.FixedSizeListArray.from_arrays(found.vectors.ravel(), found.vectors.shape[1])
    paths = [name.decode(errors="backslashreplace") for name in found.files.names]  # Parquet holds only UTF-8
    with replacing(path) as partial:
        pyarrow.parquet.write_table(pyarrow.table({"path": paths, "embedding": vectors}), partial)


def _write_csv(path: Path, found: Embeddings) -> None:
    header = ["path", *(f"embedding_{number}" for number in range(found.vectors.shape[1]))]
    write_csv(path, header, ((name, *vector) for name, vector in zip(found.files, found.vectors, strict=True)))


def _holds_embeddings(path: Path) -> bool:
    if path.suffix.lower() == ".npz":
        with np.load(path) as arrays:
            return arrays.files == ["paths", "embeddings"]
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_schema(path).names == ["path", "embedding"]
    return starts_with("path,embedding_0")(path)


WRITERS = {".npz": _write_npz, ".parquet": _write_parquet, ".csv": _write_csv}
