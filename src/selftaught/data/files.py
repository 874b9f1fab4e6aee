"""This module finds image files, and holds lists of them."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path, PurePosixPath

import numpy as np

from selftaught.atomic import file_hash, write_json
from selftaught.console import warn
from selftaught.data.companions import ARRAYS, strays
from selftaught.data.formats.signatures import START, kind_of
from selftaught.data.formats.tiff import separate_pages
from selftaught.data.parts import TIFF_SUFFIXES, VIDEO_SUFFIXES, file_of
from selftaught.errors import UserError, require

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".bmp", ".gif"),
    *(".webp", ".avif", ".avifs", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".hif", ".dcm", ".dicom", ".ima"),
)
UNREAD = (  # images all the same, so they are named
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".psd", ".jxl", ".exr", ".tga"),
    *(".nii", ".nii.gz", ".czi", ".nd2", ".lif", ".svs", ".ndpi", ".mrxs", ".fits"),
    *(".hdr", ".mha", ".nrrd", ".lsm", ".vsi", ".scn", ".btf", ".pcx", ".ico", ".svg"),
)
NOT_THE_USERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "DICOMDIR")
MADE = ".selftaught-made.json"  # lists the pictures below its folder that `predict` wrote
LISTED = ".selftaught-list"  # ends a file of a folder and then the names of images in it, with NUL between them
RARE = (ARRAYS, *TIFF_SUFFIXES)


@dataclass(frozen=True)
class Skipped:
    """This records a file that was left out, and the reason to show the user."""

    path: str
    reason: str


class Unavailable(Skipped):
    """A file that was skipped for an error of the disk or the network, which may pass, and not for its content."""


def report_skipped(skipped: list[Skipped]) -> None:
    """Warn of the first ten skipped files, and count the rest."""
    for item in skipped[:10]:
        warn(f"Skipped {item.path}: {item.reason}")
    if len(skipped) > 10:
        warn(f"Skipped {len(skipped) - 10:,} more files. --json lists them all.")


@dataclass(frozen=True)
class Files:
    """This is a list of images, by their paths relative to `root`. A name may also be a tile, a page or a frame.

    The names are held as one array of bytes, so that millions stay small.
    """

    root: Path
    names: np.ndarray
    skipped: list[Skipped] = field(default_factory=list)  # found, but of no use

    @classmethod
    def of(cls, root: Path, names: Iterable[str], skipped: Iterable[Skipped] = ()) -> "Files":
        """Build the list from names that are strings."""
        return cls(root, np.array([os.fsencode(name) for name in names], dtype="S"), list(skipped))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self.names)

    def name(self, row: int) -> str:
        return os.fsdecode(self.names[row])

    def take(self, rows: np.ndarray) -> "Files":
        """Return the files at these rows, or where this mask is true."""
        return Files(self.root, self.names[rows], self.skipped)

    def sample(self, count: int) -> "Files":
        """Return a fixed random choice of up to `count` files, in their order."""
        return self.take(np.sort(sample_rows(len(self), count)))

    def units_by_file(self) -> np.ndarray:
        """Number the images, with one number for all the tiles, frames or pages of a file."""
        return np.unique([file_of(name) for name in self], return_inverse=True)[1]

    def stamp(self) -> str:
        """Return a digest that changes when a file is added, removed, renamed, written to or made readable."""
        digest = hashlib.sha256(os.fsencode(self.root.resolve()) + self.names.tobytes())
        for name, _ in groupby(map(file_of, self)):
            status = os.stat(os.path.join(self.root, name))  # noqa: PTH116, PTH118 - a Path each doubles the time
            digest.update(b"%d %d %d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return digest.hexdigest()

    def hashes(self, length: int = 12) -> Iterator[str]:
        """Yield a digest of each image's file, which stays the same under any path, or "" if it cannot be read.

        The digest of a tile, page or frame also covers the part's name, such as `#page=2`.
        """
        hash_once = cache(file_hash)  # a scene has many tiles
        for name in self:
            file = file_of(name)
            try:
                digest = hash_once(self.root / file)
                if part := name.removeprefix(file):
                    digest = hashlib.sha256((digest + part).encode()).hexdigest()
                yield digest[:length]
            except OSError:
                yield ""

    def cannot_use(self, item: Skipped) -> UserError:
        """Return the error to raise when one file of a list was skipped, so that answers would not line up with it."""
        return UserError(f"Cannot use {self.root / item.path}: {item.reason}. Mend it, or leave it out.")

    def none_readable(self, skipped: list[Skipped]) -> UserError:
        """Return the error to raise when every file was skipped."""
        if len(skipped) == 1:
            return UserError(f"Cannot use {self.root / skipped[0].path}: {skipped[0].reason}.")
        examples = "; ".join(f"{item.path}: {item.reason}" for item in skipped[:3])
        return UserError(f"None of the {len(skipped):,} image files in {self.root} can be used ({examples}).")


def stem(name: str) -> str:
    """Return the path without its extension. A number is no extension, since scanners name files as in 1.2.840.5."""
    path = PurePosixPath(name)
    return name if path.suffix[1:].isdecimal() else str(path.with_suffix(""))


def folded(text: str) -> str:
    """Return a form of `text` that is equal for all names that Windows or macOS takes to be the same."""
    return unicodedata.normalize("NFC", text).casefold()


def file_finder(root: Path) -> Callable[[str], str | None]:
    """Return a function that gives a path's true spelling below `root`, or None if there is no such file.

    The path that it takes may differ in its slashes, its letter case and the form of its accents.
    """

    @cache
    def listing(folder: Path) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for entry in folder.iterdir():
            spellings.setdefault(folded(entry.name), []).append(entry.name)
        return spellings

    def find(name: str) -> str | None:
        file = file_of(name)
        forms = (file, *(unicodedata.normalize(form, file.replace("\\", "/")) for form in ("NFC", "NFD")))
        try:
            if found := next((form for form in forms if (root / form).is_file()), None):
                return found + name[len(file) :]
            path = PurePosixPath()
            for part in PurePosixPath(forms[1]).parts:
                if not (root / path / part).exists():
                    (part,) = listing(root / path).get(folded(part), [])  # of two, neither is sure
                path /= part
            return f"{path}{name[len(file) :]}" if (root / path).is_file() else None
        except (OSError, ValueError):
            return None

    return find


def sample_rows(total: int, count: int) -> np.ndarray:
    """Return a fixed random choice of up to `count` of `total` rows, in random order."""
    return np.random.default_rng(0).choice(total, min(total, count), replace=False)


def find_images(path: str | Path, also: tuple[str, ...] = ()) -> Files:
    """Return the visible images below a folder, sorted, or the one file at `path`. It is an error to find none.

    Files with the endings in `also` count too.
    """
    root = Path(path).expanduser()
    is_url = re.match(r"\w{2,}:/", str(path))  # which may hold a password, so it is not repeated
    require(root.exists() or not is_url, "Only pretrain reads from a URL. Give the path of a folder of images.")
    require(root.exists(), f"{root} does not exist. Give the path of a folder of images.")
    if root.suffix == LISTED:
        folder, *names = root.read_bytes().split(b"\0")
        return Files(Path(os.fsdecode(folder)), np.array(names))
    files = Files.of(root.parent, _in_pages(root.parent, [root.name])) if root.is_file() else scan(root, also)
    if files.skipped and not len(files):
        raise files.none_readable(files.skipped)
    swapped = not len(files) and (root / "model.json").is_file()
    require(not swapped, f"{root} holds a model, not images. Where a command takes both, the model comes first.")
    endings = ", ".join((*SUFFIXES, ARRAYS, *also))
    require(len(files), f"There are no images in {root} or below it. Image files end in {endings}.")
    return files


def scan(root: Path, also: tuple[str, ...] = ()) -> Files:
    """Return the images below a folder as `find_images` does, but accept a folder that has none."""
    walk = _Walk((*SUFFIXES, ARRAYS, *also))
    names = sorted(walk.names(root, "", frozenset(root.resolve().parents)))
    names = [name for name in names if name not in walk.made] if walk.made else names
    if walk.rare:
        left_out = strays(names)
        walk.skipped += [Skipped(*item) for item in left_out.items()]
        names = _in_pages(root, [name for name in names if name not in left_out])
    return Files.of(root, names, sorted(walk.skipped, key=lambda item: item.path))


def visible_folders(folder: Path) -> list[Path]:
    """Return the folders directly in `folder`, sorted, without hidden ones and those that systems add."""
    return sorted(path for path in folder.iterdir() if not _hidden(path.name) and path.is_dir())


def set_aside(root: Path, pictures: Iterable[Path]) -> None:
    """Keep pictures that a command writes inside the image folder `root` from counting among its images."""
    root = root.resolve()
    if inside := {path.relative_to(root).as_posix() for path in map(Path.resolve, pictures) if root in path.parents}:
        write_json(root / MADE, sorted(inside | _made(root)))


def _made(folder: Path) -> set[str]:
    try:
        return set(json.loads((folder / MADE).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return set()


def _in_pages(root: Path, names: list[str]) -> list[str]:
    """List a TIFF's pages as images where they differ in size. Opening TIFFs is slow, so a sample goes first."""
    tiffs = [name for name in names if name.lower().endswith(TIFF_SUFFIXES)]
    if not any(separate_pages(root / tiffs[row]) for row in sample_rows(len(tiffs), 256)):
        return names
    counts = {name: separate_pages(root / name) for name in tiffs}
    pages = {name: [f"{name}#page={number + 1}" for number in range(count)] for name, count in counts.items()}
    return [part for name in names for part in pages.get(name) or [name]]


