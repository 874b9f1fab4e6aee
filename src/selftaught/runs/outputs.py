"""Output files. A command replaces its own earlier output, and nothing else."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from selftaught.atomic import file_hash
from selftaught.data.cache import cache_folder
from selftaught.data.files import Files, set_aside, stem
from selftaught.errors import require


def claim(out: str | Path, suffixes: Collection[str], is_ours: Callable[[Path], bool]) -> Path:
    """Check, before any long work, that `out` can and may be written."""
    path = Path(out).expanduser()
    require(path.suffix.lower() in suffixes, f"--out must end in {' or '.join(suffixes)}, but is {path}.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"Cannot write to {nearest}. Choose another --out.")
    if path.exists():
        try:
            ours = is_ours(path)
        except Exception:  # whatever cannot be read as our output is not our output
            ours = False
        require(ours, f"{path} exists, and is not this command's own unedited output. Move it, or change --out.")
    return path


def claim_pictures(out: Path, files: Files, suffix: str) -> list[Path]:
    """Return a path below `out` for each file. It keeps the file's extension only if another file needs that."""
    require(not out.is_file() and out.suffix.lower() != ".csv", "This model makes pictures. Give a folder as --out.")
    stems = Counter(map(stem, files))
    targets = [
        claim(out / ((name if stems[stem(name)] > 1 else stem(name)) + suffix), [suffix], unedited) for name in files
    ]
    set_aside(files.root, targets)
    return targets


def starts_with(text: str) -> Callable[[Path], bool]:
    """Return a test for `claim`: whether a file begins with this text."""

    def check(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(text)) == text.encode()

    return check


def remember(path: Path) -> None:
    """Note an output that people may edit, so that `unedited` can tell."""
    with contextlib.suppress(OSError):  # without a cache it is merely never replaced
        _receipt(path).parent.mkdir(parents=True, exist_ok=True)
        _receipt(path).touch()


@contextlib.contextmanager
def claimed(*paths: Path) -> Iterator[None]:
    """Claim files that are written together, and remember them afterwards, even those written before a failure."""
    for path in paths:
        claim(path, [path.suffix.lower()], unedited)
    try:
        yield
    finally:
        for path in paths:
            remember(path)


def unedited(path: Path) -> bool:
    """Tell whether a file is exactly as selftaught wrote it."""
    return _receipt(path).exists()


def _receipt(path: Path) -> Path:
    return cache_folder() / "written" / file_hash(path)
