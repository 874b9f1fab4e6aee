"""From a label to a decision: calibration, thresholds, unfamiliar images, several labels, grades, and wrong labels.

DATA holds malaria, coffee, eurosat, tiles and flowers. Each draw of the labels is one `fit`, which never sees a test
image. The draws share one pool, so the feature cache embeds each image once. The same command resumes.
"""

import argparse
import csv
import json
import time
import timeit
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, r2_score

import selftaught
from selftaught.data.tables import write_csv
from selftaught.training import foundation

STRESSES = ["miner", "rust", "phoma", "cercospora"]


def read(path):
    with path.open() as file:
        return list(csv.DictReader(file))


class Set:
    """One data set: its training and test rows, and a pool of links to some of the training images."""

    def __init__(self, name, args):
        self.args = args
        self.name = name
        self.train, self.test = (self._rows(args.data.resolve() / name, part) for part in ("train", "test"))
        if name == "tiles":  # its training images are all good, so every other test image joins them
            self.train, self.test = self.train + self.test[::2], self.test[1::2]
        self.train = [self.train[n] for n in np.random.default_rng(0).permutation(len(self.train))[: args.pool]]
        self.test = [self.test[n] for n in np.random.default_rng(0).permutation(len(self.test))[: args.tests]]
        self.pool = args.out / name / "pool"
        self.pool.mkdir(parents=True, exist_ok=True)
        for number, row in enumerate(self.train):
            if not (link := self.pool / f"{number}{Path(row['path']).suffix}").exists():
                link.symlink_to(row["path"])

    @staticmethod
    def _rows(folder, part):
        sheet = folder / f"{part}.csv"
        extra = {row["path"]: row for row in read(sheet)} if sheet.exists() else {}
        paths = sorted(folder.glob(f"{part}/*/*"))
        return [extra.get(str(p.relative_to(folder)), {}) | {"path": str(p), "label": p.parent.name} for p in paths]

    def draw(self, count, seed, classes=None):
        """Return random training rows; with `classes`, equally many of each."""
        rows = [self.train[n] for n in np.random.default_rng([1, seed]).permutation(len(self.train))]
        if classes is None:
            return rows[:count]
        return [row for name in classes for row in [r for r in rows if r["label"] == name][: count // len(classes)]]

    def fit(self, name, rows, **options):
        """Fit these rows, and return the run's folder."""
        out = self.args.out / self.name / name
        write_csv(sheet := out.with_suffix(".csv"), list(rows[0]), [list(row.values()) for row in rows])
        selftaught.fit(self.pool, sheet, out, size=self.args.size, minutes=self.args.minutes, **options)
        return out

    def answers(self, run):
        return selftaught.load(run).predict([row["path"] for row in self.test])

    def truth(self, column):
        return np.array([row[column] for row in self.test])


def calibration_error(found, truth):
    """Return the expected calibration error of the likeliest class, over 15 equal bins."""
    confidence = found.probabilities.max(1)
    hits = np.array(found.classes)[found.probabilities.argmax(1)] == truth
    return np.abs(np.bincount(np.minimum(15 * confidence, 14).astype(int), hits - confidence)).sum() / len(hits)


def unfamiliar(data, run):
    flowers = selftaught.load(run).predict(data.args.data / "flowers" / "train")
    return {"flowers unfamiliar": flowers.unfamiliar.mean(), "own unfamiliar": data.answers(run).unfamiliar.mean()}


def against_onnx(data, run):
    """Compare ONNX Runtime, in fp32, with `predict`, in the model's own precision, on some test images and flowers."""
    import onnxruntime

    model = selftaught.load(run)
    flowers = sorted(data.args.data.glob("flowers/train/*/*"))[::30]
    paths = [Path(row["path"]) for row in data.test[:60]] + flowers
    found = model.predict(paths)
    session = onnxruntime.InferenceSession(selftaught.export(run, run.with_suffix(".onnx")).files[0])
    steps = model.preprocessing
    images = np.stack([steps.pixels.read(path, side=steps.input_shape)[0] for path in paths]) / np.float32(255)
    outputs = dict(zip((o.name for o in session.get_outputs()), session.run(None, {"images": images}), strict=True))
    figures = {"onnx: same unfamiliar": np.mean(outputs["unfamiliar"] == found.unfamiliar)}
    if "label" in outputs:
        figures["onnx: same label"] = np.mean(np.array(found.classes)[outputs["label"]] == found.labels)
    for name in outputs.keys() & {"probabilities", "value", "low", "high"}:
        figures[f"onnx: largest difference in {name}"] = np.abs(outputs[name] - getattr(found, name)).max()
    return figures


def int8(data, run):
    """Time the fp32 and the int8 export on one image at a time, in turns, and score both on the test images."""
    import onnxruntime

    sheet = run.with_name("test.csv")
    write_csv(sheet, list(data.test[0]), [list(row.values()) for row in data.test])
    rough = selftaught.export(run, run.with_suffix(".int8.onnx"), int8=True, test=sheet)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options) for path in (run.with_suffix(".onnx"), rough.files[0])]
    image = np.random.default_rng(0).random((1, *sessions[0].get_inputs()[0].shape[1:]), np.float32)

    def seconds(session):
        return timeit.timeit(lambda: session.run(None, {"images": image}), timer=time.thread_time, number=1)

    exact, quick = np.median([list(map(seconds, sessions)) for _ in range(40)], axis=0)
    cost = {f"int8: {key}": getattr(rough.int8, key) for key in ("fp32", "int8", "agreement")}
    return cost | {"int8: ms in fp32": 1000 * exact, "int8: times quicker": exact / quick}


