"""This module reads files by ranges, anywhere that fsspec reaches. A remote request that fails is tried again."""

import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import fsspec
import tenacity
from braceexpand import braceexpand

from selftaught.errors import UserError, require

T = TypeVar("T")
ATTEMPTS, FIRST_WAIT = 10, 0.2  # seconds, doubling: up to about 100 in all


class Remote(NamedTuple):
    """This is a file at a URL, which may be a local one."""

    url: str
    size: int
    version: str  # changes when the file is written to

    def open(self, buffer: int = 2**22) -> io.BufferedReader:
        """Return a reader that can seek. A local file gets a small buffer, with which seeking is quicker."""
        return io.BufferedReader(_Ranges(self), 2**12 if self.url.startswith("file://") else buffer)

    def read(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` up to `end`."""

        def fetch(system: Any, path: str) -> bytes:
            no_ranges = f"The server of {self.name} must take range requests, but does not."
            try:
                content = system.cat_file(path, start=start, end=end)  # by name, since s3fs takes a version second
            except ValueError as error:  # fsspec notices it too, from 2027 on
                require("range requests" not in str(error), no_ranges)
                raise
            require(len(content) <= end - start, no_ranges)
            if len(content) < end - start:
                raise OSError("it ends early")
            return content

        return _with_retries(self.url, fetch)

    @property
    def name(self) -> str:
        return without_secrets(self.url).rpartition("/")[2]


def expand(pattern: str) -> list[str]:
    """Return the URLs that a pattern's braces, such as {000..099}, and stars stand for."""

    def matches(url: str, system: Any, path: str) -> list[str]:
        paths = sorted(system.glob(path)) if "*" in path else [path]
        if "://" in url and url.endswith(path):  # what precedes the path may name a host
            return [url.removesuffix(path) + found for found in paths]
        return [system.unstrip_protocol(found) for found in paths]

    return [url for part in braceexpand(pattern, escape=False) for url in _with_retries(part, partial(matches, part))]


def describe(url: str) -> Remote:
    """Look up the size and version of the file at `url`."""

    def request(system: Any, path: str) -> Remote:
        facts = system.info(path)
        require(facts["size"] is not None, f"The server does not tell the size of {without_secrets(url)}.")
        return Remote(url, facts["size"], str([facts.get(key) for key in ("ETag", "etag", "Last-Modified", "mtime")]))

    return _with_retries(url, request)


def without_secrets(url: str) -> str:
    """Return a URL that is safe to show: it has no password, and no query, where a signed URL keeps its key."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if "://" in url else url


def _with_retries(url: str, request: Callable[[Any, str], T]) -> T:
    try:
        system, path = fsspec.url_to_fs(url)
    except Exception as error:  # some file systems connect at once
        raise UserError(f"Cannot read {without_secrets(url)}: {error}") from None
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: "file" not in system.protocol and _may_pass(error)),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_WAIT),
        reraise=True,
    )
    try:
        return attempts(request, system, path)
    except UserError:
        raise
    except Exception as error:  # each file system has errors of its own
        cause = error.__cause__ or error
        reason = getattr(cause, "message", None) or getattr(cause, "strerror", None) or type(cause).__name__
        raise UserError(
            f"Cannot read {without_secrets(url)} ({reason}). Check it, and run the command again."
        ) from None


def _may_pass(error: BaseException) -> bool:
    """fsspec reports any failed HTTP query as a missing file, and gives the true error as its cause."""
    cause = error.__cause__ or error
    lasting = isinstance(cause, UserError | FileNotFoundError | PermissionError) or not isinstance(cause, Exception)
    return not lasting and getattr(cause, "status", None) not in (401, 403, 404)


class _Ranges(io.RawIOBase):
    def __init__(self, file: Remote) -> None:
        self.file = file
        self.place = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self.place = offset + (0, self.place, self.file.size)[whence]
        return self.place

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.file.size - self.place))
        if count:
            buffer[:count] = self.file.read(self.place, self.place + count)
        self.place += count
        return count
