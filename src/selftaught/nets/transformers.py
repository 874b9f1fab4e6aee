"""Working on a timm vision transformer's patches: fixed positions, a pass over some patches, and a decoder."""

from typing import Any

import torch
from torch import Tensor, nn

from selftaught.errors import require
from selftaught.nets.backbones import MINI_VIT, is_vit, patch_size


def to_patches(x: Tensor, patch: int) -> Tensor:
    """Cut images (B, C, H, W) into (B, patches, C * patch^2), row by row."""
    return x.unflatten(3, (-1, patch)).unflatten(2, (-1, patch)).permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def from_patches(patches: Tensor, patch: int) -> Tensor:
    """Join patches (B, patches, C * patch^2) into square images, as the inverse of `to_patches`."""
    count, grid = len(patches), round(patches.shape[1] ** 0.5)
    x = patches.reshape(count, grid, grid, -1, patch, patch).permute(0, 3, 1, 4, 2, 5)
    return x.reshape(count, -1, grid * patch, grid * patch)


def take(tokens: Tensor, places: Tensor) -> Tensor:
    """Return (B, n, D): each image's tokens at its `places` (B, n)."""
    return tokens.gather(1, places[:, :, None].expand(-1, -1, tokens.shape[2]))


def sincos(grid: int, width: int) -> Tensor:
    """Return position embeddings (grid^2, width): sines and cosines of each patch's column, then of its row.

    timm's `build_sincos2d_pos_embed` rounds differently, which would change the weights of seeded runs.
    """
    angles = torch.arange(grid)[:, None] * 10_000 ** -(torch.arange(width // 4) / (width // 4))
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([waves.repeat(grid, 1), waves.repeat_interleave(grid, 0)], dim=1)


@torch.no_grad()
def fix_positions(vit: Any) -> nn.Parameter:
    """Make the position embeddings sines and cosines, and return them. The patch projection is scaled to match."""
    grid = vit.patch_embed.grid_size[0]
    positions = vit.pos_embed
    positions.zero_()[0, -(grid**2) :] = sincos(grid, positions.shape[2])
    projection = vit.patch_embed.proj.weight
    projection.copy_(nn.init.xavier_uniform_(torch.empty(projection.flatten(1).shape)).view(projection.shape))
    return positions


def patch_grid(backbone: str, side: int, method: str) -> int:
    """Return how many patches span a view of `side` pixels, or refuse a backbone whose patches cannot be hidden."""
    require(is_vit(backbone), f"{method} needs a vision transformer, such as {MINI_VIT}. Leave --backbone out.")
    patch = patch_size(backbone)
    require(patch > 1, f"{method} needs a transformer whose name gives the size of its patches. Change --backbone.")
    require(side >= 2 * patch, f"{method} needs several patches of {patch} px. Raise --size.")
    return side // patch


def token_width(vit: Any) -> int:
    """Return the width of the transformer's tokens, which its features need not have."""
    return vit.embed_dim


def encode_visible(vit: Any, x: Tensor, visible: Tensor) -> Tensor:
    """Encode the class tokens and the patches at `visible` (B, n), without the other patches."""
    return _encode(vit, vit.patch_embed(x), visible)


def encode_masked(
    vit: Any, x: Tensor, mask: Tensor | None = None, token: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the features (B, D) and patch tokens (B, n, D), with `token` in place of the patches in `mask` (B, n)."""
    patches = vit.patch_embed(x)  # (B, rows, columns, D), or already flat
    if mask is not None and token is not None:
        patches = torch.where(mask.view(*patches.shape[:-1], 1), token, patches)
    tokens = _encode(vit, patches)
    return vit.forward_head(tokens), tokens[:, vit.num_prefix_tokens :]


def _encode(vit: Any, patches: Tensor, visible: Tensor | None = None) -> Tensor:
    """Take embedded patches through the blocks. An Eva also has rotary positions, which each block applies."""
    placed = vit._pos_embed(patches)
    tokens, rope = placed if isinstance(placed, tuple) else (placed, None)  # (B, prefix + patches, D)
    if visible is not None:
        prefix = vit.num_prefix_tokens
        tokens = torch.cat([tokens[:, :prefix], take(tokens[:, prefix:], visible)], dim=1)  # (B, prefix + n, D)
    tokens = vit.norm_pre(tokens)
    for number, block in enumerate(vit.blocks):
        if rope is None:
            tokens = block(tokens)
            continue
        angles = rope[number] if getattr(vit, "rope_mixed", False) else rope[None]  # (heads or 1, patches, width)
        tokens = block(tokens, rope=angles if visible is None else angles[:, visible].transpose(0, 1))
    return vit.norm(tokens)


class PatchDecoder(nn.Module):
    """MAE's decoder is a light transformer that predicts hidden patches from the encoded visible ones."""

    positions: Tensor

    def __init__(self, inputs: int, width: int, depth: int, grid: int, outputs: int) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = nn.Sequential(*(Block(width, width // 32, qkv_bias=True) for _ in range(depth)))
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))
        self.register_buffer("positions", sincos(grid, width), persistent=False)

    def forward(self, encoded: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """Predict the `hidden` patches. Attention ignores order, so no token needs to be put back in its place."""
        shown = visible.shape[1]
        tokens = self.embed(encoded)  # (B, prefix + shown, width)
        prefix, patches = tokens[:, :-shown], tokens[:, -shown:]
        tokens = torch.cat([prefix, patches + self.positions[visible], self.mask_token + self.positions[hidden]], dim=1)
        return self.last(self.blocks(tokens)[:, -hidden.shape[1] :])