def malaria(data, seed):
    run = data.fit(f"recall-{seed}", data.draw(100, seed, ("parasitized", "uninfected")), recall="parasitized=0.95")
    found, truth = data.answers(run), data.truth("label")
    flagged = np.array(found.labels) == "parasitized"
    recall = flagged[truth == "parasitized"].mean()
    figures = {"calibration error": calibration_error(found, truth), "recall": recall, "recall >= 0.94": recall >= 0.94}
    return run, figures | {"false alarms": flagged[truth != "parasitized"].mean()} | unfamiliar(data, run)


def coffee(data, seed):
    run = data.fit(f"classes-{seed}", data.draw(100, seed))
    return run, {"calibration error": calibration_error(data.answers(run), data.truth("label"))}


def stresses(data, seed):
    run = data.fit(f"stresses-{seed}", data.draw(100, seed), task="multilabel", label_column=STRESSES)
    truth = np.stack([data.truth(name).astype(int) for name in STRESSES], axis=1)
    return run, {"mAP": average_precision_score(truth, data.answers(run).probabilities)}


def severity(data, seed):
    run = data.fit(f"severity-{seed}", data.draw(100, seed), task="regress", label_column="severity")
    found, truth = data.answers(run), data.truth("severity").astype(float)
    return run, {"R2": r2_score(truth, found.value), "coverage": np.mean((found.low <= truth) & (truth <= found.high))}


def eurosat(data, seed):
    classes = sorted({row["label"] for row in data.train})
    rows, rng = data.draw(200, seed, classes), np.random.default_rng(seed)
    flipped = rng.permutation(len(rows))[:20]
    for number in flipped:
        rows[number] = rows[number] | {"label": str(rng.choice([c for c in classes if c != rows[number]["label"]]))}
    run = data.fit(f"flipped-{seed}", rows)
    suspects = {str((run / row["path"]).resolve()) for row in read(run / "suspect-labels.csv")[:25]}
    found = sum(rows[number]["path"] in suspects for number in flipped)
    return run, {"flipped among 25 suspects": found} | unfamiliar(data, run)


def tiles(data, seed):
    rows = [row if row["label"] == "good" else row | {"label": "defective"} for row in data.draw(60, seed)]
    run = data.fit(f"classes-{seed}", rows)
    return run, unfamiliar(data, run)


JOBS = {  # with the data set and the number of draws
    malaria: ("malaria", 10),
    coffee: ("coffee", 3),
    stresses: ("coffee", 3),
    severity: ("coffee", 3),
    eurosat: ("eurosat", 3),
    tiles: ("tiles", 3),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/decisions"))
    parser.add_argument("--only", nargs="+", choices=[job.__name__ for job in JOBS])
    parser.add_argument("--draws", type=int, help="in place of each job's own number")
    parser.add_argument("--size", type=int)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--pool", type=int, help="use only so many training images")
    parser.add_argument("--tests", type=int, help="use only so many test images")
    parser.add_argument("--small", action="store_true", help="keep to DINOv2-S, however many minutes there are")
    parser.add_argument("--onnx", action="store_true", help="also compare each job's first model with its export")
    parser.add_argument("--int8", action="store_true", help="do that, and measure its int8 export too")
    args = parser.parse_args()
    if args.small:
        foundation.LARGER.clear()

    for job, (name, draws) in JOBS.items():
        if args.only and job.__name__ not in args.only:
            continue
        data = Set(name, args)
        runs, figures = zip(*(job(data, seed) for seed in range(args.draws or draws)), strict=True)
        chosen = [json.loads((run / "report.json").read_text())["chosen"] for run in runs]
        print(f"{job.__name__}: chose {chosen}")
        for key in figures[0]:
            values = [float(each[key]) for each in figures]
            print(f"{job.__name__}: {key}: {np.mean(values):.3f}, from {np.round(values, 3).tolist()}", flush=True)
        exported = against_onnx(data, runs[0]) if args.onnx or args.int8 else {}
        for key, value in (exported | (int8(data, runs[0]) if args.int8 else {})).items():
            print(f"{job.__name__}: {key}: {value:.4f}", flush=True)


if __name__ == "__main__":
    main()
