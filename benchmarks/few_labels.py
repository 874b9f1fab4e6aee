"""With 1% of the labels: labels alone against pretraining, from each layer of the head, and what distillation adds.

Every arm gets the same number of tries, and keeps the best on validation images drawn from the training folder.
Only those winners meet the test images. The same command resumes.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import selftaught
from selftaught.data.labels.classes import read_labels
from selftaught.data.tables import write_csv
from selftaught.evaluation.splits import draw_per_class

STEPS = (300, 1500)
ARMS = {  # name: (layer of the head, or None to start at random; two rates that suit it)
    "labels alone": (None, (0.02, 0.06)),
    "pretrained, from head layer 0": (0, (0.001, 0.003)),
    "pretrained, from head layer 1": (1, (0.001, 0.003)),
}


def write_sheet(path, labels):
    rows = zip(labels.files, labels.targets, strict=True)
    write_csv(path, ("path", "label"), [(str(labels.files.root.resolve() / n), labels.classes[t]) for n, t in rows])
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/CLASS/* and test/CLASS/*")
    parser.add_argument("--out", type=Path, default=Path("runs/few-labels"))
    parser.add_argument("--backbone", default="tiny")
    parser.add_argument("--epochs", type=float, default=30)
    args = parser.parse_args()
    images, out, rng = args.data / "train", args.out, np.random.default_rng(0)

    labels, test = read_labels(images), read_labels(args.data / "test")
    few = draw_per_class(labels.targets, len(labels) // 100 // len(labels.classes), rng)
    rest = labels.take(np.setdiff1d(np.arange(len(labels)), few))
    train = write_sheet(out / "train.csv", labels.take(few))
    validation = write_sheet(out / "validation.csv", rest.take(draw_per_class(rest.targets, 300, rng)))
    fitted = selftaught.fit(images, train, out / "fit", test=validation, backbone=args.backbone, epochs=args.epochs)
    pretrained = out / "fit" / "pretrained"

    results = {}
    for name, (layer, rates) in ARMS.items():
        model = f"random:{args.backbone}" if layer is None else pretrained
        tries = [
            selftaught.finetune(
                model,
                train,
                out / f"layer-{layer}-lr-{lr}-steps-{steps}",
                test=validation,
                steps=steps,
                set={"lr": lr, "head_layer": layer or 0},
            )
            for lr, steps in itertools.product(rates, STEPS)
        ]
        results[name] = max(tries, key=lambda done: done.accuracy)
    results[f"`fit`, which kept: {fitted.chosen}"] = fitted
    teacher = max(list(results.values())[1:], key=lambda done: done.accuracy).out
    results["the best of those, distilled"] = selftaught.distill(
        teacher, images, out / "distilled", weights=pretrained, train=train, test=validation, epochs=4
    )

    print("| Model | Validation | Test | Run |\n|---|---|---|---|")
    for name, done in results.items():
        predicted = selftaught.load(done.out).predict(test.files).probabilities.argmax(1)
        print(f"| {name} | {done.accuracy:.3f} | {np.mean(predicted == test.targets):.3f} | {Path(done.out).name} |")


if __name__ == "__main__":
    main()
