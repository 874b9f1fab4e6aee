"""Each batched operation against torchvision, image by image."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as tv
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from selftaught.views import DOMAINS, Dice, Views, colour, filters, geometry

X = torch.rand(6, 3, 24, 24, generator=torch.Generator().manual_seed(0))
CHOSEN = torch.tensor([True, False] * 3)
EVERYTHING = Views(
    views=2, local_views=3, turns=True, rotation=30, jitter=0.8, brightness=0.5, contrast=0.5, saturation=0.5,
    gain=0.2, hue=0.2, noise=0.05, grey=0.3, blur=0.5, solarise=0.3, sobel=0.2, cutout=0.5,
)  # fmt: skip


def each(operation, *parameters, x=X):
    return torch.stack([operation(image, *values) for image, *values in zip(x, *parameters, strict=True)])


def close(ours, theirs):
    assert_close(ours, theirs, atol=2e-5, rtol=0)


spans = st.integers(0, 23).flatmap(lambda start: st.tuples(st.just(start), st.integers(1, 24 - start)))


@given(st.lists(st.tuples(spans, spans, st.booleans(), st.booleans()), min_size=12, max_size=12), st.integers(2, 40))
def test_resized_crop_and_flips(crops, side):
    def reference(image, crop):
        (top, height), (left, width), across, down = crop
        image = tv.resized_crop(image, top, left, height, width, [side, side], antialias=True)
        image = tv.horizontal_flip(image) if across else image
        return tv.vertical_flip(image) if down else image

    boxes = geometry.Boxes(*(torch.tensor([[r[0], c[0], r[1], c[1]] for r, c, *_ in crops]) / 24).T)
    boxes = boxes.flipped(*torch.tensor([crop[2:] for crop in crops]).T)
    close(geometry.resized_crop(X, boxes, side), each(reference, crops, x=X.repeat(2, 1, 1, 1)))


@given(st.floats(0.1, 10))
def test_crops_stay_inside_and_honour_the_original_shape(aspect):
    boxes = geometry.draw_boxes(Dice(torch.arange(500)), torch.full((500,), aspect), (0.08, 1.0))
    ratio = boxes.width * aspect / boxes.height
    assert ratio.min() > 0.749 and ratio.max() < 1.334
    assert min(boxes.top.min(), boxes.left.min()) >= 0
    assert max((boxes.top + boxes.height).max(), (boxes.left + boxes.width).max()) <= 1 + 1e-6


def test_jitter_in_each_order():
    orders = torch.tensor(list(itertools.permutations(range(3))))
    factors = torch.linspace(0.2, 1.8, 18).view(3, 6).T.roll(2, 0)

    def reference(image, factor, order):
        for kind in order.argsort():
            image = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation)[kind](image, factor[kind].item())
        return image

    close(colour.jitter(X, factors, orders), each(reference, factors, orders))


def test_hue():
    turns = [-0.5, -0.2, 0.0, 0.05, 0.3, 0.5]
    x = torch.cat([X, (X * 2).round() / 2], dim=2)  # with ties between channels, greys and black
    close(colour.shift_hue(x, torch.tensor(turns)), each(tv.adjust_hue, turns, x=x))


def test_grey_and_solarise():
    close(colour.to_grey(X, CHOSEN), each(lambda x, on: tv.rgb_to_grayscale(x, 3) if on else x, CHOSEN))
    close(colour.solarise(X, CHOSEN), each(lambda x, on: tv.solarize(x, 0.5) if on else x, CHOSEN))


def test_blur():
    sigmas = [1e-3, 0.1, 0.5, 1.0, 1.5, 2.0]
    close(filters.blur(X, torch.tensor(sigmas), 3), each(lambda x, sigma: tv.gaussian_blur(x, 7, sigma), sigmas))


def test_rotation():
    degrees = [0.0, 17.0, -45.0, 90.0, 133.0, 180.0]
    bilinear = tv.InterpolationMode.BILINEAR
    close(geometry.rotate(X, torch.tensor(degrees)), each(lambda x, angle: tv.rotate(x, angle, bilinear), degrees))


def test_cutout():
    holes = [(0, 0, 5, 7), (3, 4, 10, 2), (20, 20, 4, 4), (0, 0, 24, 24), (5, 5, 3, 0), (1, 9, 1, 1)]
    expected = each(lambda x, hole: tv.erase(x, *hole, torch.tensor(0.5)), holes)
    close(geometry.cutout(X, geometry.Boxes(*(torch.tensor(holes) / 24).T)), expected)


def test_noise():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = tv.gaussian_noise(X, sigma=0.2)
        torch.manual_seed(0)
        close(colour.add_noise(X, torch.full((6,), 0.2), torch.randn_like(X)), expected)


def test_sobel_against_its_kernels():
    kernel = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 4
    planes = tv.pad(X, 1, padding_mode="edge").flatten(0, 1)[:, None]
    edges = F.conv2d(planes, torch.stack([kernel, kernel.T])[:, None]).norm(dim=1).view_as(X).clamp(max=1)
    close(filters.sobel(X, CHOSEN), torch.where(CHOSEN[:, None, None, None], edges, X))


def test_turns_give_all_eight_symmetries():
    ramp = torch.arange(24.0) + 100 * torch.arange(24.0)[:, None]
    made = Views(turns=True).move(ramp[None, None], torch.ones(200), Dice(torch.arange(200)), (0.5, 1.0), 8)
    slopes = torch.stack([made[:, 0, 0, -1] - made[:, 0, 0, 0], made[:, 0, -1, 0] - made[:, 0, 0, 0]], dim=1)
    assert len({(a > 0, b > 0, abs(a) > abs(b)) for a, b in slopes.tolist()}) == 8


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_views_follow_each_image_and_its_seed_alone(channels):
    x, seeds = X[:, :1].repeat(1, channels, 1, 1) * torch.linspace(0.5, 1, channels)[:, None, None], torch.arange(6)
    whole = EVERYTHING(x, torch.ones(6), Dice(seeds), (16, 8))
    part = EVERYTHING(x[2:4], torch.ones(2), Dice(seeds[2:4]), (16, 8))
    assert [views.shape for views in whole] == [(12, channels, 16, 16), (18, channels, 8, 8)]
    for views, some in zip(whole, part, strict=True):
        assert views.min() >= 0 and views.max() <= 1 + 1e-6
        assert len(views.flatten(1).unique(dim=0)) == len(views)
        close(views.unflatten(0, (-1, 6))[:, 2:4].flatten(0, 1), some)


def test_dice_are_fair_and_independent():
    dice = Dice(torch.arange(20_000))
    draws = torch.cat([dice.uniform(3), dice.uniform(3), dice.repeat(2).uniform().view(2, -1).T], dim=1)
    assert_close(draws.mean(0), torch.full((8,), 0.5), atol=0.01, rtol=0)
    assert_close(draws.T.corrcoef(), torch.eye(8), atol=0.03, rtol=0)
    assert dice.normal(50).std().item() == pytest.approx(1, abs=0.01)
    assert dice.chance(0.2).float().mean().item() == pytest.approx(0.2, abs=0.01)


def test_domains():
    usual = replace(EVERYTHING, turns=False, gain=0.0, noise=0.0)
    suited = {domain: usual.suited_to(domain, 3) for domain in DOMAINS}
    assert suited["photo"] == usual
    assert suited["overhead"].turns and suited["microscopy"].hue < usual.hue
    assert suited["upright"].flip == 0 and suited["upright"].area[0] == 0.4
    bands = usual.suited_to("photo", 12)
    assert bands.hue == bands.grey == 0 and bands.gain > 0 and bands.noise > 0
