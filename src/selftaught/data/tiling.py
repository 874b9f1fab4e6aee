"""This module cuts large scenes into tiles. It only names them; the decoder cuts the pixels."""

from functools import partial

from selftaught.data.files import Files
from selftaught.data.formats.decode import upright_shape
from selftaught.data.formats.raster import MAX_SCENE_VALUES
from selftaught.data.parallel import read_all
from selftaught.data.parts import tile_names
from selftaught.errors import require


def in_tiles(files: Files, tile: int | None) -> Files:
    """Return `files`, with each one that is larger than `tile` pixels replaced by its tiles."""
    if not tile:
        return files
    require(tile >= 8, f"--tile must be at least 8 pixels, but is {tile}.")
    skipped = list(files.skipped)
    shapes = read_all(partial(upright_shape, limit=MAX_SCENE_VALUES), files, skipped, "Reading sizes")
    names = Files.of(files.root, (name for row, shape in shapes for name in tile_names(files.name(row), shape, tile)))
    if not len(names):
        raise files.none_readable(skipped)
    return Files(files.root, names.names, skipped)
