"""A checksum of the weights that each method and each training command ends with, on toy data and a fixed seed.

Run it before and after a change that should leave training alone, on one machine, and compare the two outputs.
"""

import argparse
import hashlib
import sys
from pathlib import Path

import safetensors.numpy
from timing import scratch

import selftaught
from selftaught.method import METHODS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import samples


def checksum(run):
    digest = hashlib.sha256()
    for path in sorted(Path(run).rglob("*.safetensors")):
        for name, tensor in sorted(safetensors.numpy.load_file(path).items()):
            digest.update(name.encode() + tensor.tobytes())
    return digest.hexdigest()[:16]


def calls(folder):
    """Yield each case's name, with its function and arguments."""
    images = samples.write_classes(folder / "images", 48, side=32)
    scenes = samples.write_scenes(folder / "scenes", 12)
    data = {
        "images": images,
        "clips": samples.write_clips(folder / "clips", 40),
        "text": samples.write_sentences(folder / "text.txt", 40),
    }
    encoder = str(samples.write_encoder(folder / "encoder"))
    for name, method in METHODS.items():
        backbone = encoder if method.reads == "text" else samples.backbone_for(name)
        yield name, selftaught.pretrain, {"images": data[method.reads], "method": name, "backbone": backbone}
    pretrained = folder / "multiview"
    yield "multiview-again", selftaught.pretrain, {"images": images, "weights": pretrained}
    yield "moco-v3-vit", selftaught.pretrain, {"images": images, "method": "moco-v3", "backbone": "vit_mini_patch4"}
    models = {"run": pretrained, "vit": folder / "mae", "random": "random:tiny", "resnet": "random:resnet18"}
    for name, model in (models | {"again": folder / "finetune-run"}).items():
        yield f"finetune-{name}", selftaught.finetune, {"model": model, "train": images}
    yield "segment", selftaught.finetune, {"model": pretrained, "train": scenes, "task": "segment"}
    yield "detect", selftaught.finetune, {"model": pretrained, "train": scenes / "boxes.json", "task": "detect"}
    student = {"images": images, "backbone": "tiny"}
    yield "distill-features", selftaught.distill, student | {"model": pretrained}
    yield "distill-classes", selftaught.distill, student | {"model": folder / "finetune-run", "train": images}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with scratch() as folder:
        for name, function, arguments in calls(folder):
            done = function(**arguments, out=folder / name, steps=8, batch_size=8, device="cpu")
            print(name, checksum(done.out), flush=True)


if __name__ == "__main__":
    main()
