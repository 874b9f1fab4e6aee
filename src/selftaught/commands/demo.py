"""The whole route in under a minute, offline, on scikit-learn's handwritten digits."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

import selftaught
from selftaught.commands import command
from selftaught.commands.options import DemoOptions
from selftaught.data.cache import cache_folder

if TYPE_CHECKING:
    from selftaught.commands.fit import Fitted


@command(DemoOptions)
def demo(options: DemoOptions) -> "Fitted":
    """Run `fit` on 1,347 unlabelled digits with three labels for each, and score it on 450 others."""
    train, test = write_digits(cache_folder() / "digits")
    settings: dict[str, Any] = {"labels_per_class": 3, "backbone": "tiny", "domain": "upright", "steps": 150}
    return selftaught.fit(train, train, options.out, test=test, device=options.device, **settings)  # as a user would


def write_digits(folder: Path) -> tuple[Path, Path]:
    """Write the UCI optical digits (Alpaydin and Kaynak, 1998) as class folders; every fourth is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if number % 4 else "test") / str(label) / f"{number:04}.png"
        if not (path.exists() and path.stat().st_size):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((values * 255 / 16).astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR).save(path)
    return folder / "train", folder / "test"
