"""Labelling what `suggest` picks against as many random picks: test accuracy of a probe, over five seeds."""

import argparse
from pathlib import Path

import numpy as np
import torch

import selftaught
from selftaught.data.labels.classes import read_splits
from selftaught.evaluation import accuracy, fit_ridge
from selftaught.evaluation.coverage import representatives


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run folder")
    parser.add_argument("data", type=Path, help="a folder with train/CLASS/* and test/CLASS/*")
    args = parser.parse_args()

    model, splits = selftaught.load(args.model), read_splits(args.data / "train", args.data / "test")
    x, test_x = (torch.from_numpy(model.embed(split.files).vectors) for split in splits)
    y, test_y = (torch.from_numpy(split.targets) for split in splits)

    def score(rows):
        return accuracy(fit_ridge(x[rows], y[rows], len(splits[0].classes))(test_x).argmax(1), test_y)

    print("| Labels | Suggested | Random | Seeds won |\n|---|---|---|---|")
    for count in (20, 50, 100):
        ours = np.array([score(representatives(x, count, seed)) for seed in range(5)])
        blind = np.array([score(np.random.default_rng(seed).choice(len(x), count, False)) for seed in range(5)])
        cells = " | ".join(f"{scores.mean():.3f} ± {scores.std(ddof=1):.3f}" for scores in (ours, blind))
        print(f"| {count} | {cells} | {(ours > blind).sum()} of 5 |")


if __name__ == "__main__":
    main()
