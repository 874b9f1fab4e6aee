"""Methods in lightly, put together from its parts as its manual does, with a loader worker on every core.

Run as a script, it times one with the settings that own_steps.py printed.
"""

import copy
import json
import sys
import time

import joblib
import timing  # noqa: F401 - before lightly, which would call home
import timm
import torch
import torchvision
from lightly import loss as losses
from lightly import transforms
from lightly.data import LightlyDataset
from lightly.data.ijepa_collate import IJEPAMaskCollator
from lightly.loss import NegativeCosineSimilarity, NTXentLoss
from lightly.models import modules, utils
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from selftaught.nets.backbones import MINI_VIT, MINI_VIT_SHAPE, timm_name
from selftaught.nets.small import SMALL

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def backbone_for(name, size):
    if name in SMALL:
        return SMALL[name](3)
    net = torchvision.models.get_model(name)
    net.fc = nn.Identity()
    if size <= 64:
        net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return net


class Siamese(nn.Module):
    def __init__(self, s):
        super().__init__()
        self.backbone = backbone_for(s["backbone"], s["size"])
        width = self.backbone(torch.zeros(2, 3, s["size"], s["size"])).shape[1]
        self.widths = width, s["hidden_width"] or width, s["output_width"]
        self.net = nn.Sequential(self.backbone, self.Head(*self.widths))

    def with_teacher(self, s):
        self.teacher, self.momentum = copy.deepcopy(self.net).requires_grad_(False), s["teacher_momentum"]


class SimCLR(Siamese):
    Head = modules.SimCLRProjectionHead

    def __init__(self, s):
        super().__init__(s)
        self.criterion = NTXentLoss(s["temperature"])

    def forward(self, a, b):
        return self.criterion(self.net(a), self.net(b))


class MoCo(Siamese):
    Head = modules.MoCoProjectionHead

    def __init__(self, s):
        super().__init__(s)
        self.with_teacher(s)
        self.criterion = NTXentLoss(s["temperature"], (s["negatives"], s["output_width"]))

    def forward(self, a, b):
        utils.update_momentum(self.net, self.teacher, self.momentum)
        return self.criterion(self.net(a), self.teacher(b))


class BYOL(Siamese):
    Head = modules.BYOLProjectionHead

    def __init__(self, s):
        super().__init__(s)
        self.with_teacher(s)
        self.predictor = modules.BYOLPredictionHead(self.widths[2], *self.widths[1:])

    def forward(self, a, b):
        utils.update_momentum(self.net, self.teacher, self.momentum)
        pairs = ((a, b), (b, a))
        return sum(NegativeCosineSimilarity()(self.predictor(self.net(x)), self.teacher(y)) for x, y in pairs)


