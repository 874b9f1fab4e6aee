"""What a labelling session remembers across restarts beside its sheet. It lies in the cache."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from selftaught.atomic import write_json
from selftaught.data.cache import root_for
from selftaught.errors import UserError


class Notes:
    """Values by name, for one sheet. Where the cache cannot be used, they last as long as the process."""

    def __init__(self, sheet: Path) -> None:
        self.sheet = sheet
        self.path = root_for(1, ascii(f"notes on {sheet.resolve()}")) / "notes.json"
        self.journal = self.path.with_name("journal.jsonl")
        self.values: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self.values = json.loads(self.path.read_bytes())

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Refuse a second session on the sheet during the block, since each would take the other for a spreadsheet."""
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                stack.enter_context(FileLock(self.path.with_suffix(".lock")).acquire(timeout=0))
            except Timeout:
                raise UserError(f"Another selftaught label has {self.sheet} open. Use its page, or stop it.") from None
            except OSError:  # the cache cannot be used
                pass
            yield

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
