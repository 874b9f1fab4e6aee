"""Output files. A command replaces its own earlier output, and nothing else.

A receipt tells which command wrote a file, and that it has not been edited since. It lies in the cache, or hidden
beside the file if the cache cannot be written.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from selftaught.atomic import file_hash, replacing
from selftaught.data.cache import cache_folder
from selftaught.data.files import Files, set_aside, stem
from selftaught.errors import require


def claim(out: str | Path, suffixes: Collection[str], is_ours: Callable[[Path], bool], flag: str = "--out") -> Path:
    """Check, before any long work, that `out` can and may be written."""
    path = Path(out).expanduser()
    require(path.suffix.lower() in suffixes, f"{flag} must end in {' or '.join(suffixes)}, but is {path}.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"Cannot write to {nearest}. Choose another {flag}.")
    if path.exists():
        try:
            ours = is_ours(path)
        except Exception:  # whatever cannot be read as our output is not our output
            ours = False
        require(ours, f"{path} exists, and is not this command's own unedited output. Move it, or change {flag}.")
    return path


def claim_pictures(out: Path, files: Files, suffix: str, flag: str = "--out") -> list[Path]:
    """Return a path below `out` for `predict` to write each file to. It keeps the extension only where two need it."""
    require(not out.is_file() and out.suffix.lower() != ".csv", f"This model makes pictures. Give a folder as {flag}.")
    stems = Counter(map(stem, files))
    names = ((name if stems[stem(name)] > 1 else stem(name)) + suffix for name in files)
    targets = [claim(out / name, [suffix], unedited("predict"), flag) for name in names]
    set_aside(files.root, targets)
    return targets


def starts_with(text: str) -> Callable[[Path], bool]:
    """Return a test for `claim`: whether a file begins with this text."""

    def check(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(text)) == text.encode()

    return check


def unedited(*commands: str) -> Callable[[Path], bool]:
    """Return a test for `claim`: whether a file is exactly as one of these commands wrote it."""

    def check(path: Path) -> bool:
        digest = file_hash(path)
        receipts = [f"{digest}-{command}" for command in commands]
        if _beside(path).is_file() and _beside(path).read_text() in receipts:
            return True
        return any((_receipts() / receipt).exists() for receipt in receipts)

    return check


def remember(path: Path, command: str) -> None:
    """Note that this command wrote a file, so that `unedited` can tell."""
    with contextlib.suppress(OSError):  # without any receipt, it is merely never replaced
        receipt = f"{file_hash(path)}-{command}"
        try:
            _receipts().mkdir(parents=True, exist_ok=True)
            (_receipts() / receipt).touch()
        except OSError:
            with replacing(_beside(path)) as partial:
                partial.write_text(receipt)


@contextlib.contextmanager
def claimed(*paths: Path) -> Iterator[None]:
    """Claim the files of an export, and remember them afterwards, even those written before a failure."""
    for path in paths:
        claim(path, [path.suffix.lower()], unedited("export"))
    try:
        yield
    finally:
        for path in paths:
            remember(path, "export")


def _receipts() -> Path:
    return cache_folder() / "written"


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.selftaught")
