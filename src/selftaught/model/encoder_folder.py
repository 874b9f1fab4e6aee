"""A text encoder's folder may come from anyone, and transformers follows what it finds there."""

import json
from pathlib import Path
from typing import Any

from selftaught.atomic import file_hash
from selftaught.errors import Damaged, require

FOLDER = "encoder"  # within a run; transformers loads it
KEYS = {"name": str, "pooling": str, "predicts_tokens": bool, "paired": str}
NEEDED = ("config.json", "model.safetensors", "tokenizer_config.json")
# Settings that name kernels to download and run, or other files to read.
LEADS_AWAY = {
    *("attn_implementation", "experts_implementation", "quantization_config"),
    *("attn_implementation_internal", "experts_implementation_internal"),
    *("transformers_weights", "configuration_files", "fast_tokenizer_files", "gguf_file"),
}


def require_self_contained(run: Path, record: Any) -> None:
    """Refuse a run's text encoder if files are missing, or if loading it could reach outside its folder.

    `record` is what `model.json` says of the encoder.
    """
    if not (isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in KEYS.items())):
        raise Damaged(f"{run / 'model.json'} is damaged. Restore it from a copy.")
    folder = run / FOLDER
    for name in NEEDED:  # a folder that is missing would be taken for a name on the hub
        require((folder / name).is_file(), f"{folder / name} is missing. Copy the whole run folder.")
    advice = "which could load code or files from elsewhere. Remove it."
    require(not (folder / "adapter_config.json").exists(), f"{folder} has an adapter_config.json, {advice}")
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        found = [key for key in _keys_set_in(path) if key.lstrip("_") in LEADS_AWAY]
        require(not found, f"{path} sets {', '.join(found)}, {advice}")


def weights_checksum(run: Path) -> str:
    """Return a short hash of the weights of a run's text encoder."""
    return file_hash(run / FOLDER / "model.safetensors")[:16]


def _keys_set_in(path: Path) -> list[str]:
    """List the keys that a JSON file sets, at any depth, except those that choose one of PyTorch's own kernels."""
    keys: list[str] = []

    def note(part: dict[str, Any]) -> dict[str, Any]:
        keys.extend(key for key, value in part.items() if value and value not in ("eager", "sdpa"))
        return part

    try:
        json.loads(path.read_bytes(), object_hook=note)
    except ValueError as error:
        raise Damaged(f"{path} is damaged. Restore it from a copy.") from error
    return keys
