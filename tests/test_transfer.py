"""Segmentation, detection, and the export for Detectron2."""

import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from samples import perturbed, read_rows, write_image, write_scenes
from torchvision.ops import box_convert, box_iou

import selftaught
from selftaught.data.labels.masks import read_masked
from selftaught.evaluation.dense import average_precision, overlaps
from selftaught.views import Dice, Views
from selftaught.views.targets import move_boxes, move_masks


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path / "train", 24), write_scenes(tmp_path / "test", 5, first=100)


def test_segment(scenes, run, tmp_path, command):
    train, test = scenes
    words = ["finetune", run, "--task=segment", "--train", train, "--test", test, "--steps=40", "--size=32"]
    done = command(*words, "--out", tmp_path / "run")
    assert (
        done["miou"] > 0.8 and list(done["iou"]) == ["0", "255"] and command(*words, "--out", tmp_path / "run") == done
    )
    assert command("predict", tmp_path / "run", test / "images", "--out", tmp_path / "masks")["images"] == 5
    found, truth = (
        np.stack([Image.open(path) for path in sorted(folder.glob("*.png"))]) > 0
        for folder in (tmp_path / "masks", test / "masks")
    )
    assert (found & truth).sum() / (found | truth).sum() == pytest.approx(done["iou"]["255"])
    assert list(json.loads((tmp_path / "run" / "report.json").read_text())["pictures"]) == ["true", "found"]


def test_detect(scenes, run, tmp_path, command):
    train, test = (folder / "boxes.json" for folder in scenes)
    words = ["--task=detect", "--train", train, "--test", test, "--steps=70", "--size=32", "--domain=overhead"]
    assert command("finetune", run, *words, "--out", tmp_path / "run")["ap50"] > 0.8
    command("predict", tmp_path / "run", test.parent / "images", "--out", tmp_path / "boxes.csv")
    best = read_rows(tmp_path / "boxes.csv")[0]
    assert (best["path"], best["label"]) == ("100.png", "'=thing")
    truth = json.loads(test.read_text())["annotations"][0]["bbox"]
    found = [float(best[key]) for key in ("x", "y", "width", "height")]
    overlap = box_iou(*box_convert(torch.tensor([[found], [truth]]), "xywh", "xyxy")).item()
    assert overlap > 0.6


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_a_transformer_in_chunks(task, scenes, tmp_path):
    train = scenes[0] / ("boxes.json" if task == "detect" else "")
    done = selftaught.finetune(
        "random:vit_mini_patch4", train, tmp_path / "run", task=task, steps=1, size=24, set={"chunk_size": 4}
    )
    assert (done.labels, done.miou, done.ap) == (24, None, None)


def test_bad_masks_and_boxes_are_named(scenes, tmp_path, refusal):
    def said(task, labels):
        return refusal("finetune", "random:tiny", "--task", task, "--train", labels, "--out", tmp_path / "run")

    train, mask = scenes[0], scenes[0] / "masks" / "3_mask.png"
    Image.new("L", (10, 20)).save(mask)
    assert "3_mask.png is 10 x 20, but its image is 48 x 36" in said("segment", train)
    mask.write_text("no")
    assert "Cannot read the mask" in said("segment", train)
    mask.unlink()
    assert "3.png has no mask" in said("segment", train)
    coco = json.loads((train / "boxes.json").read_text())
    coco["annotations"][5]["bbox"] = [30, 5, 40, 10]
    (train / "boxes.json").write_text(json.dumps(coco))
    assert "5.png: the box [30.0, 5.0, 40.0, 10.0] leaves the 48 x 36 image" in said("detect", train / "boxes.json")
    assert "not COCO JSON" in said("detect", train / "images" / "0.png")
    assert "Did you mean 'segment'" in said("segmentation", train)


@pytest.mark.parametrize(
    ("values", "binary", "classes", "read"),
    [
        ([0, 3, 255, 7], False, ("0", "3", "7"), [0, 1, 255, 2]),
        ([0, 3, 1, 2], True, ("0", "1"), [0, 1, 1, 1]),
        ([(0, 0, 0), (255, 0, 16), (255, 255, 255), (0, 0, 0)], False, ("0", "255", "#ff0010"), [0, 2, 1, 0]),
    ],
)
def test_values_in_masks(values, binary, classes, read, tmp_path):
    write_image(tmp_path / "photos" / "a", np.zeros((1, 4, 3)).repeat(2, 0))
    (tmp_path / "labels").mkdir()
    Image.fromarray(np.array([values] * 2, np.uint8)).save(tmp_path / "labels" / "a.png")
    masked = read_masked(tmp_path, binary)
    assert masked.classes == classes and masked.read(tmp_path / "labels" / "a.png")[0].tolist() == read


