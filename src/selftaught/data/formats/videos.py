"""This module reads the frames of videos."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from selftaught.data.formats.raster import need_reader

# Named, because a playlist would have FFmpeg open other files and addresses.
CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf"
_cursor = threading.local()


class Probe(NamedTuple):
    """This holds a video's number of frames and its frame rate."""

    frames: int
    rate: float  # frames a second


def frame_names(name: str, found: Probe, per_second: float) -> Iterator[str]:
    """Yield the names of about `per_second` frames for each second of a video."""
    return (f"{name}#{number:06}" for number in range(0, found.frames, max(1, round(found.rate / per_second))))


def probe(path: Path) -> Probe:
    """Measure a video by counting its packets, which needs no decoding. One that is cut short is refused."""
    need_reader("av", "video")
    with _open(path) as container:
        if not container.streams.video:
            raise ValueError("it has no picture")
        stream = container.streams.video[0]
        ends = dict.fromkeys(container.streams, 0.0)  # each stream's length, in seconds
        count = 0
        for packet in container.demux():
            if packet.size and (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end = (start - (packet.stream.start_time or 0) + (packet.duration or 0)) * packet.time_base
                ends[packet.stream] = max(ends[packet.stream], float(end))
            count += packet.size > 0 and packet.stream is stream
        # Matroska does not list its frames, only its length.
        whole = count >= 0.95 * stream.frames and max(ends.values()) >= 0.9 * (container.duration or 0) / 1e6 - 0.2
    if count < 2:
        raise ValueError("it has only one frame; save that as an image" if count else "it has no frames")
    if not whole:
        raise ValueError(f"it is cut short after {count} frames; copy it again")
    # Some codecs never give their last packets back as frames.
    return Probe(count - 2 * (count > 8), count / ends[stream] if ends[stream] else 25)


def read_frame(path: Path, number: int) -> Image.Image:
    """Return a frame upright, as players show it. Each thread keeps its place, so reading in order never restarts."""
    source = path, path.stat().st_mtime_ns
    if getattr(_cursor, "source", None) != source or _cursor.number >= number:
        _cursor.source = source
        _cursor.frames = enumerate(_frames(path))
        _cursor.number = -1
    for place, (frame, stretch) in _cursor.frames:
        _cursor.number = place
        if place == number:
            image = frame.to_image(width=round(frame.width * stretch), height=frame.height)
            return image.rotate(frame.rotation, expand=True) if frame.rotation else image
    raise ValueError("the video is damaged before this frame")


def frame_shape(path: Path) -> tuple[int, int]:
    """Return the height and width of a video's frames."""
    return _first_shape(path, path.stat().st_mtime_ns)


@lru_cache(64)
def _first_shape(path: Path, changed: int) -> tuple[int, int]:
    return read_frame(path, 0).size[::-1]


def _frames(path: Path) -> Iterator[tuple[Any, float]]:
    with _open(path) as container:
        stream = container.streams.video[0]
        for frame in container.decode(stream):
            yield frame, float(stream.sample_aspect_ratio or 1)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import av

    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    with path.open("rb") as file:
        try:
            container = av.open(file, "r", container_options=options)
        except av.FFmpegError:
            raise ValueError("not a video in a known format, or cut short") from None
        with container:
            yield container
