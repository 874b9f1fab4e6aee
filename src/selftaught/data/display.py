"""This module shows answers and results as tables in a notebook. Their names and labels stay text."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from numbers import Integral, Real
from typing import Any

from selftaught.errors import UserError

ROWS, COLUMNS = 12, 14  # that a table shows, at most
TABLE = '<table class="tex2jax_ignore mathjax_ignore">'  # or a notebook would read $ in a name as mathematics


class Tabular:
    """This mixin makes a table of answers that have `columns`. Iterating gives each image's row as a dict."""

    def columns(self) -> Mapping[str, Sequence]:
        """Return the answers by column, each with one value for each image."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns = self.columns()
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    def __len__(self) -> int:
        return len(self.files)  # type: ignore[attr-defined]

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each image, in the order in which they were given."""
        try:
            import pandas
        except ImportError:
            raise UserError("to_pandas needs pandas. Install it with: pip install pandas") from None
        return pandas.DataFrame(self.columns())

    def _repr_html_(self) -> str:
        return _table(self.columns())


def result_html(result: Any) -> str:
    """Return a command's result as a table of its fields, without those that are empty."""
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    rows = (
        f'<tr><th>{name}</th><td style="text-align: left">{_value(value)}</td></tr>'
        for name, value in fields.items()
        if value not in (None, "", [], {})
    )
    return f"{TABLE}{''.join(rows)}</table>"


def _value(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        return result_html(value)
    if isinstance(value, list) and dataclasses.is_dataclass(value[0]):
        return _table({name: [getattr(row, name) for row in value] for name in vars(value[0])})
    return _text(value)


def _table(columns: Mapping[str, Sequence]) -> str:
    names = list(columns)[:COLUMNS]
    count = len(columns[names[0]])
    head = "".join(f"<th>{_text(name)}</th>" for name in names)
    rows = ("".join(f"<td>{_text(columns[name][row])}</td>" for name in names) for row in range(min(count, ROWS)))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    cut = count > ROWS or len(columns) > COLUMNS
    size = f"<p>The first of {count:,} rows and {len(columns):,} columns.</p>" if cut else ""
    return f"{TABLE}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{size}"


def _text(value: Any) -> str:
    """Return a value as escaped text. A long list is cut."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping | list | tuple):
        members = list(value)[:ROWS]
        texts = (f"{_text(m)}: {_text(value[m])}" if isinstance(value, Mapping) else _text(m) for m in members)
        return ", ".join(texts) + f" and {len(value) - ROWS:,} more" * (len(value) > ROWS)
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value):.4g}" if abs(float(value)) < 1000 else f"{float(value):,.0f}"
    return "" if value is None else escape(str(value).encode(errors="replace").decode())
