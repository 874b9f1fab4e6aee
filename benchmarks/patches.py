"""What patch features give: anomalies from good images, heat maps from image labels, and masks from five.

`anomaly` and `heatmaps` take a folder with train/good, test/CLASS and masks/CLASS, such as the magnetic tiles. Its
training part has no defects, so every third test image was set aside to choose settings on; "the rest" are the others.
`masks` takes Penn-Fudan.
"""

import argparse
import csv
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score

import selftaught
from selftaught.data.files import Files
from selftaught.features.bank import far_apart
from selftaught.model.heatmaps import evidence

STRIDE = 4  # pixel AUROC takes every fourth row and column of each image, at its own size


@contextmanager
def timed():
    """Yield a list, which at the end holds the text of the time taken."""
    wall, cpu, text = time.perf_counter(), time.process_time(), []
    yield text
    text.append(f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} CPU s)")


def test_images(data):
    """Return the paths, and whether each is set aside."""
    classes = [sorted(folder.iterdir()) for folder in sorted((data / "test").iterdir())]
    aside = [number % 3 == 0 for paths in classes for number in range(len(paths))]
    return [path for paths in classes for path in paths], np.array(aside)


def mask_of(data, path):
    if path.parent.name == "good":
        return np.zeros(Image.open(path).size[::-1], bool)
    return np.asarray(Image.open(data / "masks" / path.parent.name / f"{path.stem}.png").convert("L")) > 127


def enlarged(heat, shape):
    return F.interpolate(torch.as_tensor(heat)[None, None], shape, mode="bilinear")[0, 0].numpy()


def aurocs(data, scores, heat):
    """Return the cells for image and pixel AUROC, on all test images and on the rest."""
    paths, aside = test_images(data)
    bad = np.array([path.parent.name != "good" for path in paths])
    masks = [mask_of(data, path) for path in paths]
    maps = [enlarged(each, mask.shape) for each, mask in zip(heat, masks, strict=True)]
    cells = []
    for rows in (np.arange(len(paths)), np.flatnonzero(~aside)):
        truth, found = (np.concatenate([x[row][::STRIDE, ::STRIDE].ravel() for row in rows]) for x in (masks, maps))
        cells += [f"{roc_auc_score(bad[rows], scores[rows]):.3f}", f"{roc_auc_score(truth, found):.3f}"]
    return " | ".join(cells)


@torch.no_grad()
def resnet_patches(good, paths, device):
    """PatchCore's recipe on ResNet-18 at 224 px: layers 2 and 3, averaged 3 x 3, and a bank of 16,384 far apart."""
    from torchvision.transforms.functional import gaussian_blur

    model = selftaught.load("public:resnet18", device=device)

    def patches(path):
        x = torch.tensor(model.preprocessing.pixels.read(path, 224)[0])[None].float()
        maps = [F.avg_pool2d(each, 3, 1, 1) for each in model.maps(x / 255 if x.max() > 1 else x)[2:4]]
        return torch.cat([maps[0], F.interpolate(maps[1], 28, mode="bilinear")], dim=1)[0].flatten(1).T

    bank = torch.cat([patches(path) for path in good])
    bank = bank[far_apart(F.normalize(bank - bank.mean(0)), 2**14)]
    heat = torch.stack([torch.cdist(patches(path), bank).amin(1) for path in paths]).view(-1, 28, 28).cpu()
    return heat.amax((1, 2)).numpy(), gaussian_blur(heat, 3, 0.5)


