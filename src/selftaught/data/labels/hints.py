"""This module holds what a command knows of its labels beyond their path. It is light, since `--help` imports it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

NO_GROUPS = "none"  # as the group column, it puts every image on its own


@dataclass(frozen=True)
class Hints:
    """This says where the labelled images may lie, and how to read a sheet. None leaves the choice to the reader."""

    images: str | Path | None = None
    path_column: str | None = None
    label_column: str | Sequence[str] | None = None
    group_column: str | None = None
    unlabelled: str | None = None

    @property
    def label_columns(self) -> list[str]:
        """List the columns of labels that the user has named."""
        given = [self.label_column] if isinstance(self.label_column, str) else self.label_column or []
        return list(dict.fromkeys(filter(None, given)))

    @property
    def ungrouped(self) -> bool:
        """Tell whether the user has asked for no groups at all."""
        return (self.group_column or "").lower() == NO_GROUPS


NO_HINTS = Hints()
