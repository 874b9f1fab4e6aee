"""Bringing the records of models and runs that earlier releases saved up to today's format."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def upgrade_model(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record of a `model.json` or `task.json` with every key of today's format, leaving `record` as it is.

    A key that an earlier release did not write gets the value that describes what that release did.
    """
    if "text" in record:
        return record | {"text": {"checksum": None} | record["text"]}
    upgraded: dict[str, Any] = {"tile": None, "pretrained_by": None, "adapter": None, "precision": "fp32"} | record
    upgraded.setdefault("readout", {"task": "classify", "names": record["classes"]} if record["classes"] else None)
    upgraded.setdefault("familiar", 0)
    architecture: dict[str, Any] = {"layer_norm": False, "timm_pooling": True, "arguments": {}, "licence": None}
    upgraded["architecture"] = architecture | record["architecture"]
    upgraded["preprocessing"] = {"edges": False, "shape": None} | record["preprocessing"]
    pixels = {"bands": None, "least": None, "most": None, "stretches": False, "units": None, "plain": True}
    upgraded["preprocessing"]["pixels"] = pixels | record["preprocessing"]["pixels"]
    upgraded["head"] = [{"smooth": False} | layer for layer in record["head"]]
    return upgraded


def upgrade_run(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Give the record of the `run.json` in `folder` every key of today's format, and return it."""
    if record.get("command") in ("fit", "finetune"):
        record["asked"].setdefault("task", "classify")
    if record.get("command") == "finetune":
        with suppress(OSError, ValueError, KeyError):  # up to 0.3.0, only the report had the verdict
            (record["result"] or {}).setdefault("verdict", json.loads((folder / "report.json").read_bytes())["verdict"])
    return record


def upgrade_report(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record of a `report.json` in today's format. In format 1, `task` held a network's pictures."""
    if record["format"] > 1:
        return record
    return {"pictures" if key == "task" else key: value for key, value in record.items()}
