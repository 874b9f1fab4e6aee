"""`fit` beside a frozen DINOv2-S and a logistic regression, on the same labels: balanced accuracy on test images.

The first draw of the labels starts from an empty cache. Later draws reuse its run folder, and so its plan.
`fit` never sees the test images, so the accuracy that it states can be checked against theirs.
"""

import argparse
import random
import sys
from pathlib import Path

import joblib
import numpy as np
import ten_lines
from sklearn.metrics import balanced_accuracy_score
from timing import command, header, row, scratch

import selftaught
from selftaught.data.tables import write_csv

MOST_TESTS = 1000
RARE = 0.05  # the share of its images that a rare class keeps


def classes_of(paths):
    return [path.parent.name for path in paths]


def plain_features(paths):
    return ten_lines.features(ten_lines.network(), paths)


def with_rare_classes(by_class, least, folder):
    """Link the images into a new folder, in which every other class is rare."""
    for number, paths in enumerate(by_class):
        kept = random.Random(0).sample(paths, max(least, round(RARE * len(paths)))) if number % 2 else paths
        (place := folder / paths[0].parent.name).mkdir(parents=True)
        for path in kept:
            (place / path.name).symlink_to(path.resolve())
    return folder


def compare(data, args, plain, folder):
    """Yield, for each draw, the rival's accuracy, ours, and the result of `fit`."""
    test = sorted((data / "test").glob("*/*"))
    test = sorted(random.Random(0).sample(test, min(len(test), MOST_TESTS)))
    test_features = plain(test)
    by_class = [sorted(place.iterdir()) for place in sorted((data / "train").glob("*/"))]
    pool = with_rare_classes(by_class, 2, folder / "pool") if args.rare else data / "train"
    for draw in map(random.Random, range(args.draws)):
        train = [path for paths in by_class for path in draw.sample(paths, min(len(paths), args.labels_per_class))]
        theirs = ten_lines.classify(plain(train), classes_of(train), test_features)
        rows = [(str(path.resolve()), path.parent.name) for path in train]
        write_csv(folder / "labels.csv", ("path", "label"), rows)
        result = command("fit", pool, "--train", folder / "labels.csv", "--out", folder / "run", *args.flags)
        ours = selftaught.load(folder / "run").predict(test).labels
        print(data.name, result["verdict"], result["advice"], *result["warnings"], file=sys.stderr)
        yield *(100 * balanced_accuracy_score(classes_of(test), found) for found in (theirs, ours)), result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="each with train/ and test/, of class folders")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--labels-per-class", type=int, default=10)
    parser.add_argument("--rare", action="store_true", help="make half of the classes rare in the pool")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs and the features, for a later call")
    parser.add_argument("--minutes", help="for fit")
    args = parser.parse_args()
    args.flags = ["--minutes", args.minutes] if args.minutes else []
    plain = joblib.Memory(args.keep, verbose=0).cache(plain_features)

    header("", "Ten lines", "`fit`", "Errors", "Stated within 2 errors", "Seconds, cold", "Again", "Kept", "Pool")
    for data in args.data:
        with scratch(args.keep and args.keep / f"{data.name}-{args.rare}-{args.minutes}") as folder:
            theirs, ours, results = zip(*compare(data, args, plain, folder), strict=True)
        gaps = [
            abs(each["score"] - own / 100) / each["accuracy_error"] for each, own in zip(results, ours, strict=True)
        ]
        first, *later = results
        size = next(each["size"] for each in first["candidates"] if each["name"] == first["chosen"])
        row(
            f"`{data.name}`",
            f"{np.mean(theirs):.1f}",
            f"{np.mean(ours):.1f}",
            f"{(100 - np.mean(ours)) / (100 - np.mean(theirs)):.2f}",
            f"{sum(gap <= 2 for gap in gaps)} of {len(gaps)}",
            f"{first['seconds']:.0f}",
            f"{max(each['seconds'] for each in later):.0f}" if later else "",
            f"{first['chosen']}, {size} px",
            f"{first['images']:,}",
        )


if __name__ == "__main__":
    main()
