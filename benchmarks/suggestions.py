"""Labelling what `suggest` picks against as many random picks: test accuracy of a probe, over five seeds."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import selftaught
from selftaught.active.guesser import Guesser
from selftaught.data.labels.classes import read_splits
from selftaught.evaluation import accuracy, fit_ridge
from selftaught.evaluation.coverage import representatives, worth_labelling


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

    def in_rounds(count, seed):
        """Label 20 suggestions, and then those of `--train`, 20 at a time."""
        unit, rows = F.normalize(x - x.mean(0)), representatives(x, 20, seed)
        while len(rows) < count:
            guesser = Guesser("classify", splits[0].classes, unit[rows], F.one_hot(y)[rows].float())
            uncertainty = torch.from_numpy(guesser.answers(splits[0].files, unit).uncertainty)
            free = np.setdiff1d(np.arange(len(x)), rows)
            more = worth_labelling(unit, free, min(20, count - len(rows)), unit[rows], uncertainty, seed)
            rows = np.concatenate([rows, more])
        return rows

    print("| Labels | Suggested | In rounds | Random | Seeds won |\n|---|---|---|---|---|")
    for count in (20, 50, 100):
        ours = np.array([score(representatives(x, count, seed)) for seed in range(5)])
        rounds = np.array([score(in_rounds(count, seed)) for seed in range(5)])
        blind = np.array([score(np.random.default_rng(seed).choice(len(x), count, False)) for seed in range(5)])
        cells = " | ".join(f"{scores.mean():.3f} ± {scores.std(ddof=1):.3f}" for scores in (ours, rounds, blind))
        print(f"| {count} | {cells} | {(ours > blind).sum()} of 5 |")


if __name__ == "__main__":
    main()
