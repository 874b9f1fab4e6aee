"""The working size: the side of the square that images are resized to, where the user names none."""

from typing import Literal

import torch

from selftaught.nets import backbones

Purpose = Literal["train", "locate", "embed"]
# The largest size for each purpose, on a CPU and on a GPU. Masks and boxes need more detail than classes do.
# Vectors that are written out must not depend on the device.
LARGEST: dict[Purpose, tuple[int, int]] = {"train": (128, 224), "locate": (256, 512), "embed": (224, 224)}


def working_size(backbone: str, side: int, trained: bool, purpose: Purpose, device: torch.device) -> int:
    """Return the size for images of about `side` pixels: their own, as far as the purpose and the backbone allow."""
    config = backbones.public_config(backbone)
    if config.get("fixed_input_size") and not backbones.reads_any_size(backbone):
        return config["input_size"][-1]
    if trained and purpose == "embed":
        return native_size(backbone)
    patch = backbones.patch_size(backbone)
    # Trained weights expect large pictures, and gain more from enlarged small ones than the extra work costs.
    wanted = max(64, 2 * side) if trained and purpose == "train" else max(16, 4 * patch, side)
    size = min(wanted, LARGEST[purpose][device.type != "cpu"])
    return patch * max(1, round(size / patch))


def native_size(backbone: str) -> int:
    """Return the size that public weights were trained at; for DINOv2, the 224 of all but its last steps."""
    return 224 if "dinov2" in backbone else backbones.public_config(backbone)["input_size"][-1]


def stored_side(size: int, side: int) -> int:
    """Return the side to store images at. Small ones are stored as they are, and enlarged by the crop."""
    return max(8, min(size, side))
