"""The tables of methods: each with its defaults on CIFAR-10, for up to about five minutes of one CPU core.

`ibot`, `dinov2` and `i-jepa` take about twenty.

Budgets are in epochs, so that scores do not depend on the machine. What is finished in --out is kept.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import torch

import selftaught
from selftaught.data.labels.classes import read_labels
from selftaught.data.store import open_store
from selftaught.evaluation import accuracy, fit_logistic, knn_predict
from selftaught.method import METHODS
from selftaught.model.registry import new_model
from selftaught.views import Dice, colour, unit_range
from selftaught.views.render import render

EPOCHS = {
    **{"multiview": 3.6, "instdisc": 4.4, "invaspread": 2.6, "moco-v1": 4.0, "moco-v2": 4.5, "moco-v3": 2.2},
    **{"simclr": 3.3, "simclr-v2": 2.3, "byol": 2.4, "swav": 3.0, "simsiam": 3.2, "dino": 2.5, "barlow-twins": 2.4},
    **{
        "vicreg": 2.3,
        "nnclr": 3.0,
        "densecl": 3.0,
        "lejepa": 3.0,
        "ibot": 1.2,
        "dinov2": 1.1,
        "i-jepa": 3.6,
        "mae": 2.4,
    },
    **{"rotation": 1.4, "jigsaw": 2.4, "relative-position": 3.0, "colorization": 2.7, "inpainting": 1.0},
    **{"super-resolution": 0.65, "deepcluster": 3.0, "synthetic": 0.75, "synthetic adversarial=0": 0.75},
    **{"autoencoder": 1.4, "vae": 1.3, "gan": 1.1},
}


def backbone_for(name):
    return METHODS[name].default_backbone(32) or "tiny"


class Judge:
    def __init__(self, data):
        labels = [read_labels(data / split) for split in ("train", "test")]
        self.stores = [open_store(split.files, 32) for split in labels]
        self.x = [torch.tensor(store.images) for store in self.stores]
        self.y = [torch.tensor(split.targets) for split in labels]
        self.sample = np.random.default_rng(1).permutation(len(self.y[0]))[:15_000]

    def untrained(self, backbone):
        model = new_model(backbone, False, 32, self.stores[0].pixels, self.stores[0].statistics(), seed=0)
        model.calibrate(map(unit_range, self.x[0][self.sample[:1024]].split(256)))
        return model

    def on_test(self, model, linear=False):
        train, test = (model.features(x.split(250)) for x in self.x)
        guesses = fit_logistic(train, self.y[0], 10)(test).argmax(1) if linear else knn_predict(train, self.y[0], test)
        return accuracy(guesses, self.y[1])

    def at_best_layer(self, model):
        """The layer is chosen on training images: 3,000 of them, among 12,000 others."""

        def cut(layer):
            net = copy.deepcopy(model)
            if layer:
                net.cut_at(layer)
            return net

        def validation(layer):
            x, y = cut(layer).features(self.x[0][self.sample].split(250)), self.y[0][self.sample]
            return accuracy(knn_predict(x[3000:], y[3000:], x[:3000]), y[:3000])

        layer = max(range(1 + len(model.map_shapes(32))), key=validation)
        return {"layer": layer or "output", "score": self.on_test(cut(layer))}

    def tells_renders(self, model):
        """A fresh linear classifier's accuracy between test images and new renders, both grey."""
        grey = torch.cat([colour.luma(unit_range(self.x[1][::5])), render(Dice(torch.arange(2000)), 32).image])
        x, y = model.features(grey.expand(-1, 3, -1, -1).split(250)), (torch.arange(4000) >= 2000).long()
        return accuracy(fit_logistic(x[::2], y[::2], 2)(x[1::2]).argmax(1), y[1::2])

    def score(self, model, name):
        transformer = backbone_for(name) != "tiny"  # scored by a linear probe
        if transformer or not METHODS[name].task:
            return {"score": self.on_test(model, linear=transformer)}
        return self.at_best_layer(model) | ({"told": self.tells_renders(model)} if name == "synthetic" else {})


def train(row, data, out):
    (name, *settings), began = row.split(), time.process_time()
    options = {"method": name, "backbone": backbone_for(name), "epochs": EPOCHS[row], "set": settings}
    done = selftaught.pretrain(data / "train", out, test=data / "test" if METHODS[name].task else None, **options)
    return {"minutes": (time.process_time() - began) / 60, "task": done.task, "warnings": done.warnings}


def kept(path, make, *arguments):
    if not path.exists():
        path.write_text(json.dumps(make(*arguments)))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10, as train/CLASS/* and test/CLASS/*")
    parser.add_argument("rows", nargs="*", default=list(EPOCHS), help="default: every method")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    args = parser.parse_intermixed_args()
    args.out.mkdir(parents=True, exist_ok=True)
    judge = Judge(args.data)
    print("| Method | Epochs | CPU minutes | Layer | Score | Gain | Its own task |\n|---|---|---|---|---|---|---|")
    for row in args.rows:
        name, folder = row.split()[0], args.out / row
        like = "mae" if backbone_for(name) != "tiny" else "rotation" if METHODS[name].task else "multiview"
        base = kept(args.out / f"untrained, as {like}.json", judge.score, judge.untrained(backbone_for(name)), like)
        run = kept(args.out / f"{row}.json", train, row, args.data, folder)
        found = kept(args.out / f"{row}, scored.json", judge.score, selftaught.load(folder), name)
        notes = [METHODS[name].task.format(**run["task"])] if run["task"] else []
        notes += [f"told from real: {found['told']:.3f}"] if "told" in found else []
        gain = f"{100 * (found['score'] - base['score']):+.1f} on {base['score']:.3f}"
        cells = f"`{row}`", EPOCHS[row], f"{run['minutes']:.1f}", found.get("layer", ""), f"{found['score']:.3f}", gain
        print("|", " | ".join(map(str, cells)), "|", "; ".join(notes + run["warnings"]), "|", flush=True)


if __name__ == "__main__":
    main()
