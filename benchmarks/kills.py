"""Kill pretrain, fit and study at random moments, run each again, and compare with a run that was left alone.

Each kill draws a stage, and then a moment of the time that the command spends in it. Otherwise the short stages
would get none. It makes its own images, and needs a system that can fork.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from functools import wraps
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from selftaught.cli import app
from selftaught.data import store
from selftaught.engine import loop, records
from selftaught.training import stage

COMMON = "--backbone tiny_0.5x --batch-size 16 --device cpu --set checkpoint_seconds=0 --out run"
COMMANDS = {
    "pretrain": f"pretrain many --method moco-v2 --steps 8 {COMMON}",
    "fit": f"fit train --train train --test test --steps 6 {COMMON}",
    "study": f"study head-layer train --train train --test test --vary head_layer=1 --steps 4 {COMMON}",
}
STAGES = {
    "storing": [(store, "_surveyed"), (store, "_build")],
    "planning": [(loop, "make_plan")],
    "training": [(loop.Loop, "advance")],
    "saving": [(records.Records, "save"), (records.Records, "rewind"), (stage, "save")],
    "scoring and the rest": [],
}
FORK = multiprocessing.get_context("fork")  # a child starts with everything imported, so kills fall in the work
# The child notes each stretch of work as it begins, and the parent reads along.
stretch, stage_of, began = FORK.RawValue("i"), FORK.RawArray("i", 10_000), FORK.RawArray("d", 10_000)


def write_images(folder, count, first):
    """Stripes in three directions, under enough noise that scores differ between models."""
    y, x = np.mgrid[:16, :16]
    for number in range(first, first + count):
        rng, kind = np.random.default_rng(number), number % 3
        wave = np.sin((y, x, x + y)[kind] * rng.uniform(0.7, 1.4) + rng.uniform(0, 6))
        values = (128 + 30 * wave[..., None] + rng.normal(0, 40, (16, 16, 3))).clip(0, 255)
        (folder / str(kind)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values.astype(np.uint8)).save(folder / str(kind) / f"{number}.png")


def enter(number):
    stage_of[stretch.value + 1], began[stretch.value + 1] = number, time.monotonic()
    stretch.value += 1


def noting(number, function):
    @wraps(function)
    def noted(*args, **kwargs):
        before = stage_of[stretch.value]
        enter(number)
        result = function(*args, **kwargs)
        enter(before)
        return result

    return noted


def run(command):
    enter(len(STAGES) - 1)
    with Path("log").open("a") as log, redirect_stdout(log), redirect_stderr(log):
        app(COMMANDS[command].split())


def start(command, afresh):
    for name in ("run", "cache") if afresh else ():
        shutil.rmtree(name, ignore_errors=True)
    stretch.value = -1
    (child := FORK.Process(target=run, args=[command])).start()
    return child


def without_speeds(value):
    if isinstance(value, dict):
        return {key: without_speeds(item) for key, item in value.items() if "second" not in key}
    return list(map(without_speeds, value)) if isinstance(value, list) else value


def state():
    """Every model's weights, the scores, and the names of all files."""
    files = [path for path in Path("run").rglob("*") if path.is_file() and path.parent.name != "tensorboard"]
    weights = {
        (path, name): tensor.numpy().tobytes()
        for path in files
        if path.suffix == ".safetensors"
        for name, tensor in load_file(path).items()
    }
    scores = without_speeds(json.loads(Path("run/run.json").read_text())["result"])
    return {"weights": weights, "scores": scores, "files": {*files, *Path("cache").rglob(".partial-*")}}


def finish(command, afresh, expected):
    """What differs from the run that was left alone."""
    (child := start(command, afresh)).join()
    if child.exitcode:
        return [f"exit code {child.exitcode}: {Path('log').read_text().splitlines()[-1]}"]
    return [name for name, value in state().items() if value != expected[name]]


def trial(command, kills, sent, rng, counts):
    """Returns how many runs ended otherwise."""
    shutil.rmtree("run", ignore_errors=True)
    with suppress(SystemExit):
        run(command)  # in this process, for what it imports on the way
    expected, failures = state(), 0
    assert not finish(command, True, expected), "two runs that were left alone differ"
    kinds = np.array(stage_of[: stretch.value + 1])
    seconds = np.diff([*began[: stretch.value + 1], time.monotonic()])
    while kills:
        (number,) = rng.choices(range(len(kinds)), seconds * (kinds == rng.randrange(len(STAGES))))
        child = start(command, afresh=True)
        while stretch.value < number and child.is_alive():
            time.sleep(0.001)
        time.sleep(max(0, began[number] + rng.uniform(0, seconds[number]) - time.monotonic()))
        if child.exitcode is None:
            where = list(STAGES)[stage_of[stretch.value]]
            os.kill(child.pid, sent)
            child.join()
        if child.exitcode:  # or else it finished first
            faults = [] if child.exitcode in (-sent, 130) else [f"the stop gave exit code {child.exitcode}"]
            if faults := faults + finish(command, False, expected):
                print(f"{command}, stopped in stretch {number} ({where}): {', '.join(faults)}", flush=True)
            counts[command, where] += 1
            kills, failures = kills - 1, failures + bool(faults)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--signal", choices=["KILL", "TERM"], default="KILL")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    for number, places in enumerate(STAGES.values()):
        for owner, name in places:
            setattr(owner, name, noting(number, getattr(owner, name)))
    rng, counts, failures = random.Random(args.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["SELFTAUGHT_CACHE"] = "cache"
        for name, count, first in (("many", 150, 0), ("train", 48, 1000), ("test", 30, 2000)):
            write_images(Path(name), count, first)
        for number, command in enumerate(COMMANDS):
            kills = len(range(number, args.kills, len(COMMANDS)))
            failures += trial(command, kills, signal.Signals[f"SIG{args.signal}"], rng, counts)

    print(f"| Command | {' | '.join(STAGES)} |\n|---{'|---' * len(STAGES)}|")
    for command in COMMANDS:
        print(f"| `{command}` | {' | '.join(str(counts[command, where]) for where in STAGES)} |")
    print(f"{args.kills - failures} of {args.kills} runs carried on to the same weights, scores and files.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
