"""`embed` and `predict` on photos on disk, against timm with a DataLoader worker on every core. In images a second."""

import argparse
import json
import sys

import joblib
import numpy as np
import timm
import torch
from timing import header, python, row, scratch, timed
from torchvision import datasets, transforms

import selftaught
from selftaught.model.registry import open_model


def with_timm(images, name, out):
    """In a process of its own, which selftaught has not tuned. It tries two batch sizes, and keeps the quicker."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = timm.create_model(name, pretrained=True, num_classes=0).to(device).eval()
    resize = transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC)
    steps = [resize, transforms.ToTensor(), transforms.Normalize(net.default_cfg["mean"], net.default_cfg["std"])]
    dataset = datasets.ImageFolder(images, transforms.Compose(steps))

    @torch.inference_mode()
    def embed(batch):
        loader = torch.utils.data.DataLoader(dataset, batch, num_workers=joblib.cpu_count())
        return torch.cat([net(x.to(device)).cpu() for x, _ in loader])

    seconds, features = min((timed(embed, batch) for batch in (8, 64)), key=lambda result: result[0])
    np.save(out, features.numpy())
    print(json.dumps({"seconds": seconds}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a folder of class folders")
    parser.add_argument("--backbones", nargs="+", default=["resnet18", "resnet50"])
    args = parser.parse_args()
    header("Backbone", "timm", "`embed`", "Times", "`predict`", "Times", "Largest difference")
    for name in args.backbones:
        with scratch() as folder:
            peer = python(__file__, "timm", args.images, name, folder / "timm.npy")["seconds"]
            model = open_model(f"public:{name}", None, 224)
            model.set_classes(("a", "b"))  # a linear layer costs nothing beside the backbone
            embed, done = timed(selftaught.embed, model, args.images, folder / "ours.npz")
            predict, _ = timed(selftaught.predict, model, args.images, folder / "ours.csv")
            error = abs(np.load(folder / "ours.npz")["embeddings"] - np.load(folder / "timm.npy")).max()
        cells = [cell for own in (embed, predict) for cell in (f"{done.images / own:.1f}", f"{peer / own:.2f}")]
        row(name, f"{done.images / peer:.1f}", *cells, f"{error:.0e}")


if __name__ == "__main__":
    with_timm(*sys.argv[2:]) if sys.argv[1:2] == ["timm"] else main()
