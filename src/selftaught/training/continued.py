"""Continued pretraining: a part of a trained transformer learns from new images, at rates that spare what it knows."""

from dataclasses import replace
from typing import Any

from selftaught.devices import seeded
from selftaught.errors import require
from selftaught.method import Method, Settings
from selftaught.method.base import Origin
from selftaught.method.projected import JointSettings
from selftaught.model import Model
from selftaught.model.network import weights_digest
from selftaught.nets.backbones import DINOV2, is_vit
from selftaught.nets.freezing import freeze
from selftaught.runs.folder import Run
from selftaught.runs.request import Request
from selftaught.settings import convert

# A new head's first gradients are noise, so the backbone waits for it, and then moves at a fraction of its rate.
GENTLE_SCHEDULE = {"backbone_start": 0.1, "backbone_rate": 0.02, "warmup": 0.1, "schedule": "cosine"}
GENTLE_OPTIMIZER = {"optimizer": "adamw", "lr": 1e-3, "backbone_rate": 0.1, "weight_decay": 0.04, "decay_all": False}


def is_asked(request: Request[Any]) -> bool:
    """Tell whether the user's settings name a part of the backbone to train."""
    return any(convert(key, request.overrides.get(key), int | None) for key in ("last_blocks", "lora_rank"))


def with_defaults(request: Request[Any], kind: type[Method], model: Model, origin: Origin) -> Request[Any]:
    """Put the defaults of continued pretraining under the user's settings, if this is a case of it."""
    if is_asked(request):
        blocks = {}
    elif kind.last_blocks and origin != "random" and is_vit(model.architecture.name):
        blocks = {"last_blocks": kind.last_blocks}
    else:
        return request
    own_optimizer = str(request.overrides.get("optimizer", "adamw")).lower() != "adamw"  # which brings its own rate
    gentle = GENTLE_SCHEDULE | ({} if own_optimizer else GENTLE_OPTIMIZER)
    return replace(request, overrides=blocks | gentle | request.overrides)


def freeze_as_set(model: Model, settings: Settings, origin: Origin, seed: int, run: Run | None) -> None:
    """Freeze what the settings leave out of training. The stage merges the backbone again before it saves it."""
    if not (isinstance(settings, JointSettings) and (settings.last_blocks or settings.lora_rank)):
        return
    name = model.architecture.name
    require(is_vit(name), f"last_blocks and lora_rank need a vision transformer, such as {DINOV2}. {name} is none.")
    require(
        origin != "random", "last_blocks and lora_rank would freeze random weights. Use --weights public, or a run."
    )
    if run:  # its checkpoints do not hold them
        run.expect_content("frozen weights", weights_digest(model.backbone))
    with seeded(seed):
        freeze(model.backbone, settings.last_blocks or 0, settings.lora_rank or 0)
