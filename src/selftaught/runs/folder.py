"""A run folder, which belongs to one command with one set of settings and images.

Every training command opens its run, checks it against the request, begins it, and finishes it, all through `Run`.
"""

import contextlib
import json
import signal
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any, Protocol, TypeVar

from filelock import FileLock, Timeout

from selftaught.atomic import read_sealed, write_json, write_sealed
from selftaught.console import say, warn
from selftaught.data.store import Store
from selftaught.engine.signals import handling_stops
from selftaught.errors import Damaged, UserError, needing_memory, require, writing
from selftaught.migrations import upgrade_run
from selftaught.model.folder import read_record
from selftaught.reporting import page
from selftaught.runs.options import Options
from selftaught.runs.request import AnySettings, Config, command_line
from selftaught.settings import flatten, override

T = TypeVar("T")
FORMAT = 2
RECORD = "run.json"
SPARE = ".run.json"  # without the record, no checkpoint is of any use
LOCK = ".lock"


class Digestible(Protocol):
    """Anything that a result depends on, such as labels, whose digest changes when it does."""

    def digest(self) -> str: ...


class Run:
    """An open run. `run.json` holds what the user `asked`, what was `chosen` for them, and at last the `result`."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder = folder
        self.command_line = command_line(options)
        self.record: dict[str, Any] = {"format": FORMAT, "command": options.command(), "asked": {}, "chosen": {}}
        self.inputs: list[str] = []
        self.resumed = False
        if (folder / RECORD).exists():
            earlier = upgrade_run(self._read(), folder)
            same = earlier.get("command") == options.command()
            require(same, f"{folder} holds another command's run. Choose a new --out.")
            # A run that failed before its first checkpoint holds nothing to lose.
            self.resumed = any(folder.glob("**/*.safetensors")) or any(folder.glob("scores/*.json"))
            self.record = earlier if self.resumed else self.record

    def expect(self, identity: dict[str, Any]) -> None:
        """Refuse to mix this request with a different one that the folder holds."""
        now = json.loads(json.dumps(identity, default=str))
        earlier = self.record["asked"]
        changed = [key for key in sorted({*now, *earlier}) if earlier.get(key) != now.get(key)]
        changes = "; ".join(f"{key} was {_shown(earlier.get(key))}, now {_shown(now.get(key))}" for key in changed)
        require(
            not (self.resumed and changed),
            f"{self.folder} holds a run with other settings ({changes}). "
            "Choose a new --out, or repeat the earlier settings to resume it.",
        )
        self.record["asked"] = now

    def expect_content(self, what: str, digest: str) -> None:
        """Refuse other images, labels or weights than those that the run began with."""
        same = self.choose(what, lambda: digest) == digest
        require(same, f"The run in {self.folder} began with other {what}. Restore those, or choose a new --out.")

    def choose(self, name: str, make: Callable[[], T], again: bool = False) -> T:
        """Make an automatic choice once, unless `again`, so that resuming on another machine or release keeps it."""
        if again or name not in self.record["chosen"]:
            self.record["chosen"][name] = make()
        return self.record["chosen"][name]

    def keep_settings(self, config: Config[AnySettings]) -> Config[AnySettings]:
        """Return `config` with the method's settings as they were when the run began."""
        return override(config, self.choose("settings", lambda: flatten(config.settings)))

    def earlier_result(self, kind: type[T], *inputs: Digestible | Store | str | None) -> T | None:
        """Return the result, if the run has finished with these same inputs. `finish` records them."""
        self.inputs = list(map(_digest, inputs))
        if self.record.get("result") is None or self.record["inputs"] != self.inputs:
            return None
        from cattrs import Converter

        say(f"The run in {self.folder} is finished.")
        converter = Converter()
        converter.register_structure_hook(float, lambda number, _: number)  # a step's number stays whole
        return converter.structure(self.record["result"] | {"out": str(self.folder)}, kind)

    def begin(self) -> None:
        """Write the record. Call this before any training, once the request has passed every check."""
        self._write(self.record | {"result": None})

    def write_report(self, verdict: str, *sections: dict[str, Any]) -> None:
        """Write `report.json` and its page."""
        report = {"format": page.FORMAT, "kind": self.record["command"], "command": self.command_line}
        for section in ({"verdict": verdict, "date": date.today().isoformat()}, *sections):
            report |= section
        write_json(self.folder / "report.json", report)
        page.write_page(self.folder / "report.html", [report | {"name": self.folder.resolve().name}])

    def finish(self, result: T) -> T:
        """Record the result, a dataclass, and return it. This comes last, since it marks the run as whole."""
        self.record |= {"result": asdict(result), "inputs": self.inputs}  # type: ignore[call-overload]
        self._write(self.record)
        return result

    def _read(self) -> dict[str, Any]:
        try:
            return _checked(self.folder / RECORD)
        except Damaged as error:
            try:
                record = _checked(self.folder / SPARE)
            except (Damaged, FileNotFoundError):
                raise error from None
        warn(f"{self.folder / RECORD} was damaged or edited, and is restored from its spare copy.")
        write_sealed(self.folder / RECORD, record)
        return record

    def _write(self, record: dict[str, Any]) -> None:
        for name in (SPARE, RECORD):
            write_sealed(self.folder / name, record | {"format": FORMAT})


@contextlib.contextmanager
def open_run(out: str | Path, options: Options, identity: dict[str, Any]) -> Iterator[Run]:
    """Lock the folder `out` for the command that has these options. A run that is there must have this identity."""
    folder = Path(out).expanduser()
    require(not folder.is_file(), f"{folder} is a file, but --out names a folder.")
    new = not folder.exists()
    require(
        new or _is_ours(folder), f"{folder} holds files that are not a selftaught run. Choose a new or empty --out."
    )
    with writing(folder, "Choose another --out."):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / LOCK).acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another command is working in {folder}. Wait for it, or choose a new --out.") from None
    try:
        # Outside the training loop all that is done is on disk, so SIGTERM need only unwind, as Ctrl-C does.
        with lock, handling_stops(signal.default_int_handler), needing_memory():
            run = Run(folder, options)
            run.expect(identity)
            yield run
    except KeyboardInterrupt as stop:
        stop.args = stop.args or ("The same command carries on.",)
        raise
    finally:
        if not (folder / RECORD).exists():  # refused before any work: leave nothing behind
            (folder / LOCK).unlink(missing_ok=True)
            if new:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def _digest(item: Digestible | Store | str | None) -> str:
    if item is None or isinstance(item, str):
        return item or ""
    return item.digest if isinstance(item, Store) else item.digest()


def _is_ours(folder: Path) -> bool:
    """Tell whether the folder is a run, or is empty but for hidden files of which none would be lost to our lock."""
    used = [path for path in folder.iterdir() if path.name[0] != "." or (path.name == LOCK and path.stat().st_size)]
    return not used or (folder / RECORD).exists()


def _checked(path: Path) -> dict[str, Any]:
    read_record(path, FORMAT)  # a newer format is named before anything else is judged
    return read_sealed(path, "Restore it from a copy, or choose a new --out.")


def _shown(value: Any) -> str:
    return "the default" if value is None else str(value)
