"""Put finished runs on one page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from selftaught.errors import require
from selftaught.model.folder import read_record
from selftaught.reporting.page import FIRST_LINE, FORMAT, write_page
from selftaught.workflows.outputs import claim, starts_with


@dataclass(frozen=True)
class Reported:
    out: str
    verdicts: list[str]


def report(runs: Sequence[str | Path] | str | Path, out: str | Path | None = None) -> Reported:
    """One self-contained HTML page. By default it goes inside a lone run, and to `report.html` for several."""
    folders = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]
    require(folders, "Name at least one run folder.")
    for folder in folders:
        require(
            (folder / "report.json").is_file(),
            f"{folder} is not a finished training run. Name the --out folder of one.",
        )
    path = claim(
        out or (folders[0] if len(folders) == 1 else Path()) / "report.html", [".html"], starts_with(FIRST_LINE)
    )
    taken = path.name == "report.html" and path.with_suffix(".json").exists()
    own = [folder.resolve() for folder in folders] == [path.parent.resolve()]
    require(own or not taken, f"{path} is that run's own report. Choose another --out.")
    names = [folder.resolve().name for folder in folders]
    names = names if len({*names}) == len(names) else [str(folder) for folder in folders]
    records = [read_record(f / "report.json", FORMAT) | {"name": name} for f, name in zip(folders, names, strict=True)]
    write_page(path, records)
    return Reported(str(path), [record["verdict"] for record in records])
