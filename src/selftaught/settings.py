"""Settings are nested frozen dataclasses whose leaves have unique names, so users see one flat list."""

import dataclasses
import json
import math
import tomllib
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from selftaught.errors import UserError, require, unknown

T = TypeVar("T")
MAX_CONFIG_BYTES = 1_000_000
MEANT = {"learning_rate": "lr", "wd": "weight_decay"}  # too unlike for a search by spelling
Overrides = Mapping[str, Any] | Sequence[str]  # a lone KEY=VALUE will do too


def flatten(settings: Any) -> dict[str, Any]:
    """Return the leaves of nested settings by name."""
    leaves: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        leaves |= flatten(value) if dataclasses.is_dataclass(value) else {field.name: value}
    return leaves


def override(settings: T, values: Mapping[str, Any]) -> T:
    """Return a copy of `settings` with `values`, which may be text, in place of its leaves."""
    known = flatten(settings)
    for key in values:
        if key not in known:
            require(key not in MEANT, f"Unknown setting {key!r}. Did you mean {MEANT.get(key)!r}?")
            raise unknown("setting", key, known)
    return _replace(settings, values)


def read_overrides(config: str | Path | None, overrides: Overrides | None) -> dict[str, Any]:
    """Join a TOML or JSON file with a mapping or KEY=VALUE texts, which win."""
    values = _read_config(Path(config).expanduser()) if config else {}
    if isinstance(overrides, Mapping):
        values |= overrides
    else:
        for text in [overrides] if isinstance(overrides, str) else overrides or ():
            key, equals, value = text.partition("=")
            require(equals, f"--set takes KEY=VALUE, such as lr=0.02, but got {text!r}.")
            values[key.strip()] = value.strip()
    return {key.strip().lower().replace("-", "_"): value for key, value in values.items()}


def within(settings: Any, low: float, high: float, *names: str) -> None:
    """Refuse settings, or members of a pair, that lie outside low..high. None passes."""
    span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    for name in names:
        value = getattr(settings, name)
        members = value if isinstance(value, tuple) else (value,)
        require(
            all(member is None or low <= member <= high for member in members),
            f"{name} must be {span}, but is {value}.",
        )


def convert(name: str, value: Any, kind: Any) -> Any:
    """Convert a setting's value, which may be text, to the annotated type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    text = str(value).strip().lower()
    if origin in (types.UnionType, typing.Union):  # only `X | None` occurs
        return None if text in ("none", "auto") else convert(name, value, arguments[0])
    if origin is Literal:
        if text not in arguments:
            raise unknown(name, str(value), arguments)
        return text
    if origin is tuple:
        parts = value if isinstance(value, list | tuple) else text.strip("()[]").split(",")
        require(len(parts) == len(arguments), f"{name} takes {len(arguments)} numbers with a comma between: {value!r}.")
        return tuple(convert(name, part, member) for part, member in zip(parts, arguments, strict=True))
    if kind is bool:
        require(text in ("true", "false", "1", "0"), f"{name} takes true or false, but got {value!r}.")
        return text in ("true", "1")
    try:
        if kind is int and not text.isdecimal() and float(text).is_integer():  # as 1e3 or 1000.0
            return int(float(text))
        return kind(str(value))
    except ValueError:
        raise UserError(f"{name} takes a {'whole ' if kind is int else ''}number, but got {value!r}.") from None


def _replace(settings: Any, values: Mapping[str, Any]) -> Any:
    changes = {}
    for name, kind in typing.get_type_hints(type(settings)).items():
        if dataclasses.is_dataclass(getattr(settings, name)):
            changes[name] = _replace(getattr(settings, name), values)
        elif name in values:
            changes[name] = convert(name, values[name], kind)
    return dataclasses.replace(settings, **changes)


def _read_config(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"The config file {path} does not exist.")
    require(path.stat().st_size <= MAX_CONFIG_BYTES, f"{path} has over 1 MB, so it is no config file. Check --config.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}. Write UTF-8 TOML, such as lr = 0.02, or JSON.") from None
    require(isinstance(values, dict), f"{path} must hold one object of settings and their values.")
    tables = {key: table for key, table in values.items() if isinstance(table, dict)}  # TOML nests finetune.lr
    nested = {f"{key}.{name}": value for key, table in tables.items() for name, value in table.items()}
    return {key: value for key, value in values.items() if key not in tables} | nested
