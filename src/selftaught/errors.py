"""Mistakes that the user can put right."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Of PyTorch's allocators, only CUDA's has an error class. The others are the CPU's, on Unix and Windows, and Apple's.
NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


class UserError(Exception):
    """The input is bad. The message names the cause and the fix; the command prints it and exits with 2."""


class Damaged(UserError):
    """A file that selftaught wrote has changed since."""


class OutOfMemory(UserError, MemoryError):
    """The work did not fit in memory. The message says what to set."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Return the error for a name that is not among `choices`, which offers the nearest."""
    choices = sorted(choices)
    message = f"Unknown {kind} {name!r}."
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if len(choices) <= 12 or (not nearest and len(choices) <= 60):
        message += f" Choose from: {', '.join(choices)}."
    return UserError(message)


def require(condition: object, message: str) -> None:
    """Raise a `UserError` with `message` unless `condition` holds."""
    if not condition:
        raise UserError(message)


@contextmanager
def writing(path: Path, remedy: str = "Make room or allow writing there, and run the command again.") -> Iterator[None]:
    """Add `path` and `remedy` to an `OSError` in the block, since a full disk's own error names no file.

    It stays an `OSError`, so that a study stops instead of taking it for the failure of one of its runs.
    """
    try:
        yield
    except OSError as error:
        failure = type(error)(f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}. {remedy}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def needing_memory(remedy: str = "Lower --size, close other programs, or choose another --device.") -> Iterator[None]:
    """Turn any allocator's failure in the block into an `OutOfMemory` that ends with `remedy`."""
    try:
        yield
    except OutOfMemory:
        raise
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not NO_MEMORY.search(str(error)):
            raise
        raise OutOfMemory(f"The command ran out of memory. {remedy}") from error
