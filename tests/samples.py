"""Small pictures and models for tests."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

from selftaught.data.batches import Images
from selftaught.data.files import find_images
from selftaught.data.pixels import Pixels
from selftaught.data.store import open_store
from selftaught.method import METHODS, Job
from selftaught.model.registry import new_model
from selftaught.nets.backbones import with_layer_norm
from selftaught.settings import override

CLASSES = ("across", "down", "spots")
TOPICS = [[f"{topic}{letter}" for letter in "abcdefghij"] for topic in ("red", "sea", "cat")]
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def pattern(kind, seed, side=16, bands=3):
    """Stripes or spots of random phase, pitch and tint: (side, side, bands) from 0 to 1."""
    rng = np.random.default_rng([CLASSES.index(kind), seed])
    y, x = (np.sin(axis * rng.uniform(0.7, 1.4) + rng.uniform(0, 6)) for axis in np.mgrid[:side, :side])
    wave = {"across": y, "down": x, "spots": x * y}[kind]
    return (0.5 + wave[..., None] * rng.uniform(0.2, 0.4, bands) + rng.normal(0, 0.05, (side, side, bands))).clip(0, 1)


def write_image(path, values):
    """8-bit for 1 and 3 bands; otherwise 12 bits in a 16-bit TIFF. Returns the path written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.shape[2] in (1, 3):
        path = path.with_name(path.name + ".png")
        Image.fromarray((values * 255).astype(np.uint8).squeeze()).save(path)
    else:
        path = path.with_name(path.name + ".tif")
        tifffile.imwrite(path, (values * 4095).astype(np.uint16), photometric="minisblack", planarconfig="contig")
    return path


def write_classes(folder, count, first=0, names=CLASSES, **shape):
    """`count` images in all, dealt over class folders."""
    for number in range(first, first + count):
        kind = number % len(names)
        write_image(folder / names[kind] / f"{number:03}", pattern(CLASSES[kind], number, **shape))
    return folder


def write_sunsets(folder, count, first=0):
    """A yellow disc on a blue sky that darkens downwards, so that colour, place and the way up can all be inferred."""
    y, x = np.mgrid[:16, :16][..., None] / 15
    for number in range(first, first + count):
        row, column, radius = np.random.default_rng(number).uniform((0.35, 0.35, 0.25), (0.65, 0.65, 0.45))
        sky = (1 - 0.7 * y) * (0.2, 0.4, 0.9)
        write_image(folder / f"{number:03}", np.where(np.hypot(y - row, x - column) < radius, (1, 0.9, 0.2), sky))
    return folder


def moving_spot(seed, count, side=16, bands=3):
    """Frames of a spot that crosses a patterned ground at a steady speed."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:side, :side] / side
    start = rng.uniform(0.1, 0.9, 2)
    for row, column in np.linspace(start, (start + 0.5) % 1, count):
        spot = np.exp(-((y - row) ** 2 + (x - column) ** 2) / 0.02)[..., None]
        yield np.maximum(0.3 * pattern("spots", seed, side, bands), spot)


def write_clips(folder, count, first=0, **shape):
    """`count` frames in all, five to a folder."""
    for clip in range(first, first + count // 5):
        for number, frame in enumerate(moving_spot(clip, 5, **shape), 8):
            write_image(folder / f"clip{clip}" / f"frame{number}", frame)
    return folder


def write_scenes(folder, count, first=0):
    """A bright rectangle on noise, with its mask (0 and 255) and its box."""
    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "=thing"}]}
    for number in range(first, first + count):
        rng, mask = np.random.default_rng(number), np.zeros((36, 48, 1))
        x, y, width, height = rng.integers((0, 0, 16, 14), (22, 14, 26, 22)).tolist()
        mask[y : y + height, x : x + width] = 1
        write_image(folder / "images" / str(number), 0.6 * mask + 0.4 * rng.random((36, 48, 3)))
        write_image(folder / "masks" / f"{number}_mask", mask)
        coco["images"].append({"id": number, "file_name": f"{number}.png", "width": 48, "height": 36})
        coco["annotations"].append({"image_id": number, "category_id": 7, "bbox": [x, y, width, height]})
    (folder / "boxes.json").write_text(json.dumps(coco))
    return folder


def write_sentences(path, count, first=0):
    """Each is about one topic, whose words come in order."""
    rngs = map(np.random.default_rng, range(first, first + count))
    lines = [" ".join(np.roll(TOPICS[rng.integers(3)], rng.integers(10))[: rng.integers(3, 11)]) for rng in rngs]
    path.write_text("".join(f"{line} {' '.join(str(first + number))}\n" for number, line in enumerate(lines)))
    return path


def write_encoder(folder):
    """An untrained BERT of a few thousand weights."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"0123456789", *np.concatenate(TOPICS).tolist()]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    torch.manual_seed(0)
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder)
    return folder


def untrained(backbone="tiny", size=16, channels=3):
    return new_model(backbone, False, size, Pixels(channels), None, seed=0)


def backbone_for(name):
    return METHODS[name].default_backbone(16) or "tiny_0.5x"


def method_for(name, batch=8, size=16, backbone=None, **settings):
    """A method with its ImageNet recipe, which has the most parts, on a small network."""
    model = untrained(backbone or backbone_for(name), size)
    usual = METHODS[name].defaults(Job(60, 224, model.architecture.name, "random", 2**21, batch, model.width))
    usual = replace(usual, optim=usual.optim.switched_to(settings.get("optimizer", "")))
    torch.manual_seed(0)
    return METHODS[name](model, override(usual, settings))


def source_of(folder, device="cpu"):
    return Images(open_store(find_images(folder), 16), torch.device(device))


def without_batch_norm(net):
    """Each image is normalised on its own, and nothing drops out, so that splitting a batch changes nothing."""
    for module in list(net.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    teachers = [part for part in net.children() if not any(weight.requires_grad for weight in part.parameters())]
    with_layer_norm(net)
    for teacher in teachers:  # torch 2.9 crashes on a trainable group norm whose input needs no gradient
        teacher.requires_grad_(False)
    return net


def assert_same_training(first, second, tolerance=1e-4):
    """Of two steppers under SGD, whose velocities are sums of gradients."""
    for name, tensor in second.method.state_dict().items():
        torch.testing.assert_close(first.method.state_dict()[name], tensor, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(first.optimizers, second.optimizers, strict=True):
        whole = nn.utils.get_total_norm(list(theirs.buffers()))
        for a, b in zip(ours.buffers(), theirs.buffers(), strict=True):
            assert (a - b).norm() <= tolerance * (b.norm() + 0.01 * whole)


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def write_video(path, frames, rate=15, title="", **options):
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        container.metadata["title"] = title
        stream = container.add_stream("mpeg4", rate=rate, width=32, height=32, bit_rate=10**6, options={"bf": "2"})
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray((255 * frame).astype(np.uint8), "rgb24")))
        container.mux(stream.encode())
    return path


def write_labels(path, rows, header=("path", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@torch.no_grad()
def perturbed(name, size):
    model = untrained(name, size).eval()
    for weight in model.parameters():
        weight += 0.3 * torch.rand_like(weight) * (weight.ndim == 1)  # residual branches start at zero
    return model