def test_masks_and_boxes_move_with_their_images():
    views, seeds, aspect = Views(views=1, turns=True), torch.arange(60), torch.full((60,), 1.3)
    masks = torch.zeros(60, 40, 40)
    masks[:, 8:20, 12:36] = 1
    moved = views.move(masks[:, None], aspect, Dice(seeds), (0.5, 1), 50)[:, 0]
    place = views.place(aspect, Dice(seeds), (0.5, 1))
    assert ((move_masks(masks, *place, 50) - moved).abs() < 0.8).all()
    boxes = move_boxes(torch.tensor([0.3, 0.2, 0.9, 0.5, 0]).expand(60, 1, 5), *place)[:, 0]
    for image, box in zip(moved[boxes[:, 4] == 0], boxes[boxes[:, 4] == 0], strict=True):
        places = (image > 0.5).nonzero().flip(1)
        assert (torch.cat([places.amin(0), places.amax(0) + 1]) - 50 * box[:4]).abs().max() < 1.5


def test_overlaps_by_hand():
    pairs = [(np.array([[0, 0, 1, 1]]), np.array([[0, 1, 1, 1]])), (np.array([[255, 1, 0]]), np.array([[0, 0, 0]]))]
    assert overlaps(pairs, "abc") == pytest.approx({"a": 2 / 4, "b": 2 / 4})
    assert overlaps(pairs[:1], "abc") == pytest.approx({"a": 1 / 2, "b": 2 / 3})


def test_average_precision_by_hand():
    truth = [np.array([[0, 0, 10, 10, 0, 0.0]]), np.zeros((0, 6))]
    found = [np.array([[0, 0, 10, 7.2, 0, 0.5]]), np.array([[0, 0, 5, 5, 0, 0.9]])]
    # A false box comes first, so precision is a half; an overlap of 0.72 passes five of the ten thresholds.
    assert average_precision(truth, found) == pytest.approx((0.25, 0.5))
    assert average_precision(truth, [np.zeros((0, 6))] * 2) == (0, 0)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@torch.no_grad()
def test_detectron2_export_gives_the_same_stages(name, tmp_path):
    """Against a ResNet written from Detectron2's names and settings."""
    model = perturbed(name, 96)
    weights, config = selftaught.export(model, tmp_path, format="detectron2").files
    arrays = pickle.loads((tmp_path / "model.pkl").read_bytes())["model"]
    settings = yaml.safe_load((tmp_path / "model.yaml").read_text())
    assert settings["INPUT"]["FORMAT"] == "RGB" and settings["MODEL"]["WEIGHTS"] == weights and config.endswith(".yaml")

    def conv(x, key, stride=1):
        kernel = torch.tensor(arrays.pop(f"{key}.weight"))
        norm = (
            torch.tensor(arrays.pop(f"{key}.norm.{part}")) for part in ("running_mean", "running_var", "weight", "bias")
        )
        return F.batch_norm(F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2), *norm)

    image, resnets = torch.rand(1, 3, 64, 64), settings["MODEL"]["RESNETS"]
    mean, std = (torch.tensor(settings["MODEL"][key])[:, None, None] for key in ("PIXEL_MEAN", "PIXEL_STD"))
    x = F.max_pool2d(conv((255 * image - mean) / std, "stem.conv1", 2).relu(), 3, 2, 1)
    convs, strided = (2, 1) if resnets["DEPTH"] == 18 else (3, 1 if resnets["STRIDE_IN_1X1"] else 2)
    for stage, expected in enumerate(model.maps(image)[1:], 2):
        for block in sorted({key.split(".")[1] for key in arrays if key.startswith(f"res{stage}.")}):
            key, stride, y = f"res{stage}.{block}", 2 if stage > 2 and block == "0" else 1, x
            for number in range(1, convs + 1):
                y = conv(y.relu(), f"{key}.conv{number}", stride if number == strided else 1)
            x = (y + (conv(x, f"{key}.shortcut", stride) if f"{key}.shortcut.weight" in arrays else x)).relu()
        torch.testing.assert_close(x, expected, atol=1e-4, rtol=1e-4)
    assert not arrays


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@torch.no_grad()
def test_detectron2_itself_loads_the_export(name, tmp_path):
    pytest.importorskip("detectron2", reason="needs Detectron2, which is not on PyPI")
    from detectron2 import checkpoint, model_zoo, modeling

    model, image = perturbed(name, 96), torch.rand(3, 64, 64)
    config = model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
    config.merge_from_file(selftaught.export(model, tmp_path, format="detectron2").files[1])
    config.MODEL.DEVICE = "cpu"
    detector = modeling.build_model(config).eval()
    checkpoint.DetectionCheckpointer(detector).load(config.MODEL.WEIGHTS)
    stages = detector.backbone.bottom_up(detector.preprocess_image([{"image": 255 * image}]).tensor)
    torch.testing.assert_close(list(stages.values()), list(model.maps(image[None])[1:]), atol=1e-4, rtol=1e-4)


def test_detectron2_refuses_other_networks(run, tmp_path, refusal):
    assert "Detectron2 has no tiny" in refusal("export", run, "--format=detectron2", "--out", tmp_path)
