"""Time SimCLR in selftaught and in lightly: the same images, network, head, views, optimiser, precision and batch.

Each runs in a process of its own, in turns, so that drift in the machine's speed meets all alike.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import joblib

from selftaught.devices import best_precision, pick_device


def images_per_second(*command):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)["images_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a folder of class folders, such as CIFAR-10's training set")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=6, help="timed in each round; use 300 or so on a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], help="for selftaught, such as compile=true")
    args = parser.parse_args()

    device = pick_device(None)
    shared = [args.images, "--backbone", args.backbone, "--size", args.size, "--batch-size", args.batch_size]
    shared += ["--steps", args.steps]
    peer = [Path(__file__).with_name("lightly_simclr.py"), *shared, "--precision", best_precision(device)]
    ours = ["-m", "selftaught", "pretrain", *shared, "--method", "simclr", "--json"]
    ours += [f"--set={setting}" for setting in ("optimizer=sgd", *args.set)]
    rates = {"selftaught": [], "lightly": [], "lightly, channels-last": []}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as out:
            rates["selftaught"].append(images_per_second(*ours, "--out", out))
        rates["lightly"].append(images_per_second(*peer))
        rates["lightly, channels-last"].append(images_per_second(*peer, "--channels-last"))

    print(f"{args.backbone}, {args.size} px, batch {args.batch_size}; {device}, {joblib.cpu_count()} cores; ", end="")
    print(f"torch {version('torch')}, lightly {version('lightly')}\n")
    print(f"| | Images/s, median of {args.rounds} | Range | selftaught is |\n|---|---|---|---|")
    for name, found in rates.items():
        ratio = statistics.median(rates["selftaught"]) / statistics.median(found)
        print(f"| {name} | {statistics.median(found):.1f} | {min(found):.1f}-{max(found):.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
