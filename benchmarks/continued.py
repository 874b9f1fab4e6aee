"""Continued pretraining of a public transformer: few-label accuracy before and after, on training images alone.

Of a sample of the images, some are held out of pretraining and scored, and as many others give the labels.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from timing import header, row

from selftaught.data.batches import Images
from selftaught.data.labels.classes import read_labels
from selftaught.data.store import open_store
from selftaught.engine import train
from selftaught.evaluation.scores import few_label_curve
from selftaught.model.calibration import whole_images
from selftaught.nets.freezing import merge
from selftaught.runs.folder import open_run
from selftaught.runs.options import PretrainingOptions
from selftaught.runs.request import Request
from selftaught.training import recipes
from selftaught.training.setup import find_method, start_from

LABELS = (3, 10)  # a class


def scores(model, labels):
    """A linear probe's mean accuracy on the first half of `labels`, with a few labels from the second."""
    size, half = model.preprocessing.size, len(labels.files) // 2
    images = Images(open_store(labels.files, size, model.preprocessing.pixels), model.device)
    x, y = model.features(whole_images(images, np.arange(len(images)), size)), torch.tensor(labels.targets)
    return [point.mean for point in few_label_curve(x[half:], y[half:], x[:half], y[:half], LABELS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="folders with train/CLASS/*")
    parser.add_argument("--images", type=int, default=5000, help="in the sample")
    parser.add_argument("--held-out", type=int, default=500)
    parser.add_argument("--set", nargs="+", default=["last_blocks=2", "minutes=10"], help="as for pretrain")
    args = parser.parse_args()
    header("Images", "Steps", "CPU seconds", *(f"{count} labels a class: frozen, continued" for count in LABELS))
    for folder in args.data:
        labels = read_labels(folder / "train")
        rows = np.random.default_rng(0).permutation(len(labels.files))[: args.images]
        held_out = min(args.held_out, len(rows) // 3)
        scored, unlabelled = labels.take(rows[: 2 * held_out]), labels.files.take(np.sort(rows[held_out:]))
        request = Request.read(PretrainingOptions(set=args.set))
        kind = find_method(request.options.method)
        with tempfile.TemporaryDirectory() as out, open_run(out, request.options, {}) as run:
            start = start_from(run, unlabelled, request, kind)
            stage, began = recipes.pretraining(kind, start, request), time.process_time()
            done = train(stage.method, stage.source, run.folder, request.budget, start.model.device, 0, stage.runtime)
        seconds = time.process_time() - began
        merge(stage.model.backbone)
        pairs = zip(scores(start.model, scored), scores(stage.model, scored), strict=True)
        row(folder.name, done.steps, f"{seconds:.0f}", *(f"{before:.3f}, {after:.3f}" for before, after in pairs))


if __name__ == "__main__":
    main()
