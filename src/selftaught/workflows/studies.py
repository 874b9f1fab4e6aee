"""List the studies."""

from dataclasses import dataclass

from selftaught.experiments.declaration import names, read_study


@dataclass(frozen=True)
class StudyInfo:
    name: str
    question: str
    paper: str | None
    varies: dict[str, list[str]]


@dataclass(frozen=True)
class Studies:
    studies: list[StudyInfo]


def studies() -> Studies:
    declared = map(read_study, names())
    return Studies([StudyInfo(s.name, s.question, s.paper, {k: list(v) for k, v in s.vary.items()}) for s in declared])
