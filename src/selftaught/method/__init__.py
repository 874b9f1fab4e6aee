"""One file for each method: its settings, views, heads and loss."""

from selftaught.method.autoencoder import VAE, Autoencoder
from selftaught.method.barlow_twins import BarlowTwins
from selftaught.method.base import Job, Method, Settings
from selftaught.method.byol import BYOL
from selftaught.method.colorization import Colorization
from selftaught.method.deepcluster import DeepCluster
from selftaught.method.dino import DINO
from selftaught.method.distill import Distill
from selftaught.method.finetune import Finetune
from selftaught.method.frame_order import FrameOrder
from selftaught.method.gan import GAN
from selftaught.method.inpainting import Inpainting
from selftaught.method.instdisc import InstDisc
from selftaught.method.invaspread import InvaSpread
from selftaught.method.jigsaw import Jigsaw
from selftaught.method.mae import MAE
from selftaught.method.masked_lm import MaskedLM
from selftaught.method.moco import MoCoV1, MoCoV2
from selftaught.method.moco_v3 import MoCoV3
from selftaught.method.multiview import Multiview
from selftaught.method.optim import Optim
from selftaught.method.relative_position import RelativePosition
from selftaught.method.rotation import Rotation
from selftaught.method.simclr import SimCLR
from selftaught.method.simclr_v2 import SimCLRV2
from selftaught.method.simcse import SimCSE
from selftaught.method.simsiam import SimSiam
from selftaught.method.super_resolution import SuperResolution
from selftaught.method.swav import SwAV
from selftaught.method.synthetic import Synthetic
from selftaught.method.text import TextMethod
from selftaught.method.trainable import Group, Phase, Trainable
from selftaught.method.vicreg import VICReg

# Those that pretrain. Fine-tuning and distillation need labels or a teacher, and have commands of their own.
METHODS: dict[str, type[Method] | type[TextMethod]] = {
    method.name: method
    for method in (
        *(Multiview, InstDisc, InvaSpread, MoCoV1, MoCoV2, MoCoV3, SimCLR, SimCLRV2),
        *(BYOL, SwAV, SimSiam, DINO, BarlowTwins, VICReg, MAE),
        *(Rotation, Jigsaw, RelativePosition, Colorization, Inpainting, SuperResolution, DeepCluster, Synthetic),
        *(FrameOrder, Autoencoder, VAE, GAN, MaskedLM, SimCSE),
    )
}

__all__ = [
    "MAE",
    "METHODS",
    "Distill",
    "Finetune",
    "Group",
    "Job",
    "Method",
    "Multiview",
    "Optim",
    "Phase",
    "Settings",
    "SimCLR",
    "TextMethod",
    "Trainable",
]
