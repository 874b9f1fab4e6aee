"""Seconds until the test kNN accuracy reaches a target: the default recipe against lightly's SimCLR, on one backbone.

selftaught's time is that of the whole command, from an empty cache to its report. Its rate falls to zero over a run, so
ever longer runs are tried until one is enough. lightly is scored along the way, with its clock stopped.
"""

import argparse
import itertools
import math
import time
from pathlib import Path

import torch
from timing import command, header, row, scratch, timed

from selftaught.data.labels.classes import read_splits
from selftaught.data.store import open_store
from selftaught.devices import best_precision, pick_device
from selftaught.evaluation import accuracy, knn_predict
from selftaught.method import Job
from selftaught.method.scaling import simclr_views
from selftaught.model import Model, load
from selftaught.model.network import Preprocessing
from selftaught.nets.backbones import Architecture
from selftaught.settings import flatten

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # which lightly's transforms normalise by


def scorer(data, size):
    parts = [(labels, open_store(labels.files, size)) for labels in read_splits(data / "train", data / "test")]
    (x, y), (test_x, test_y) = ((torch.tensor(store.images), torch.tensor(labels.targets)) for labels, store in parts)

    def score(model):
        bank, queries = (model.features(images.split(model.batch_size())) for images in (x, test_x))
        return accuracy(knn_predict(bank, y, queries), test_y)

    return score, parts[0][1].pixels


def ours(args, score):
    for epochs in (round(args.epochs * 1.25**attempt, 2) for attempt in range(args.attempts)):
        with scratch() as folder:
            flags = ["--backbone", args.backbone, "--weights=random", "--size", args.size, "--epochs", epochs]
            done = command("pretrain", args.data / "train", *flags, "--out", folder / "run")
            knn = score(load(folder / "run"))
        row("selftaught", epochs, f"{done['seconds']:.0f}", f"{knn:.3f}")
        if knn >= args.target:
            return


def theirs(args, score, pixels):
    """As in lightly's own benchmark on CIFAR-10, with the cosine schedule laid over the time allowed."""
    clock, peer = timed(__import__, "lightly_methods")
    settings = flatten(simclr_views(Job(1000, args.size, args.backbone, "random", 2**21))) | vars(args)
    settings |= {"method": "simclr", "images": str(args.data / "train"), "batch_size": 512, "temperature": 0.5}
    settings |= {"hidden_width": None, "output_width": 128, "precision": best_precision(pick_device(None))}
    net, optimizer, step = peer.trainer(settings)
    reader = Model(Architecture("own", 3, args.size), Preprocessing(args.size, pixels, *IMAGENET), net.backbone)
    views, limit, steps = peer.batches(settings), 60 * args.minutes, itertools.count(1)
    images = len(read_splits(args.data / "train", None)[0])
    while clock < limit:
        net.train()
        began, until = time.perf_counter() - clock, min(limit, clock + max(20, clock / 5))
        while clock < until:
            optimizer.param_groups[0]["lr"] = 0.03 * (1 + math.cos(math.pi * clock / limit))
            step(next(views)).item()
            clock, taken = time.perf_counter() - began, next(steps)
        knn = score(reader.to(peer.DEVICE))
        row("lightly", f"{512 * taken / images:.1f}", f"{clock:.0f}", f"{knn:.3f}")
        if knn >= args.target:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and test/, each of class folders")
    parser.add_argument("target", type=float)
    parser.add_argument("--backbone", default="tiny")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--epochs", type=float, default=1, help="of selftaught's first try")
    parser.add_argument("--attempts", type=int, default=6)
    parser.add_argument("--minutes", type=float, default=40, help="after which lightly is stopped")
    args = parser.parse_args()
    score, pixels = scorer(args.data, args.size)
    header("", "Epochs", "Seconds", "kNN")
    ours(args, score)
    theirs(args, score, pixels)


if __name__ == "__main__":
    main()
