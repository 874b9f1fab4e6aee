"""timm's backbones: their pooling, their licences and their names."""

import json
from functools import partial

import pytest
import timm
import torch
from samples import untrained

import selftaught
from selftaught.migrations import upgrade_model
from selftaught.model import save
from selftaught.nets.backbones import Architecture, build_backbone, licence, timm_arguments

DINOV3 = "vit_small_patch16_dinov3"


def test_dinov3_gives_its_class_token_unless_it_was_saved_with_the_mean(tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1, embed_dim=48))
    save(model := untrained(DINOV3, 32).eval(), tmp_path)
    x = torch.rand(2, 3, 32, 32)
    tokens = model.backbone.forward_features(model.prepare(x))  # the class token, four registers, and the patches
    torch.testing.assert_close(selftaught.load(tmp_path, device="cpu")(x), tokens[:, 0])

    record = json.loads((tmp_path / "model.json").read_text())
    del record["architecture"]["timm_pooling"]
    earlier = build_backbone(Architecture(**upgrade_model(record)["architecture"])).eval()
    earlier.load_state_dict(model.backbone.state_dict())
    torch.testing.assert_close(earlier(model.prepare(x)), tokens[:, 5:].mean(1))


@pytest.mark.parametrize(
    ("name", "pool"),
    [(f"{DINOV3}_qkvb.lvd1689m", "token"), ("convnext_tiny.dinov3_lvd1689m", None)],
)
def test_only_dinov3s_transformers_are_told_how_to_pool(name, pool):
    assert timm_arguments(Architecture(name, 3, 32)).get("global_pool") == pool


def test_licences():
    names = "convnextv2_atto", DINOV3, "resnet18.tv_in1k", "tiny", "own", "vit_mini_patch4"
    found = [licence(Architecture(name, 3, 32)) for name in names]
    assert found == ["cc-by-nc-4.0", "dinov3-license", "bsd-3-clause", None, None, None]


@pytest.mark.parametrize("weights", ["public", "random"])
def test_the_plan_shows_the_licence_of_public_weights(weights, train, tmp_path, monkeypatch, capsys):
    create = timm.create_model
    small = {"pretrained": False, "depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)}
    monkeypatch.setattr(timm, "create_model", lambda name, **arguments: create(name, **arguments | small))
    options = {"size": 32, "steps": 1, "batch_size": 4, "device": "cpu"}
    selftaught.pretrain(train, tmp_path, backbone="convnextv2_atto", weights=weights, **options)
    assert ("public weights: cc-by-nc-4.0" in capsys.readouterr().err) == (weights == "public")
