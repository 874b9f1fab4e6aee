"""List the studies."""

from dataclasses import dataclass

from selftaught.commands import command
from selftaught.commands.options import StudiesOptions
from selftaught.experiments.declaration import names, read_study


@dataclass(frozen=True)
class StudyInfo:
    """One of the papers' experiments."""

    name: str
    question: str
    paper: str | None
    varies: dict[str, list[str]]


@dataclass(frozen=True)
class Studies:
    """The result of `studies`."""

    studies: list[StudyInfo]


@command(StudiesOptions)
def studies(options: StudiesOptions) -> Studies:
    """List the studies in the catalogue, each with the settings that it varies."""
    declared = map(read_study, names())
    return Studies([StudyInfo(s.name, s.question, s.paper, {k: list(v) for k, v in s.vary.items()}) for s in declared])