class SimSiam(Siamese):
    Head = modules.SimSiamProjectionHead

    def __init__(self, s):
        super().__init__(s)
        self.predictor = modules.SimSiamPredictionHead(self.widths[2], self.widths[2] // 4, self.widths[2])

    def forward(self, a, b):
        a, b = self.net(a), self.net(b)
        return sum(NegativeCosineSimilarity()(self.predictor(x), y.detach()) for x, y in ((a, b), (b, a)))


class NNCLR(Siamese):
    Head = modules.NNCLRProjectionHead

    def __init__(self, s):
        super().__init__(s)
        _, hidden, width = self.widths
        self.predictor = modules.NNCLRPredictionHead(width, 2 * hidden, width)
        self.bank, self.criterion = modules.NNMemoryBankModule((s["queue"], width)), NTXentLoss(s["temperature"])

    def forward(self, a, b):
        a, b = self.net(a), self.net(b)
        near_a, near_b = self.bank(a.detach(), update=False), self.bank(b.detach(), update=True)
        return (self.criterion(near_a, self.predictor(b)) + self.criterion(near_b, self.predictor(a))) / 2


class LeJEPA(Siamese):
    Head = modules.LeJEPAProjectionHead

    def __init__(self, s):
        super().__init__(s)
        self.criterion = losses.LeJEPALoss(s["sigreg_share"], sigreg_num_vectors=s["directions"])

    def forward(self, a, b):
        z = torch.stack([self.net(a), self.net(b)])
        return self.criterion(global_proj=z[:1], local_proj=z[1:])  # it must have a local view


class DenseCL(Siamese):
    Head = modules.DenseCLProjectionHead

    def __init__(self, s):
        super().__init__(s)
        layers = list(self.backbone.children())
        trunk = nn.Sequential(*layers[: -1 if s["backbone"] in SMALL else -2])  # up to the last map
        self.net = nn.ModuleList([trunk, self.net[1], self.Head(*self.widths)])
        self.with_teacher(s)
        self.criteria = nn.ModuleList(NTXentLoss(s["temperature"], (s["negatives"], self.widths[2])) for _ in range(2))

    def forward(self, a, b):
        def project(net, x):
            trunk, head, dense_head = net
            cells = trunk(x).flatten(2).mT
            return cells, head(cells.mean(1)), dense_head(cells)

        utils.update_momentum(self.net, self.teacher, self.momentum)
        (cells, query, dense), (key_cells, key, dense_keys) = project(self.net, a), project(self.teacher, b)
        partners = utils.select_most_similar(cells, key_cells, dense_keys)
        return (self.criteria[0](query, key) + self.criteria[1](dense.flatten(0, 1), partners.flatten(0, 1))) / 2


def vit_for(s):
    shape = MINI_VIT_SHAPE if s["backbone"] == MINI_VIT else {}
    return timm.create_model(timm_name(s["backbone"]), img_size=s["size"], num_classes=0, **shape)


class IBOT(nn.Module):
    def __init__(self, s):
        super().__init__()
        vit = vit_for(s)
        widths = vit.embed_dim, s["hidden_width"], s["output_width"], s["prototypes"]
        encoder = modules.MaskedVisionTransformerTIMM(vit)
        self.net, self.teacher = (  # its head cannot be copied
            nn.ModuleList([copy.deepcopy(encoder), modules.DINOProjectionHead(*widths, batch_norm=s["head_norm"])])
            for _ in range(2)
        )
        self.teacher.requires_grad_(False)
        self.momentum = s["teacher_momentum"]
        self.whole, self.patches = losses.DINOLoss(s["prototypes"]), losses.IBOTPatchLoss(s["prototypes"])
        self.grid, self.koleo = vit.patch_embed.grid_size, s.get("koleo")  # lightly's DINOv2 has no Sinkhorn

    def forward(self, a, b):
        def project(net, hidden):
            encoder, head = net
            tokens = encoder.encode(x, mask=hidden)
            return tokens[:, 0].chunk(2), head(tokens[:, 0]).chunk(2), head(tokens[mask])

        utils.update_momentum(self.net, self.teacher, self.momentum)
        x = torch.cat([a, b])
        blocks = utils.random_block_mask((len(x), *self.grid), device=x.device)
        mask = nn.functional.pad(blocks.flatten(1), (1, 0))  # the class token is never hidden
        (_, targets, patch_targets), (features, z, patch_z) = project(self.teacher, None), project(self.net, mask)
        loss = self.whole(targets, z) + self.patches(patch_targets, patch_z, blocks)
        return loss + self.koleo * sum(map(losses.KoLeoLoss(), features)) if self.koleo else loss


class IJEPA(nn.Module):
    def __init__(self, s):
        super().__init__()
        vit, width = vit_for(s), s["predictor_width"]
        self.net = modules.MaskedVisionTransformerTIMM(vit)
        self.teacher, self.momentum = copy.deepcopy(self.net).requires_grad_(False), s["teacher_momentum"]
        shape = vit.patch_embed.num_patches, s["predictor_depth"], vit.embed_dim, width, width // 32
        self.predictor = modules.IJEPAPredictorTIMM(*shape)
        blocks = {"enc_mask_scale": (0.85, 1), "pred_mask_scale": (0.15, 0.2), "aspect_ratio": (0.75, 1.5), "npred": 4}
        self.masks = IJEPAMaskCollator(s["size"], vit.patch_embed.patch_size[0], **blocks)

    def forward(self, x):
        utils.update_momentum(self.net, self.teacher, self.momentum)
        _, context, targets = self.masks([0] * len(x))
        context, targets = ([places.to(x.device) for places in masks] for masks in (context, targets))
        tokens = self.teacher.encode(x)[:, 1:]
        truth = utils.apply_masks(nn.functional.layer_norm(tokens, tokens.shape[2:]), targets)
        encoded = self.net.encode(x, idx_keep=context[0] + 1)  # past the class token
        return nn.functional.smooth_l1_loss(self.predictor(encoded, context, targets), truth)


class MAE(nn.Module):
    def __init__(self, s):
        super().__init__()
        vit = vit_for(s)
        self.encoder, self.patch = modules.MaskedVisionTransformerTIMM(vit), vit.patch_embed.patch_size[0]
        shape = vit.embed_dim, s["decoder_width"], s["decoder_depth"], s["decoder_width"] // 32
        self.decoder = modules.MAEDecoderTIMM(vit.patch_embed.num_patches, self.patch, 3, *shape)

    def forward(self, x):
        shape = len(x), self.encoder.sequence_length
        shown, hidden = utils.random_token_mask(shape, 0.75, device=x.device)
        encoded = self.decoder.embed(self.encoder.encode(x, idx_keep=shown))
        blank = utils.repeat_token(self.decoder.mask_token, shape)
        decoded = self.decoder.decode(utils.set_at_index(blank, shown, encoded.type_as(blank)))
        truth = utils.normalize_mean_var(utils.get_at_index(utils.patchify(x, self.patch), hidden - 1))
        return nn.functional.mse_loss(self.decoder.predict(utils.get_at_index(decoded, hidden)), truth)


METHODS = {"simclr": SimCLR, "moco-v2": MoCo, "byol": BYOL, "simsiam": SimSiam, "mae": MAE}
METHODS |= {"nnclr": NNCLR, "densecl": DenseCL, "lejepa": LeJEPA, "ibot": IBOT, "dinov2": IBOT, "i-jepa": IJEPA}


def transform_for(s):
    if s["method"] in ("mae", "i-jepa"):  # a plain crop
        return transforms.MAETransform(s["size"], s["area"][0])
    same = {"input_size": s["size"], "min_scale": s["area"][0], "cj_bright": s["brightness"], "cj_hue": s["hue"]}
    same |= {"cj_contrast": s["contrast"], "cj_sat": s["saturation"]}
    if not s.get("lopsided"):
        return transforms.SimCLRTransform(**same, gaussian_blur=s["blur"])
    same |= {} if s["blur"] else {"gaussian_blur": 0.0}
    return transforms.BYOLTransform(transforms.BYOLView1Transform(**same), transforms.BYOLView2Transform(**same))


def batches(s):
    """One endless epoch spares it the restart of its workers."""
    dataset = LightlyDataset(s["images"], transform=transform_for(s))
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)
    loader = torch.utils.data.DataLoader(
        dataset, s["batch_size"], sampler=sampler, num_workers=joblib.cpu_count(), pin_memory=DEVICE == "cuda"
    )
    return ([view.to(DEVICE, non_blocking=True) for view in views] for views, _, _ in loader)


