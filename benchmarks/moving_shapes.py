"""Write clips of known motion for frame-order: two shapes cross a still, random ground at steady speeds."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE, FRAMES, FINE = 32, 16, 4  # frames are drawn FINE times as large, so that motion is smooth


def clip(rng):
    side = SIDE * FINE
    ground = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((side, side), Image.BICUBIC)
    shapes = [
        (kind, tuple(rng.integers(256, size=3).tolist()), rng.uniform(0.08, 0.16)) for kind in ("ellipse", "rectangle")
    ]
    for centres in np.linspace(*rng.uniform(0.1, 0.9, (2, len(shapes), 2)), FRAMES):
        frame = ground.copy()
        for (kind, colour, radius), centre in zip(shapes, centres, strict=True):
            getattr(ImageDraw.Draw(frame), kind)([*(side * (centre - radius)), *(side * (centre + radius))], colour)
        yield frame.reduce(FINE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out, rng = parser.parse_args().out, np.random.default_rng(0)
    for split, count in (("train", 1000), ("test", 100)):
        for number in range(count):
            (folder := out / split / f"{number:04}").mkdir(parents=True)
            for place, frame in enumerate(clip(rng)):
                frame.save(folder / f"{place}.png")


if __name__ == "__main__":
    main()
