"""Turning a deadline into the work of anomaly detection: how finely to read the good images, and how many of them."""

import math
from dataclasses import dataclass

from selftaught.features.plan import TEST_SHARE, Rung

MOST_TILES = 8  # along each side
MOST_IMAGES = 2000
MOST_PIXELS = 10**8  # of all the good images as read, which bounds the memory that their patches take
ENOUGH = 64  # good images, beyond which detail pays better than more of them
FEWEST = 20  # that are read whatever the deadline, since a threshold for one false alarm in twenty takes so many
MATCHING = 1.15  # the work of an image, bank included, against a pass through the whole encoder


@dataclass(frozen=True)
class Detail:
    """Each image is read as `tiles` by `tiles` squares of `size`. There is time for so many `images` and `tests`."""

    size: int
    tiles: int
    images: int
    tests: int


def tile_counts(side: int, size: int) -> list[int]:
    """List the numbers of tiles along a side that show more of an image of `side` pixels, without enlarging it much."""
    return list(range(1, min(MOST_TILES, max(1, math.floor(1.15 * side / size))) + 1))


def choose_detail(
    rungs: list[Rung], counts: list[int], decoding: float, images: int, tests: int, seconds: float, extra: float
) -> Detail:
    """Plan the finest reading for which `seconds` allow enough of the images. Test images have `extra` seconds more.

    `rungs` come cheapest first. The last may be used with any of these `counts` of tiles.
    """

    def plan(rung: Rung, tiles: int) -> Detail:
        each = MATCHING * tiles**2 * max(1e-6, rung.seconds - 2 * decoding) + 2 * decoding
        for_tests = extra or TEST_SHARE * seconds
        left = seconds if extra else seconds - min(for_tests, tests * each)
        most = min(MOST_IMAGES, MOST_PIXELS // (tiles * rung.size) ** 2, math.floor(left / each))
        return Detail(rung.size, tiles, most, math.floor(for_tests / each))

    plans = [plan(rung, counts[0]) for rung in rungs] + [plan(rungs[-1], tiles) for tiles in counts[1:]]
    best = next((each for each in plans[::-1] if each.images >= min(images, ENOUGH)), plans[0])
    return Detail(best.size, best.tiles, max(FEWEST, best.images), max(FEWEST, best.tests))
