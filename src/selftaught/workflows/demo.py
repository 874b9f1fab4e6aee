"""The main job in under a minute, offline, on scikit-learn's handwritten digits."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from selftaught.workflows.evaluate import Evaluation, evaluate
from selftaught.workflows.pretrain import Pretrained, pretrain


@dataclass(frozen=True)
class Demo:
    pretrained: Pretrained
    evaluation: Evaluation


def demo(out: str | Path = "runs/demo", *, device: str | None = None) -> Demo:
    with tempfile.TemporaryDirectory() as folder:
        train, test = write_digits(Path(folder))
        done = pretrain(train, out, backbone="tiny", domain="upright", steps=200, device=device)
        return Demo(done, evaluate(out, train, test, against=["random:tiny"], device=device))


def write_digits(folder: Path) -> tuple[Path, Path]:
    """The UCI optical digits (Alpaydin and Kaynak, 1998) as class folders; every fourth is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if number % 4 else "test") / str(label) / f"{number:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((values * 255 / 16).astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR).save(path)
    return folder / "train", folder / "test"