def anomaly(args):
    import onnxruntime

    paths, _ = test_images(args.data)
    good = args.data / "train" / "good"
    rows = []
    for seed in range(args.draws):
        run = args.out / f"anomaly{seed}"
        with timed() as took:
            done = selftaught.fit(good, out=run, task="anomaly", minutes=args.minutes, seed=seed, device=args.device)
        model = selftaught.load(run, device=args.device)
        found = model.predict(paths)
        flagged = np.array(found.labels) == "anomaly"
        bad = np.array([path.parent.name != "good" for path in paths])
        at_threshold = f"{flagged[bad].mean():.0%} caught, {flagged[~bad].mean():.0%} false alarms"
        figures = aurocs(args.data, found.scores, found.heat)
        rows.append(f"| {done.chosen}, {done.images} images | {figures} | {at_threshold} | {took[0]} |")
    if not args.no_peer:
        figures = aurocs(args.data, *resnet_patches(sorted(good.iterdir()), paths, args.device))
        rows.append(f"| ResNet-18 patches | {figures} | | |")
    print("| Model | Image AUROC | Pixel AUROC | Image, the rest | Pixel, the rest | Threshold | Fitting |")
    print("|---" * 7 + "|", *rows, sep="\n", flush=True)

    (file,) = selftaught.export(run, args.out / "anomaly.onnx").files
    session = onnxruntime.InferenceSession(file)
    some = np.arange(len(paths))[::5]
    read = model.net.preprocessing.pixels.read
    images = (read(paths[row], model.input_shape)[0][None] / np.float32(255) for row in some)
    labels, scores = np.concatenate([session.run(["label", "score"], {"images": x}) for x in images], axis=1)
    gap = np.abs(scores - found.scores[some]).max()
    print(
        f"\nONNX Runtime: {(labels == flagged[some]).sum()} of {len(some)} labels agree, and scores within {gap:.0e}."
    )


def heatmaps(args):
    """Learn from 60 labels of the images that are set aside, and find the defects of the rest."""
    paths, aside = test_images(args.data)
    bad = np.array([path.parent.name != "good" for path in paths])
    args.out.mkdir(parents=True, exist_ok=True)
    rows = [(path.resolve(), "defective" if b else "good") for path, b, a in zip(paths, bad, aside, strict=True) if a]
    with (args.out / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    defects = [paths[row] for row in np.flatnonzero(bad & ~aside)]
    lines = []
    for seed in range(args.draws):
        run = args.out / f"classifier{seed}"
        same = {"labels_per_class": 30, "size": 224, "minutes": args.minutes, "device": args.device}
        selftaught.fit([path for path, _ in rows], args.out / "labels.csv", run, seed=seed, **same)
        model = selftaught.load(run, device=args.device)
        found = [path for path, label in zip(defects, model.predict(defects).labels, strict=True) if label != "good"]
        maps = evidence(model, Files.of(Path(), map(str, found)))
        hits = [peak_is_near(heat, mask_of(args.data, path)) for heat, path in zip(maps, found, strict=True)]
        lines.append(f"| {seed} | {len(found)} of {len(defects)} | {np.mean(hits):.0%} |")
        print(lines[-1], file=sys.stderr)
    print("| Draw | Defects found | Peak within a patch of the mask |\n|---|---|---|", *lines, sep="\n")


def peak_is_near(heat, mask):
    """Tell whether the middle of the hottest patch lies within one patch's height and width of the mask."""
    peak = np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5
    places = (np.argwhere(mask) + 0.5) / mask.shape * heat.shape
    return bool((np.abs(places - peak).max(1) <= 1).any())


def masks(args):
    def layout(split, names, target):
        for source, folder, ending in (("PNGImages", "images", ".png"), ("PedMasks", "masks", "_mask.png")):
            (target / folder).mkdir(parents=True, exist_ok=True)
            for name in names:
                shutil.copy(args.data / split / source / f"{name}{ending}", target / folder)
        return target

    train, test = (sorted(p.stem for p in (args.data / split / "PNGImages").iterdir()) for split in ("train", "test"))
    test = layout("test", test, args.out / "test")
    lines = []
    for seed in range(args.draws):
        five = layout("train", np.random.default_rng(seed).permutation(train)[:5], args.out / f"five{seed}")
        same = {"test": test, "task": "segment", "set": {"binary": True}, "device": args.device}
        with timed() as took:
            done = selftaught.finetune(
                "public:vit_small_patch14_dinov2", five, args.out / f"masks{seed}", minutes=args.minutes or 1, **same
            )
        lines.append(f"| {seed} | {done.miou:.3f} | {'patch head' if done.probe_kept else 'fine-tuned'} | {took[0]} |")
    print("| Draw | mIoU | Kept | Time |\n|---|---|---|---|", *lines, sep="\n")


def main():
    jobs = {job.__name__: job for job in (anomaly, heatmaps, masks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--device")
    parser.add_argument("--no-peer", action="store_true", help="leave out ResNet-18's patches")
    parser.add_argument("--out", type=Path, default=Path("runs/patches"))
    args = parser.parse_args()
    jobs[args.job](args)


if __name__ == "__main__":
    main()
