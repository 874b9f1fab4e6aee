"""Label through the real server, with the true classes as answers: accuracy, rare classes, and time between screens."""

import argparse
import json
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import torch
import torch.nn.functional as F

import selftaught
from selftaught.active.learner import Learner
from selftaught.active.notes import Notes
from selftaught.active.pool import Pool, growing, images_to_label, open_encoder
from selftaught.active.record import OneClass
from selftaught.active.session import Session
from selftaught.data.files import Files
from selftaught.data.labels.hints import Hints
from selftaught.features.spreading import Graph
from selftaught.labeller.server import listen, serving
from selftaught.runs.options import PretrainingOptions
from selftaught.runs.request import Request
from selftaught.training.foundation import in_pool_order

LABELS = 100
RARE = 0.01
WANTED = 10  # examples of the rare class


class User:
    """Someone who knows that an image's class is the name of its folder."""

    def __init__(self, address):
        self.address = address
        self.opener = build_opener(ProxyHandler({}))
        self.labelled = []

    def ask(self, path, body=None):
        with self.opener.open(self.address + path, body and json.dumps(body).encode()) as reply:
            return json.load(reply)

    def look(self, **view):
        return self.ask(f"screen?{urlencode(view)}")["cards"]

    def label(self, cards):
        answers = [{"marks": {class_of(c["name"]): True}, "picked": "at random" * c["random"]} for c in cards]
        changes = [{"name": c["name"], "was": c["answer"], "now": now} for c, now in zip(cards, answers, strict=True)]
        self.ask("changes", {"changes": changes})
        self.labelled += [card["name"] for card in cards]

    def label_until(self, count):
        while len(self.labelled) < count:
            self.label(self.look()[: count - len(self.labelled)])


def class_of(name):
    return name.partition("/")[0]


@contextmanager
def labelling(pool, seed):
    """Serve a pool that is embedded already, with an empty sheet."""
    with tempfile.TemporaryDirectory() as folder, listen(0) as listener:
        sheet = Path(folder, "labels.csv")
        files = in_pool_order(pool.files, seed, len(pool.files))
        session = Session(OneClass(sheet, files, Notes(sheet), Hints()), files, seed)
        session.pool = pool
        with serving(session, listener, "benchmark") as address:
            yield User(address), session
        shutil.rmtree(session.record.notes.path.parent, ignore_errors=True)


def embedded(args, keep=lambda files: files):
    """Embed the training images as `label` does. `keep` chooses among them."""
    images = args.data / "train"
    request = Request.read(PretrainingOptions(size=args.size, device=args.device))
    model, viewed = open_encoder(images, request, Notes(images))
    files = images_to_label(images, None, 0)
    files = keep(files.take(np.arange(len(files))[: args.pool]))
    *_, pool = growing(model, files, viewed.take(np.isin(viewed.names, files.names)), ("shift",))
    return pool


def share_right(files, labels):
    return np.mean([class_of(name) == label for name, label in zip(files, labels, strict=True)])


def accuracy(args):
    pool = embedded(args)
    test = images_to_label(args.data / "test", None, 0)
    test = pool.model.embed(test.take(np.arange(len(test))[: args.tests]))
    size = pool.model.preprocessing.size
    print(f"{len(pool.files):,} images at {size} px, {LABELS} labels, {len(test.files):,} test images")
    print("| Seed | Shown | Its interval | The page's model | Spread, as by fit | After Finish |\n" + "|---" * 6 + "|")
    graph = Graph(pool.features, pool.model.adapter.voters)
    for seed in args.seeds:
        with labelling(pool, seed) as (user, session):
            user.label_until(LABELS)
            shown = user.ask("status")["progress"]["accuracy"]
            record = session.record
            learner = Learner(pool, record.answers, record.classes, record.task)
            rows, targets = torch.from_numpy(learner.rows), torch.from_numpy(learner.values.argmax(1))
            live, spread = (
                share_right(test.files, np.array(learner.classes)[probe(torch.from_numpy(test.vectors)).argmax(1)])
                for probe in (learner.guesser.probe, graph.head(rows, targets, len(learner.classes), rows[:0]))
            )
            finished = "not run"
            if args.finish:
                out = record.sheet.path.with_name("run")
                selftaught.fit(copied(pool.files, args), record.sheet.path, out, size=size, minutes=args.finish)
                finished = f"{share_right(test.files, selftaught.load(out).predict(test.files).labels):.3f}"
            interval = f"{shown['low']:.2f} to {shown['high']:.2f}"
            print(
                f"| {seed} | {shown['value']:.2f} | {interval} | {live:.3f} | {spread:.3f} | {finished} |", flush=True
            )


