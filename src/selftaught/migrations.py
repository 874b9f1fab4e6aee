"""Bringing the records of models that earlier releases saved up to today's format."""

from typing import Any


def upgrade_model(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record of a `model.json` or `task.json` with every key of today's format, leaving `record` as it is.

    A key that an earlier release did not write gets the value that describes what that release did.
    """
    if "text" in record:
        return record | {"text": {"checksum": None} | record["text"]}
    upgraded: dict[str, Any] = {"tile": None, "pretrained_by": None} | record
    upgraded["architecture"] = {"layer_norm": False} | record["architecture"]
    upgraded["preprocessing"] = {"edges": False} | record["preprocessing"]
    upgraded["preprocessing"]["pixels"] = {"bands": None} | record["preprocessing"]["pixels"]
    upgraded["head"] = [{"smooth": False} | layer for layer in record["head"]]
    return upgraded
