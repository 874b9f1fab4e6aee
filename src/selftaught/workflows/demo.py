"""The whole route in under a minute, offline, on scikit-learn's handwritten digits."""

from pathlib import Path

import numpy as np
from PIL import Image

from selftaught.data.store import cache_folder
from selftaught.workflows.fit import Fitted, fit


def demo(out: str | Path = "runs/demo", *, device: str | None = None) -> Fitted:
    """`fit` on 1,347 unlabelled digits and three labels for each, scored on 450 others."""
    train, test = write_digits(cache_folder() / "digits")
    return fit(
        train, train, out, test=test, labels_per_class=3, backbone="tiny", domain="upright", steps=150, device=device
    )


def write_digits(folder: Path) -> tuple[Path, Path]:
    """The UCI optical digits (Alpaydin and Kaynak, 1998) as class folders; every fourth is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if number % 4 else "test") / str(label) / f"{number:04}.png"
        if not (path.exists() and path.stat().st_size):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((values * 255 / 16).astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR).save(path)
    return folder / "train", folder / "test"
