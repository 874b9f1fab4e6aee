"""Trials of methods' settings on CIFAR-10's training images alone, for choosing defaults.

A trial is `METHOD,EPOCHS[,KEY=VALUE...]`. It trains on 45,000 images, and prints the kNN and linear accuracy on the
other 5,000, with their gains over the untrained backbone. Both read the labels of 10,000 of the 45,000.
"""

import argparse
import multiprocessing
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from selftaught.commands.options import PretrainOptions
from selftaught.convolution import quick_convolutions
from selftaught.data.batches import Images
from selftaught.data.labels.classes import read_labels
from selftaught.data.store import open_store
from selftaught.devices import best_precision, pick_device, seeded, tuned
from selftaught.engine.step import Stepper
from selftaught.evaluation import accuracy, fit_logistic, knn_predict
from selftaught.method import METHODS
from selftaught.model.calibration import calibrate, whole_images
from selftaught.model.registry import new_model
from selftaught.runs.request import Request

HELD_OUT, LABELLED = 5000, 10_000


def backbone_for(name):
    return METHODS[name].default_backbone(32) or "tiny"


def train(name, epochs, settings, model, source):
    """Returns the images of a second of CPU time, and the first and last losses."""
    config = Request.read(PretrainOptions("", "", set=settings)).configure(METHODS[name], model, len(source), "random")
    with seeded(0):
        method = METHODS[name](model, config.settings)
    with tuned(model.device), quick_convolutions(method):
        stepper = Stepper(method, source, model.device, 0, best_precision(model.device))
        stepper.speed_up(compile=False, graph=model.device.type == "cuda")
        steps, began = round(epochs * stepper.steps_per_epoch), time.process_time()
        losses = torch.stack([stepper(step, steps)[0] for step in range(steps)]).cpu()
        rate = steps * stepper.batch_size / (time.process_time() - began)
        stepper.close()
    return f"loss {' '.join(f'{part.mean():.3f}' for part in losses.chunk(4))}; {rate:,.0f} images a CPU second"


def run(data, trial):
    """Returns the trial, its kNN and linear accuracy, and a note. Zero epochs leave the backbone untrained."""
    torch.set_num_threads(1)
    name, epochs, *settings = trial.split(",")
    labels, device = read_labels(data / "train"), pick_device(None)
    store = open_store(labels.files, 32)
    rows = np.random.default_rng(1).permutation(len(store))
    source = Images(store, device, np.sort(rows[HELD_OUT:]))
    model = new_model(backbone_for(name), False, 32, store.pixels, store.statistics(), seed=0).place(device)
    try:
        note = train(name, float(epochs), settings, model, source) if float(epochs) else ""
        calibrate(model, source)
        scored = rows[: HELD_OUT + LABELLED]
        x, y = model.features(whole_images(Images(store, device), scored, 32)), torch.tensor(labels.targets[scored])
        known, test = (x[HELD_OUT:], y[HELD_OUT:]), x[:HELD_OUT]
        guesses = knn_predict(*known, test), fit_logistic(*known, 10)(test).argmax(1)
    except Exception as error:  # the other trials go on
        return trial, np.full(2, np.nan), repr(error)[:300]
    return trial, np.array([accuracy(guess, y[:HELD_OUT]) for guess in guesses]), note


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10, as train/CLASS/*")
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    open_store(read_labels(args.data / "train").files, 32)  # decoded once, for all processes
    baselines = {backbone_for(trial.split(",")[0]): f"{trial.split(',')[0]},0" for trial in args.trials}
    untrained = {}
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        for trial, scores, note in pool.imap_unordered(partial(run, args.data), [*baselines.values(), *args.trials]):
            backbone = backbone_for(trial.split(",")[0])
            if trial in baselines.values():
                untrained[backbone], trial = scores, f"untrained {backbone}"
            gains = 100 * (scores - untrained.get(backbone, np.nan))
            print(
                f"{trial}: kNN {scores[0]:.3f} ({gains[0]:+.1f}), linear {scores[1]:.3f} ({gains[1]:+.1f}); {note}",
                flush=True,
            )


if __name__ == "__main__":
    main()
