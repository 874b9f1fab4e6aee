"""Parts of files are named like files: `clip.mp4#000123`, `scan.tif#page=2` or `scene.tif#xywh=0,0,64,64`."""

import re
from collections.abc import Iterator

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv")
TIFF_SUFFIXES = (".tif", ".tiff")


def split_frame(name: str) -> tuple[str, int | None]:
    """Return the video's name and the frame's number, or (name, None) if `name` is not a frame."""
    file, _, number = name.rpartition("#")
    return (file, int(number)) if number.isdecimal() and file.lower().endswith(VIDEO_SUFFIXES) else (name, None)


def split_page(name: str) -> tuple[str, int | None]:
    """Return the TIFF's name and the page's number, or (name, None) if `name` is not a page."""
    file, _, number = name.rpartition("#page=")
    return (file, int(number)) if number.isdecimal() and file.lower().endswith(TIFF_SUFFIXES) else (name, None)


def split_tile(name: str) -> tuple[str, tuple[int, ...] | None]:
    """Return the scene's name and the tile's left, top, width and height, or (name, None) if it is not a tile."""
    match = "#xywh=" in name and re.fullmatch(r"(.*)#xywh=(\d+),(\d+),(\d+),(\d+)", name, re.DOTALL)
    return (match[1], tuple(map(int, match.groups()[1:]))) if match else (name, None)


def file_of(name: str) -> str:
    """Return the name of the file on disk, without any tile, page or frame."""
    return split_page(split_frame(split_tile(name)[0])[0])[0] if "#" in name else name


def tile_names(name: str, shape: tuple[int, int], tile: int) -> Iterator[str]:
    """Yield a scene's tiles row by row. The last of each row and column overlaps its neighbour, so all are whole."""
    if max(shape) <= tile:
        yield name
        return
    height, width = (min(tile, length) for length in shape)
    tops, lefts = ([*range(0, length - tile, tile), max(0, length - tile)] for length in shape)
    yield from (f"{name}#xywh={left},{top},{width},{height}" for top in tops for left in lefts)
