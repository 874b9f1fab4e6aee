"""What the benchmarks share: a process of its own for each side, an empty cache, and tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # no call home


def python(*words):
    """The JSON that a new process prints, with its `seconds` from start to end unless it tells them itself."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {"seconds": time.perf_counter() - began} | json.loads(done.stdout)


def command(*words):
    return python("-m", "selftaught", *words, "--json")


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


@contextmanager
def scratch(kept=None):
    """A folder to work in, which also holds the cache. It is deleted afterwards, unless it is given."""
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(kept or temporary)).mkdir(parents=True, exist_ok=True)
        os.environ["SELFTAUGHT_CACHE"] = f"{folder}/cache"
        yield folder


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")
