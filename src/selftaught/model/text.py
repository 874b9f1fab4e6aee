"""A Hugging Face encoder with its tokeniser, and its folder on disk. transformers is imported only here."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from selftaught.atomic import write_json
from selftaught.devices import pick_device, seeded, tuned
from selftaught.errors import Damaged, UserError, writing
from selftaught.extras import need_extra
from selftaught.migrations import upgrade_model
from selftaught.model.encoder_folder import FOLDER, weights_checksum
from selftaught.model.folder import FORMAT, read_record, saved_record
from selftaught.nets.backbones import undisturbed

Pooling = Literal["mean", "first"]
PREFIX = "text:"


class TextModel(nn.Module):
    """A text model is a Hugging Face encoder with its tokeniser.

    Called on tokens (B, length), where -1 is padding, it returns one vector for each sentence.
    """

    def __init__(self, name: str, net: Any, tokeniser: Any, pooling: Pooling) -> None:
        super().__init__()
        self.name, self.net, self.tokeniser, self.pooling = name, net, tokeniser, pooling
        self.paired: frozenset[str] = frozenset()  # hashes of the pairs that it was told are alike
        self.width: int = net.config.hidden_size
        self.longest = min(512, tokeniser.model_max_length, getattr(net.config, "max_position_embeddings", 512))

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        """Return the encoder's keyword arguments for tokens (B, length), where -1 is padding."""
        padded = tokens.masked_fill(tokens < 0, self.tokeniser.pad_token_id or 0)
        return {"input_ids": padded, "attention_mask": tokens >= 0}

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.net.base_model(**self.inputs(tokens))[0]  # (B, length, width)
        real = (tokens >= 0)[:, :, None]  # (B, length, 1)
        return states[:, 0] if self.pooling == "first" else (states * real).sum(1) / real.sum(1)

    def tokenise(self, sentences: Sequence[str], longest: int = 512) -> list[list[int]]:
        """Return each sentence's token numbers, cut to `longest` or to the most that the encoder reads."""
        return self.tokeniser(list(sentences), truncation=True, max_length=min(longest, self.longest))["input_ids"]

    def embed(self, sentences: Sequence[str] | str) -> np.ndarray:
        """Return the vectors (N, width). Sentences of about one length pass together, and one too long is cut."""
        sentences = [sentences] if isinstance(sentences, str) else sentences
        vectors = np.empty((len(sentences), self.width), np.float32)
        device = self.net.device
        order = np.argsort([len(sentence) for sentence in sentences], kind="stable")
        with tuned(device), undisturbed(self):
            for rows in (order[start : start + 64] for start in range(0, len(order), 64)):
                tokens = [torch.tensor(ids) for ids in self.tokenise([sentences[row] for row in rows])]
                vectors[rows] = self(nn.utils.rnn.pad_sequence(tokens, True, -1).to(device)).cpu()
        return vectors

    def write(self, folder: Path) -> None:
        """Write a folder that both transformers and sentence-transformers load."""
        with writing(folder):
            try:
                self.net.save_pretrained(folder)
                self.tokeniser.save_pretrained(folder)
            except Exception as error:  # both write through Rust, which does not raise OSError
                if code := re.search(r"os error (\d+)", str(error)):
                    raise OSError(int(code[1]), str(error)) from error
                raise
        kinds = {"Transformer": "", "Pooling": "1_Pooling"}
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(kinds.items())
        ]
        modes = {"pooling_mode_mean_tokens": self.pooling == "mean", "pooling_mode_cls_token": self.pooling != "mean"}
        write_json(folder / "modules.json", modules)
        write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": self.width} | modes)
        for path in folder.glob("*.safetensors"):
            shutil.copymode(folder / "modules.json", path)  # safetensors makes its files private


def save_text_model(model: TextModel, folder: Path) -> None:
    """Write `model` into a run folder, as `model.json` and the encoder's own folder."""
    (folder / "model.json").unlink(missing_ok=True)
    model.write(folder / FOLDER)
    record = {"name": model.name, "pooling": model.pooling, "predicts_tokens": model.net is not model.net.base_model}
    record |= {"paired": " ".join(sorted(model.paired)), "checksum": weights_checksum(folder)}
    write_json(folder / "model.json", {"format": FORMAT, "text": record})  # last: it marks the model as whole


def is_text(model: Any) -> bool:
    """Tell whether `model` is a text encoder, a run folder that holds one, or a name such as `text:NAME`."""
    if not isinstance(model, str | Path):
        return isinstance(model, TextModel)
    record = Path(model).expanduser() / "model.json"
    return str(model).startswith(PREFIX) or (record.is_file() and "text" in read_record(record, FORMAT))


def open_text_model(
    model: object, device: str | None, pooling: Pooling = "mean", predicts_tokens: bool | None = None
) -> TextModel:
    """Load a run's text encoder, or `text:NAME` from the Hugging Face hub or a folder.

    Only the latter takes `pooling`. With `predicts_tokens`, the encoder comes with its head for masked tokens.
    """
    if isinstance(model, TextModel):
        return model
    name = place = str(model).removeprefix(PREFIX)
    record: dict[str, Any] = {"paired": ""}
    if name == str(model):
        run = Path(name).expanduser()
        record = upgrade_model(saved_record(run))["text"]
        name, pooling, place = record["name"], record["pooling"], str(run / FOLDER)
        if record["checksum"] is not None and record["checksum"] != weights_checksum(run):
            raise Damaged(f"The weights in {place} have changed since they were written. Restore them from a copy.")
        predicts_tokens = record["predicts_tokens"] if predicts_tokens is None else predicts_tokens
    need_extra("text", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()  # it lists every weight of a head that goes unused
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForMaskedLM if predicts_tokens else transformers.AutoModel
    try:
        with seeded(0):
            net = kind.from_pretrained(
                place, use_safetensors=True, trust_remote_code=False, use_kernels=False, dtype=torch.float32
            )
        tokeniser = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # the hub's client raises errors of many kinds
        raise UserError(
            f"Could not load the text encoder {place} ({str(error).partition(chr(10))[0]}). "
            "Give a Hugging Face name or folder that has safetensors weights, such as distilbert-base-uncased."
        ) from error
    opened = TextModel(Path(name).name, net, tokeniser, pooling)
    opened.paired = frozenset(record["paired"].split())
    return opened.to(pick_device(device)).eval()
