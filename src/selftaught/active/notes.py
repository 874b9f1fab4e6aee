"""What a labelling session remembers across restarts beside its sheet. It lies in the cache, and holds no label."""

import json
from contextlib import suppress
from typing import Any

from selftaught.atomic import write_json
from selftaught.data.cache import root_for


class Notes:
    """Values by name, for one subject. Where the cache cannot be used, they last as long as the process."""

    def __init__(self, subject: str) -> None:
        self.path = root_for(1, ascii(f"notes on {subject}")) / "notes.json"
        self.values: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self.values = json.loads(self.path.read_bytes())

    def get(self, name: str) -> Any:
        """Return the value of this name, or None."""
        return self.values.get(name)

    def keep(self, name: str, value: Any) -> Any:
        """Remember a value, and return it."""
        self.values[name] = value
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_json(self.path, self.values)
        return value