def trainer(s, layout=torch.contiguous_format):
    """The model, its optimiser, and a function that takes a step on some views."""
    torch.backends.cudnn.benchmark = True
    model = METHODS[s["method"]](s).to(DEVICE, memory_format=layout)
    if s.get("optimizer") == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.06, momentum=0.9, weight_decay=5e-4)

    def step(views):
        with torch.autocast(
            DEVICE, torch.float16 if s["precision"] == "fp16" else torch.bfloat16, s["precision"] != "fp32"
        ):
            loss = model(*(view.contiguous(memory_format=layout) for view in views))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return model, optimizer, step


def main(s):
    _, _, step = trainer(s, torch.channels_last if s["channels_last"] else torch.contiguous_format)
    views = batches(s)
    with FlopCounterMode(display=False) as counter:
        step(next(views))
    for _ in range(2 * joblib.cpu_count() if DEVICE == "cuda" else 0):  # drain what the workers fetched ahead
        step(next(views)).item()
    began = time.perf_counter()
    for _ in range(s["steps"]):
        loss = step(next(views))
    loss.item()
    rate = s["steps"] * s["batch_size"] / (time.perf_counter() - began)
    print(json.dumps({"images_per_second": rate, "flops": counter.get_total_flops() / s["batch_size"]}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
