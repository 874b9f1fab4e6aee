"""Learning from renders: predict their depth, normals and edges, while a critic pulls their features onto real ones."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftaught.data.batches import Batch, Images
from selftaught.data.renders import WithRenders, read_renders
from selftaught.losses.pixels import balanced_edges, normal_error, scale_invariant, taken_for
from selftaught.method import scaling
from selftaught.method.base import Job
from selftaught.method.optim import Optim
from selftaught.method.pretext.base import Adversarial, AdversarialSettings, Outputs
from selftaught.model import Model
from selftaught.nets.decoders import Decoder
from selftaught.views import Dice, Views, colour, unit_range
from selftaught.views.render import Scene, local_range, render


@dataclass(frozen=True)
class SyntheticSettings(AdversarialSettings):
    """These settings say where the rendered scenes come from."""

    renders: str | None = None  # a folder with image/, depth/, normal/ and optionally edge/; None draws simple shapes


class Synthetic(Adversarial):
    """This method learns geometry from rendered scenes, and adversarially aligns them with the real images."""

    name = "synthetic"
    summary = "Predict depth, normals and edges on renders, whose features a critic aligns with your images'."
    paper = "https://arxiv.org/abs/1711.09082"
    task = "its surface normals are off by {angle:.0f} degrees, where the mean direction is off by {trivial_angle:.0f}"
    settings: SyntheticSettings

    @classmethod
    def defaults(cls, job: Job) -> SyntheticSettings:
        optim = Optim("adamw", lr=1e-3, weight_decay=0.0, momentum=0.5)
        batch = scaling.batch_for(job, 64)
        return SyntheticSettings(Views(views=1, area=(0.6, 1.0)), optim, batch, adversarial=3.0, critic_rate=1.0)

    def __init__(self, model: Model, settings: SyntheticSettings) -> None:
        super().__init__(model, settings)
        shapes = model.map_shapes(self.sides[0])[-1:]
        self.decoder = Decoder(shapes, 1 + 3 + 1, self.sides[0])
        width = shapes[0][0]
        norm = nn.BatchNorm1d(width, affine=False)
        self.critic = nn.Sequential(norm, nn.Linear(width, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))

    def source(self, images: Images) -> Images:
        if not self.settings.renders:
            return images
        folder = Path(self.settings.renders).expanduser()
        return WithRenders(images, read_renders(folder, self.model.preprocessing.size))

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return real crops joined with renders, all grey lest colour tell them apart, and the renders' targets."""
        x, dice = self.crops(batch, dice)
        scene = self.crop_of(batch, dice) if "render" in batch else render(dice, x.shape[-1])
        grey = torch.cat([colour.luma(x), scene.image])
        return [grey.expand(-1, x.shape[1], -1, -1), scene.depth.clamp(min=1e-3).log(), scene.normals, scene.edges]

    def crop_of(self, batch: Batch, dice: Dice) -> Scene:
        """Crop the user's renders. They are never mirrored or turned, which would make their normals wrong."""
        upright = replace(self.settings.augment, flip=0.0, turns=False, rotation=0.0)
        layers = [colour.luma(unit_range(batch[name])) for name in ("render", "depth", "edge") if name in batch]
        layers[1] = layers[1].masked_fill(layers[1] == 0, 1)  # no surface: as far as can be
        stack = torch.cat([unit_range(batch["normal"]), *layers], dim=1)  # normal (3), image, depth, perhaps edge
        crop = upright.move(stack, batch["render_aspect"].repeat(upright.views), dice, upright.area, self.sides[0])
        image, depth = crop[:, 3:4], crop[:, 4:5]
        edges = crop[:, 5:] > 0.25 if "edge" in batch else local_range(depth) > 0.1 * depth
        return Scene(image, depth, 2 * crop[:, :3] - 1, edges.float())

    def discriminate(self, features: Tensor) -> Outputs:
        """Return logits for the real and the rendered half. The critic reads a map's mean, where faint cues add up."""
        return self.by_image(*self.critic(features.mean((2, 3))).chunk(2))

    def encode(self, views: list[Tensor]) -> Outputs:
        """Both kinds pass together: batch norm on each alone would align them only in training."""
        both, log_depth, normals, edges = views
        features = self.model.maps(both)[-1]
        predicted = self.decoder([features[len(edges) :]])  # the renders' half: (N, 5, side, side)
        depth_guess, normal_guess, edge_guess = predicted.split([1, 3, 1], dim=1)
        losses = balanced_edges(edge_guess, edges) + 5 * scale_invariant(depth_guess, log_depth)
        return *self.by_image(losses + 10 * normal_error(normal_guess, normals)), *self.discriminate(features)

    def loss(self, outputs: Outputs, batch: Batch, progress: Tensor) -> Tensor:
        losses, real, rendered = outputs
        return losses.mean() + self.settings.adversarial * (taken_for(True, rendered) + taken_for(False, real)).mean()

    def critic_logits(self, views: list[Tensor]) -> Outputs:
        with torch.no_grad():
            features = self.model.maps(views[0])[-1]
        return self.discriminate(features)

    def predict(self, x: Tensor) -> Tensor:
        """Return (N, 5, side, side): the log depth, the normal's three components, and the edge logit."""
        return self.decoder(self.model.maps(x)[-1:])

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        both, _, normals, _ = views
        _, rendered = both.chunk(2)

        def angle(predicted: Tensor) -> Tensor:
            return F.cosine_similarity(predicted, normals).clamp(-1, 1).acos().rad2deg().mean()

        return {"angle": angle(self.predict(rendered)[:, 1:4]), "trivial_angle": angle(normals.mean(0, keepdim=True))}

    def pictures(self, views: list[Tensor]) -> dict[str, Tensor]:
        real, rendered = views[0].chunk(2)
        on_real, guess = self.predict(views[0]).chunk(2)
        depth = guess[:, :1] - guess[:, :1].mean((2, 3), keepdim=True)
        return {
            "render": rendered,
            "depth": (-3 * depth).sigmoid(),
            "normals": (1 - F.normalize(guess[:, 1:4])) / 2,
            "edges": guess[:, 4:].sigmoid(),
            "yours": real,
            "its normals": (1 - F.normalize(on_real[:, 1:4])) / 2,
        }
