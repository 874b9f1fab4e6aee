"""The forms in which Python code may hand images over."""

from collections.abc import Iterable
from pathlib import Path, PurePath

from selftaught.data.clips import find_frames
from selftaught.data.files import Files
from selftaught.errors import require

ImagePaths = str | Path | Iterable[str | Path] | Files


def as_files(images: ImagePaths) -> Files:
    """Return the image files that a folder, a file or a list of paths stands for."""
    if isinstance(images, Files):
        return images
    if isinstance(images, str | Path):
        return find_frames(images)
    paths = list(images) if isinstance(images, Iterable) else [images]
    require(paths, "The list of images is empty.")
    require(
        all(isinstance(path, str | PurePath) for path in paths),
        "Give the path of a folder or a file, or a list of paths. For a tensor of pixels from 0 to 1, of the shape "
        "(batch, channels, size, size), model(x) gives features and model.logits(x).softmax(1) probabilities.",
    )
    return Files.of(Path(), map(str, paths))
