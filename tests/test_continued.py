"""Continued pretraining of trained transformers, and backbones that are named by a place."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from samples import same_weights, source_of, untrained
from torch.testing import assert_close

import selftaught
from selftaught import UserError
from selftaught.engine import loop
from selftaught.engine.records import CHECKPOINT
from selftaught.engine.step import Stepper
from selftaught.method import METHODS, Job
from selftaught.method.projected import JointSettings
from selftaught.model import save
from selftaught.model.registry import open_model
from selftaught.nets import places
from selftaught.nets.freezing import freeze, merge
from selftaught.nets.transformers import encode_masked, encode_visible
from selftaught.settings import override

CPU = torch.device("cpu")
VIT = "vit_small_patch16_224"
FAMILIES = ["vit_small_patch14_reg4_dinov2", "vit_small_patch16_dinov3", "eva02_tiny_patch14_224"]
FAMILIES += ["vit_base_patch16_clip_224", "vit_base_patch16_siglip_224"]
SHAPE = {"depth": 3, "embed_dim": 32, "num_heads": 2}
JOB = Job(60, 32, VIT, "trained", 2**21, batch_size=4, width=32)
JOINT = [
    name for name, kind in METHODS.items() if kind.reads == "images" and isinstance(kind.defaults(JOB), JointSettings)
]
QUICK = {"steps": 3, "batch_size": 4, "device": "cpu"}


def write_place(folder, name=VIT, arguments=SHAPE, **config):
    """A small network with a classifier, as timm saves one. Returns its name as a backbone."""
    torch.manual_seed(0)
    net = timm.create_model(name, num_classes=5, **arguments)
    stated = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "license": "for-tests-only"}
    record = {"architecture": name, "num_classes": 5, "model_args": arguments, "pretrained_cfg": stated} | config
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(record))
    save_file(net.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return write_place(tmp_path_factory.mktemp("place") / "vit")


def start(place, size=32):
    return open_model(f"public:{place}", None, size, device="cpu")


def changed(before, after):
    """The names of the weights that differ."""
    before, after = before.state_dict(), after.state_dict()
    assert list(before) == list(after)
    return {name for name in before if not torch.equal(before[name], after[name])}


def partly_frozen(name, model, last_blocks=1, rank=2, **settings):
    freeze(model.backbone, last_blocks, rank)
    settings |= {"last_blocks": last_blocks, "lora_rank": rank or None, "optimizer": "sgd", "lr": 1, "weight_decay": 0}
    torch.manual_seed(0)
    return METHODS[name](model, override(METHODS[name].defaults(JOB), settings))


@pytest.mark.parametrize("name", JOINT)
def test_every_joint_method_trains_only_the_last_block_and_lora(name, place, train):
    stepper = Stepper(partly_frozen(name, start(place, 48)), source_of(train), CPU, 0, "fp32")
    assert all(stepper(step, 2).isfinite().all() for step in range(2))
    assert not any("patch_embed" in key or "blocks.0.mlp" in key for key in stepper.state_dict() if "backbone" in key)
    merge(backbone := stepper.method.model.backbone)
    moved = changed(start(place, 48).backbone, backbone)
    early = {f"blocks.{block}.attn.{layer}.weight" for block in (0, 1) for layer in ("qkv", "proj")}
    assert {key for key in moved if not key.startswith(("blocks.2.", "norm."))} == early
    assert "blocks.2.mlp.fc1.weight" in moved and all(weight.requires_grad for weight in backbone.parameters())


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_read_masked_and_merged_as_timm_runs_it(name, train, tmp_path):
    place = write_place(tmp_path / "place", name, SHAPE | ({"img_size": 56} if "dinov2" in name else {}))
    model = start(place, size := 42 if "patch14" in name else 48)
    pool = {"global_pool": "token"} if "dinov3" in name else {}
    theirs = timm.create_model(place, pretrained=True, img_size=size, **pool).eval()
    theirs.reset_classifier(0)
    x = torch.rand(2, 3, size, size)
    assert_close(model.backbone(x), theirs(x))

    tokens, prefix, order = theirs.forward_features(x), theirs.num_prefix_tokens, torch.randperm(9)
    assert_close(encode_masked(model.backbone, x), (theirs(x), tokens[:, prefix:]))
    assert_close(encode_visible(model.backbone, x, order.expand(2, -1))[:, prefix:], tokens[:, prefix + order])

    for method in ("dinov2", "i-jepa"):
        stepper = Stepper(partly_frozen(method, model), source_of(train), CPU, 0, "fp32")
        assert stepper(0, 2).isfinite().all()
        with torch.no_grad():
            for key, weight in model.named_parameters():
                weight += 0.1 * key.endswith(".up") * torch.randn_like(weight)
        with_lora = model.backbone(x)
        merge(model.backbone)
        assert_close(model.backbone(x), with_lora)
        assert "blocks.0.attn.proj.weight" in changed(theirs, model.backbone)


def test_a_continued_run_resumes_and_then_needs_no_place(train, tmp_path, monkeypatch, capsys):
    place, record = write_place(tmp_path / "place"), loop.Loop.record
    options = QUICK | {"backbone": place, "method": "dinov2", "size": 32}
    options |= {"set": {"last_blocks": 1, "lora_rank": 2, "checkpoint_seconds": 0}}
    selftaught.pretrain(train, tmp_path / "straight", **options)
    assert "licence of the starting weights: for-tests-only" in capsys.readouterr().err
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Loop, "record", lambda self, row: (record(self, row), 1 / (3 - self.at.step)))
        selftaught.pretrain(train, tmp_path / "run", **options)
    assert not any("patch_embed" in key for key in load_file(tmp_path / "run" / CHECKPOINT))
    selftaught.pretrain(train, tmp_path / "run", **options)
    assert "resuming at step 2" in capsys.readouterr().err

    before = start(place)
    shutil.rmtree(tmp_path / "place")
    model, x = selftaught.load(tmp_path / "run", device="cpu"), torch.rand(2, 3, 32, 32)
    assert same_weights(model, selftaught.load(tmp_path / "straight")) and changed(before.backbone, model.backbone)
    assert model.preprocessing.mean == (0.1, 0.2, 0.3) and "local-dir" not in (tmp_path / "run/model.json").read_text()
    selftaught.export(tmp_path / "run", tmp_path / "timm")
    plain = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    assert_close(plain(model.prepare(x)), model(x))
    assert plain.pretrained_cfg["license"] == "for-tests-only"


def test_defaults_spare_a_trained_transformer(place, train, tmp_path):
    """Under `lejepa`, two blocks learn unless told otherwise, and they wait for the head."""
    options = QUICK | {"backbone": place, "method": "lejepa", "size": 32}
    for steps, blocks in ((1, set()), (3, {"1", "2"})):
        selftaught.pretrain(train, tmp_path / str(steps), **options | {"steps": steps})
        moved = changed(start(place).backbone, selftaught.load(tmp_path / str(steps), device="cpu").backbone)
        assert {key.split(".")[1] for key in moved if not key.startswith("norm.")} == blocks


def test_asking_for_a_part_starts_from_dinov2(stand_in, train, tmp_path):
    done = selftaught.pretrain(train, tmp_path, method="simclr", size=28, set={"last_blocks": 1}, **QUICK)
    settings = json.loads((tmp_path / "run.json").read_text())["chosen"]["settings"]
    assert done.backbone == "vit_small_patch14_dinov2" and settings["optimizer"] == "adamw"


def test_a_partly_frozen_step_never_reads_from_the_device(place, train):
    method = partly_frozen("ibot", start(place), backbone_start=0.1)
    assert Stepper(method, source_of(train, "meta"), torch.device("meta"), 0, "fp32").take(0, 10).is_meta


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--backbone=tiny"], "need a vision transformer"),
        (["--backbone=vit_mini_patch4"], "would freeze random weights"),
        (["--set=last_blocks=4"], "has only 3 blocks"),
        (["--method=rotation"], "Unknown setting"),
    ],
)
def test_what_cannot_be_continued_is_refused(words, message, place, train, tmp_path, refusal):
    assert message in refusal(
        "pretrain", train, f"--backbone={place}", "--set=last_blocks=1", *words, "--out", tmp_path
    )


def test_a_name_on_the_hub_gives_what_its_folder_gives(place, monkeypatch, request):
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return f"{place.partition(':')[2]}/{name}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    request.addfinalizer(places._download.cache_clear)
    assert same_weights(start("hf-hub:owner/network@v2"), start(place))
    assert asked == [("owner/network", name, "v2") for name in ("config.json", "model.safetensors")]


def test_an_export_comes_back_as_a_backbone(train, tmp_path):
    selftaught.export(model := untrained("vit_mini_patch4").eval(), tmp_path / "timm")
    again = open_model(f"public:local-dir:{tmp_path / 'timm'}", None, device="cpu")
    np.testing.assert_allclose(again.embed(train).vectors, model.embed(train).vectors, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_args": SHAPE | {"checkpoint_path": "weights.pt"}}, "not plain"),
        ({"model_args": SHAPE | {"depth": 10**6}}, "not plain"),
        ({"model_args": SHAPE | {"patch_size": 8}}, "patches are not those"),
        ({"model_args": SHAPE | {"depth": 4}}, "do not fit"),
        ({"model_args": SHAPE | {"depth": 2}}, "do not fit"),
        ({"model_args": SHAPE | {"in_chans": 5}}, "reads 5 channels"),
        ({"architecture": "local-dir:."}, "does not know"),
        ({"pretrained_cfg": {"std": [0, 0, 0]}}, "not one of timm's"),
        ({"pretrained_cfg": 3}, "not one of timm's"),
    ],
)
def test_a_place_gives_only_plain_values_and_whole_weights(config, message, tmp_path):
    with pytest.raises(UserError, match=message):
        start(write_place(tmp_path / "place", **config))


def test_a_pickle_is_never_read(tmp_path):
    place = write_place(tmp_path / "place")
    (tmp_path / "place" / "model.safetensors").rename(tmp_path / "place" / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        start(place)


def test_a_saved_model_gives_timm_only_plain_values(place, tmp_path):
    save(start(place), tmp_path)
    record = json.loads((tmp_path / "model.json").read_text())
    record["architecture"]["arguments"]["checkpoint_path"] = "weights.pt"
    (tmp_path / "model.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="damaged"):
        selftaught.load(tmp_path)