@dataclass
class _Walk:
    suffixes: tuple[str, ...]
    skipped: list[Skipped] = field(default_factory=list)
    made: set[str] = field(default_factory=set)
    rare: bool = False  # it met arrays or TIFFs, whose names need another pass

    def names(self, folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        real = folder.resolve()
        if real in above:  # a link that leads back up
            return
        if folder.name == "candidates" and (folder.parent / "run.json").is_file():  # a run's arrays are no images
            return
        try:
            entries = os.scandir(folder)
        except OSError as error:
            self.skipped.append(Skipped(prefix or ".", str(error.strerror)))
            return
        with entries:
            for entry in entries:
                name = entry.name
                lower = name.lower()
                if _hidden(name):
                    if name == MADE:
                        self.made.update(f"{prefix}{made}" for made in _made(folder))
                    continue
                broken = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110 - a Path's may raise
                if not broken and entry.is_dir():
                    yield from self.names(Path(entry), f"{prefix}{name}/", above | {real})
                elif lower.endswith(self.suffixes):
                    self.rare |= lower.endswith(RARE)
                    if not broken and entry.is_file():
                        yield prefix + name
                    else:
                        self.skipped.append(Skipped(prefix + name, "a broken link, or not a regular file"))
                elif lower.endswith(VIDEO_SUFFIXES):
                    self.skipped.append(Skipped(prefix + name, "a video, where only still images are read"))
                elif lower.endswith(UNREAD):
                    self.skipped.append(Skipped(prefix + name, "its format is not read; convert it to TIFF or PNG"))
                elif "." not in name or name.rpartition(".")[2].isdecimal():  # as scanners and downloads name files
                    if broken:
                        self.skipped.append(Skipped(prefix + name, "a broken link"))
                    elif entry.is_file() and _holds_image(Path(entry)):
                        yield prefix + name


def _hidden(name: str) -> bool:
    return name[0] == "." or name in NOT_THE_USERS


def _holds_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return kind_of(file.read(START)) not in (None, "npy")
    except OSError:
        return True  # decoding will name it
