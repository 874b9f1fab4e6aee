"""Images a second from files on disk to DINOv2's features, beside timm with a DataLoader, from an empty cache."""

import argparse
import itertools
from pathlib import Path

import numpy as np
import ten_lines
from sklearn.metrics import balanced_accuracy_score
from timing import header, row, scratch, timed

from selftaught.model.registry import open_model


def few_label_accuracy(features, labels):
    """The mean over 20 draws of ten labels a class, each scored on the other images."""
    scores = []
    for rng in map(np.random.default_rng, range(20)):
        train = np.concatenate([rng.permutation(np.flatnonzero(labels == name))[:10] for name in np.unique(labels)])
        rest = np.setdiff1d(np.arange(len(labels)), train)
        found = ten_lines.classify(features[train], labels[train], features[rest])
        scores.append(balanced_accuracy_score(labels[rest], found))
    return 100 * np.mean(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of class folders")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--backbones", nargs="+", default=["vit_small_patch14_dinov2", "vit_base_patch14_dinov2"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[112, 224])
    args = parser.parse_args()
    paths = sorted(args.images.glob("*/*"))
    paths = [paths[number] for number in np.random.default_rng(0).permutation(len(paths))[: args.count]]
    labels = np.array([path.parent.name for path in paths])

    on_gpu = ten_lines.DEVICE == "cuda"  # there timm runs in bf16 too, as its users would have it
    header("Encoder", "Pixels", "selftaught", "timm", "Times", "Ten labels a class: selftaught", "timm")
    for name, size in itertools.product(args.backbones, args.sizes):
        model, net = open_model(f"public:{name}", None, size), ten_lines.network(name, size)
        model.precision = "bf16"
        with scratch():
            model.embed(paths[:16])  # neither side's first call counts
            ten_lines.features(net, paths[:16], size, on_gpu)
        with scratch():
            ours, found = timed(model.embed, paths)
        theirs, features = timed(ten_lines.features, net, paths, size, on_gpu)
        rates = (f"{len(paths) / seconds:,.1f}" for seconds in (ours, theirs))
        scores = (f"{few_label_accuracy(each, labels):.1f}" for each in (found.vectors, features))
        row(f"`{name}`", size, *rates, f"{theirs / ours:.2f}", *scores)


if __name__ == "__main__":
    main()