def copied(files, args):
    """Return a folder that has only the images of the pool."""
    if not args.pool:
        return files.root
    for name in files:
        (args.scratch / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(files.root / name, args.scratch / name)
    return args.scratch


def rare(args):
    """The user is given no example. Once one turns up, they ask for more like it, and label five at a time."""
    print("| Rare class | Its images | Of | Labels until the first | Until the tenth |\n|---|---|---|---|---|")
    for name in args.classes or sorted(path.name for path in (args.data / "train").iterdir()):

        def thinned(files, name=name):
            is_rare = np.array([class_of(each) == name for each in files])
            return files.take(~is_rare | (is_rare.cumsum() <= RARE * (~is_rare).sum() / (1 - RARE)))

        pool = embedded(args, thinned)
        counts = [find(pool, name, seed) for seed in args.seeds]
        first, tenth = (", ".join(column) for column in zip(*counts, strict=True))
        members = sum(class_of(each) == name for each in pool.files)
        print(f"| {name} | {members} | {len(pool.files):,} | {first} | {tenth} |", flush=True)


def find(pool, name, seed):
    """Return after how many labels the class had its first example, and its tenth."""
    with labelling(pool, seed) as (user, _):
        found = []
        while len(found) < WANTED and len(user.labelled) < 2 * LABELS:
            user.label(user.look(kind="like", of=user.labelled[found[-1]])[:5] if found else user.look())
            found = [place for place, each in enumerate(user.labelled) if class_of(each) == name]
    return [str(found[place] + 1) if place < len(found) else f"over {2 * LABELS}" for place in (0, WANTED - 1)]


def speed(args):
    """Time a screenful of labels, the next screen and the status, on made-up features of the default's width."""
    print("| Images | Labels | CPU seconds: median | Most | Wall seconds: median |\n|---|---|---|---|---|")
    for count in args.images:
        torch.manual_seed(0)
        classes = torch.arange(count) % 10
        features = F.normalize(torch.randn(count, 768).add_(torch.randn(10, 768)[classes], alpha=0.3))
        files = Files.of(args.scratch, (f"class{kind}/{row}.png" for row, kind in enumerate(classes.tolist())))
        with labelling(Pool(files, features, None, None), 0) as (user, _):
            for first, last in ((0, 100), (900, 1000)):
                rest = files.take(np.arange(first - len(user.labelled))) if first else []
                user.label([{"name": name, "answer": {}, "random": False} for name in rest])
                cards, times = user.look(), []
                while len(user.labelled) < last:
                    began = np.array([time.process_time(), time.perf_counter()])
                    user.label(cards)
                    user.ask("status")
                    cards = user.look()
                    times.append(np.array([time.process_time(), time.perf_counter()]) - began)
                (cpu, wall), most = np.median(times, 0), np.max(times, 0)[0]
                print(f"| {count:,} | {first} to {last:,} | {cpu:.2f} | {most:.2f} | {wall:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "rare", "speed"])
    parser.add_argument("data", type=Path, nargs="?", help="a folder with train/CLASS/* and test/CLASS/*")
    parser.add_argument("--size", type=int, help="default: as label chooses")
    parser.add_argument("--pool", type=int, help="use only so many training images")
    parser.add_argument("--tests", type=int, help="use only so many test images")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--finish", type=float, metavar="MINUTES", help="also run fit on the sheet, as Finish does")
    parser.add_argument("--classes", nargs="+", help="to make rare, one at a time; default: each")
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000], help="for speed")
    parser.add_argument("--device")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        {"accuracy": accuracy, "rare": rare, "speed": speed}[args.measure](args)


if __name__ == "__main__":
    main()
