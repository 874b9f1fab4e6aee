"""Limits on settings, which are declared in a field's type: `clusters: Annotated[int, Between(2, 1000)]`."""

import math
from typing import Annotated, NamedTuple, get_type_hints

from selftaught.settings import within


class Between(NamedTuple):
    """A setting must lie from `low` to `high`, inclusive."""

    low: float
    high: float = math.inf


Share = Annotated[float, Between(0, 1)]
NonNegative = Annotated[float, Between(0)]
Temperature = Annotated[float, Between(1e-3)]
Width = Annotated[int, Between(1, 65536)]


class Limited:
    """A dataclass with this base refuses a value that lies outside its field's `Between`."""

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(type(self), include_extras=True).items():
            for limit in getattr(kind, "__metadata__", ()):
                if isinstance(limit, Between):
                    within(self, limit.low, limit.high, name)
