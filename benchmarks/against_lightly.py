"""Time methods in selftaught and in lightly: the same images, network, heads, views, optimiser, precision and batch.

Each runs in a process of its own, in turns, so that drift in the machine's speed meets all alike.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from timing import header, python, row, timed

from selftaught.devices import best_precision
from selftaught.engine.step import DTYPES

# What makes each the recipe that lightly has. On one device, its MoCo has no shuffled batch norm.
SAME = {
    "simclr": ["optimizer=sgd"],
    "moco-v2": ["batch_norm=global"],
    "byol": ["optimizer=sgd"],
    "simsiam": ["head_layers=3"],
    "nnclr": ["optimizer=sgd"],
    "densecl": [],
    "lejepa": [],
    **{name: ["optimizer=adamw"] for name in ("ibot", "dinov2", "i-jepa", "mae")},  # these need a transformer
}


def matrix_rate():
    """The best of several large products on the CPU, at the precision that both sides train in, per second."""
    x = torch.randn(2048, 2048).to(DTYPES[best_precision(torch.device("cpu"))])
    return 2 * 2048**3 / min(timed(torch.mm, x, x)[0] for _ in range(8))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a folder of class folders, such as CIFAR-10's training set")
    parser.add_argument("--methods", nargs="+", choices=SAME, default=list(SAME)[:4])
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", help="give lightly the best of these")
    parser.add_argument("--steps", type=int, default=3, help="timed in each round; use 100 or so on a GPU")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--channels-last", action="store_true", help="for lightly, whose manual does not use it")
    parser.add_argument("--set", action="append", default=[], help="for selftaught, such as compile=true")
    args = parser.parse_args()

    here, peak = Path(__file__).parent, None if torch.cuda.is_available() else matrix_rate()
    shared = [f"{key}={getattr(args, key)}" for key in ("backbone", "size", "batch_size")] + args.set
    header("Method", "Backbone", "Pixels", "Batch", "selftaught", "lightly", "Times", "Of the matrix rate")
    for method in args.methods:
        ours, theirs = [], []
        for _ in range(args.rounds):
            words = [f"method={method}", f"steps={args.steps + 1}", *SAME[method], *shared]  # the first is not timed
            ours.append(python(here / "own_steps.py", args.images, *words))
            same = ours[-1] | {"steps": args.steps, "channels_last": args.channels_last}
            tries = [same | {"batch_size": batch} for batch in args.peer_batch_sizes or [args.batch_size]]
            found = [python(here / "lightly_methods.py", json.dumps(settings)) for settings in tries]
            theirs.append(max(found, key=lambda result: result["images_per_second"]))
        a, b = (statistics.median(result["images_per_second"] for result in side) for side in (ours, theirs))
        share = f"{a * theirs[0]['flops'] / peak:.0%} of {peak / 1e9:.0f} GFLOP/s" if peak else ""
        row(f"`{method}`", args.backbone, args.size, args.batch_size, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}", share)


if __name__ == "__main__":
    main()
