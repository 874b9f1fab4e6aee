import json
import os
from pathlib import Path

import hypothesis
import pytest
import timm
import torch
from samples import write_classes, write_encoder
from typer.testing import CliRunner

import selftaught
from selftaught.cli import app

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SELFTAUGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("train"), 60)


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("test"), 30, first=300)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def run(tmp_path_factory, train):
    """A finished, healthy pretraining run."""
    out = tmp_path_factory.mktemp("run")
    selftaught.pretrain(train, out, backbone="tiny", steps=60, batch_size=20, domain="upright", device="cpu")
    return out


@pytest.fixture
def command():
    """Run a command that must succeed, and return its JSON."""

    def invoke(*words):
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return invoke


@pytest.fixture
def refusal():
    """Run a command that must be refused, and return its message."""

    def invoke(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert (result.exit_code, result.stdout) == (2, "")
        return result.stderr.partition("Error: ")[2]

    return invoke


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, run, train, held_out):
    """`run`, fine-tuned."""
    out = tmp_path_factory.mktemp("classifier")
    selftaught.finetune(run, train, out, test=held_out, steps=20, domain="upright", device="cpu")
    return out


@pytest.fixture
def stand_in(monkeypatch):
    """Public weights are random and never downloaded, DINOv2 is small, and even so its features are cached."""
    create = timm.create_model

    def without_download(name, pretrained=False, **options):
        if "dinov2" in name or (
            name.startswith("local-dir:") and "dinov2" in Path(name[10:], "config.json").read_text()
        ):
            options |= {"depth": 2, "embed_dim": 32, "num_heads": 2, "init_values": 1.0}
        return create(name, pretrained=pretrained and name.startswith("local-dir:"), **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    monkeypatch.setattr("selftaught.model.network.CACHED_FROM", 0)
    monkeypatch.setattr("selftaught.training.foundation.LARGER", {})
