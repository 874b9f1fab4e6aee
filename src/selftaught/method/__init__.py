"""One file for each method: its settings, views, heads and loss."""

from selftaught.method.base import Job, Method, Settings
from selftaught.method.contrastive.densecl import DenseCL
from selftaught.method.contrastive.instdisc import InstDisc
from selftaught.method.contrastive.invaspread import InvaSpread
from selftaught.method.contrastive.moco import MoCoV1, MoCoV2
from selftaught.method.contrastive.moco_v3 import MoCoV3
from selftaught.method.contrastive.multiview import Multiview
from selftaught.method.contrastive.nnclr import NNCLR
from selftaught.method.contrastive.simclr import SimCLR
from selftaught.method.contrastive.simclr_v2 import SimCLRV2
from selftaught.method.generative.autoencoder import VAE, Autoencoder
from selftaught.method.generative.colorization import Colorization
from selftaught.method.generative.gan import GAN
from selftaught.method.generative.inpainting import Inpainting
from selftaught.method.generative.mae import MAE
from selftaught.method.generative.super_resolution import SuperResolution
from selftaught.method.optim import Optim
from selftaught.method.pretext.deepcluster import DeepCluster
from selftaught.method.pretext.frame_order import FrameOrder
from selftaught.method.pretext.jigsaw import Jigsaw
from selftaught.method.pretext.relative_position import RelativePosition
from selftaught.method.pretext.rotation import Rotation
from selftaught.method.pretext.synthetic import Synthetic
from selftaught.method.siamese.barlow_twins import BarlowTwins
from selftaught.method.siamese.byol import BYOL
from selftaught.method.siamese.dino import DINO
from selftaught.method.siamese.dinov2 import DINOv2
from selftaught.method.siamese.i_jepa import IJEPA
from selftaught.method.siamese.ibot import IBOT
from selftaught.method.siamese.lejepa import LeJEPA
from selftaught.method.siamese.simsiam import SimSiam
from selftaught.method.siamese.swav import SwAV
from selftaught.method.siamese.vicreg import VICReg
from selftaught.method.supervised.distill import Distill
from selftaught.method.supervised.finetune import Finetune
from selftaught.method.text.base import TextMethod
from selftaught.method.text.masked_lm import MaskedLM
from selftaught.method.text.simcse import SimCSE
from selftaught.method.trainable import Group, Phase, Trainable

# Those that pretrain. Fine-tuning and distillation need labels or a teacher, and have commands of their own.
METHODS: dict[str, type[Method] | type[TextMethod]] = {
    method.name: method
    for method in (
        *(Multiview, InstDisc, InvaSpread, MoCoV1, MoCoV2, MoCoV3, SimCLR, SimCLRV2, NNCLR, DenseCL),
        *(BYOL, SwAV, SimSiam, DINO, BarlowTwins, VICReg, IBOT, DINOv2, IJEPA, LeJEPA, MAE),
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
