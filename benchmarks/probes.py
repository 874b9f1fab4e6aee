"""kNN and the linear probe against scikit-learn, on the 512 features that a public ResNet-18 gives."""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import header, row, timed

from selftaught.data.labels.classes import read_splits
from selftaught.evaluation import fit_logistic, knn_predict
from selftaught.model.registry import open_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and test/, each of class folders")
    args = parser.parse_args()
    model, splits = open_model("public:resnet18", None, 32), read_splits(args.data / "train", args.data / "test")
    (x, y), (test_x, test_y) = ((model.embed(labels.files).vectors, labels.targets) for labels in splits)
    bank, targets, queries = map(torch.from_numpy, (x, y, test_x))
    sides = {
        "kNN": (
            lambda: knn_predict(bank, targets, queries, 200).numpy(),
            KNeighborsClassifier(200, weights=lambda distance: np.exp(-distance / 0.1), metric="cosine", n_jobs=-1),
        ),
        # selftaught also searches for its penalty; scikit-learn fits once, with its default.
        "linear": (
            lambda: fit_logistic(bank, targets, len(splits[0].classes))(queries).argmax(1).numpy(),
            make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        ),
    }
    header(f"{len(x):,} x {x.shape[1]}", "selftaught", "scikit-learn", "Times")
    for name, (own, peer) in sides.items():
        results = timed(own), timed(lambda peer=peer: peer.fit(x, y).predict(test_x))
        cells = (f"{seconds:.1f} s, {(predicted == test_y).mean():.3f}" for seconds, predicted in results)
        row(name, *cells, f"{results[1][0] / results[0][0]:.1f}")


if __name__ == "__main__":
    main()
