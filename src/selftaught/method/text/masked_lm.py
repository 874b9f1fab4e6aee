"""BERT's masked tokens: hide 15% of a sentence, and predict what was there."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from selftaught.data.batches import Batch
from selftaught.data.sentences import Text
from selftaught.errors import require
from selftaught.losses.vectors import widen
from selftaught.method.limits import Between
from selftaught.method.optim import Optim
from selftaught.method.text.base import TextMethod, TextSettings
from selftaught.model import TextModel
from selftaught.nets.transformers import take
from selftaught.views import Dice


@dataclass(frozen=True)
class MaskedLMSettings(TextSettings):
    """These settings give the share of a sentence's tokens that are predicted."""

    mask_ratio: Annotated[float, Between(0.01, 0.99)] = 0.15


class MaskedLM(TextMethod):
    """Masked language modelling hides some of a sentence's tokens, and predicts them from the rest."""

    name = "masked-lm"
    summary = "BERT's masked tokens, on a text file: adapt a Hugging Face encoder to your words."
    paper = "https://arxiv.org/abs/1810.04805"
    task = "its loss on masked tokens is {loss:.3f}, and was {loss_before:.3f}"
    epochs = 3
    predicts_tokens = True
    settings: MaskedLMSettings
    special: Tensor

    @classmethod
    def defaults(cls, batch_size: int | None, rows: int) -> MaskedLMSettings:
        optim = Optim("adamw", lr=5e-5, weight_decay=0.01, warmup=0.1, schedule="linear", clip=1.0)
        return MaskedLMSettings(optim, min(rows, batch_size or 32), tokens=128)

    @classmethod
    def rows_of(cls, text: Text) -> Text:
        return Text([(sentence,) for sentence in text.sentences])

    def __init__(self, model: TextModel, settings: MaskedLMSettings) -> None:
        super().__init__(model, settings)
        require(model.tokeniser.mask_token_id is not None, f"{model.name} has no mask token. Choose a BERT-like model.")
        self.register_buffer("special", torch.tensor([-1, *model.tokeniser.all_special_ids]), persistent=False)

    def views(self, batch: Batch, dice: Dice) -> list[Tensor]:
        """Return the corrupted tokens, the chosen places, and the true tokens there (-1 pads a short sentence)."""
        ratio = self.settings.mask_ratio
        tokens = batch["tokens"][:, 0]  # (batch, length)
        words = ~torch.isin(tokens, self.special)
        most = int(ratio * tokens.shape[1]) + 1
        places = (dice.uniform(tokens.shape[1]) + ~words).argsort(dim=1, stable=True)[:, :most]  # words sort first
        count = (ratio * words.sum(1) + 0.5).floor().clamp(min=1)
        chosen = (torch.arange(most, device=tokens.device) < count[:, None]) & words.gather(1, places)
        truth = tokens.gather(1, places)  # (batch, most)

        # Of those, 80% become the mask, 10% a random token, and 10% stay.
        fate = dice.uniform(most)
        shown = torch.where(fate < 0.9, dice.bits(most) % len(self.model.tokeniser), truth)
        shown = torch.where(chosen, shown.masked_fill(fate < 0.8, self.model.tokeniser.mask_token_id), truth)
        return [tokens.scatter(1, places, shown), places, truth.masked_fill(~chosen, -1)]

    def predict(self, tokens: Tensor, places: Tensor) -> Tensor:
        """Return logits at `places` alone. At every token, the head would cost half as much as the encoder."""

        def narrow(module: Any, inputs: Any, output: Any) -> None:
            output.last_hidden_state = take(output.last_hidden_state, places)

        with self.model.net.base_model.register_forward_hook(narrow):
            return self.model.net(**self.model.inputs(tokens)).logits

    def encode(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each sentence's summed loss, and its number of chosen tokens."""
        tokens, places, truth = views
        logits = widen(self.predict(tokens, places)).flatten(0, 1)
        losses = F.cross_entropy(logits, truth.flatten(), ignore_index=-1, reduction="none")
        return losses.view(1, *truth.shape).sum(2), (truth >= 0).sum(1)[None]

    def loss(self, outputs: tuple[Tensor, Tensor], batch: Batch, progress: Tensor) -> Tensor:
        return outputs[0].sum() / outputs[1].sum().clamp(min=1)

    def scores(self, views: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.loss(self.encode(views), batch, torch.ones(()))}

    def examples(self, views: list[Tensor]) -> list[tuple[str, str]]:
        tokens, places, truth = views
        decode = self.model.tokeniser.decode
        guesses = torch.where(truth >= 0, self.predict(tokens, places).argmax(2), tokens.gather(1, places))
        pairs = zip(tokens, tokens.scatter(1, places, guesses), strict=True)
        return [
            (decode(shown[shown >= 0][1:-1]), decode(guess[guess >= 0], skip_special_tokens=True))
            for shown, guess in pairs
        ]
