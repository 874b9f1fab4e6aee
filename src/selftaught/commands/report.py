"""Put finished runs on one page."""

from dataclasses import dataclass
from pathlib import Path

from selftaught.commands import command
from selftaught.commands.options import ReportOptions
from selftaught.errors import require
from selftaught.migrations import upgrade_report
from selftaught.model.folder import read_record
from selftaught.reporting.page import FIRST_LINE, FORMAT, write_page
from selftaught.runs.outputs import claim, remember, starts_with, unedited


@dataclass(frozen=True)
class Reported:
    """The result of `report`."""

    out: str
    verdicts: list[str]


@command(ReportOptions)
def report(options: ReportOptions) -> Reported:
    """Write one self-contained HTML page. By default it goes inside a lone run, and to `report.html` for several."""
    runs = [options.runs] if isinstance(options.runs, str | Path) else options.runs
    folders = [Path(run).expanduser() for run in runs]
    require(folders, "Name at least one run folder.")
    for folder in folders:
        finished = (folder / "report.json").is_file()
        require(finished, f"{folder} is not a finished training run. Name the --out folder of one.")
    out = options.out or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    path = Path(out).expanduser()
    taken = path.name == "report.html" and path.with_suffix(".json").exists()
    own = [folder.resolve() for folder in folders] == [path.parent.resolve()]
    require(own or not taken, f"{path} is that run's own report. Choose another --out.")
    claim(path, [".html"], starts_with(FIRST_LINE) if taken else unedited("report"))
    names = [folder.resolve().name for folder in folders]
    names = names if len({*names}) == len(names) else [str(folder) for folder in folders]
    records = [upgrade_report(read_record(folder / "report.json", FORMAT)) for folder in folders]
    write_page(path, [record | {"name": name} for record, name in zip(records, names, strict=True)])
    remember(path, "report")
    return Reported(str(path), [record["verdict"] for record in records])
