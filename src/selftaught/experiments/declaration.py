"""This module reads a study from its TOML file. The papers' are in `catalogue`; a user's own has the same form."""

import itertools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from selftaught.errors import UserError, require, unknown
from selftaught.settings import read_overrides

CATALOGUE = Path(__file__).with_name("catalogue")
MOST_CELLS = 1000
SHARES = ("accuracy", "validation", "knn", "task_accuracy", "colour", "rotation", "noise", "sobel")
MEASURES = (*SHARES, "loss", "output_rank", "spike", "spread", "rank", "parameters", "epochs")
CURVES = ("loss", "accuracy", "knn", "spread", "rank", "output_rank", "gradient_peak")
Choice = Mapping[str, Any]  # of cells: for some axes, an option or a list of them


def label(value: Any) -> str:
    """Return a setting's value as the name of an option, with booleans spelled as in TOML."""
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Cell:
    """A cell is one combination of a study's options, with the settings that they stand for."""

    options: dict[str, str]  # on each axis
    settings: dict[str, Any]

    def among(self, choice: Choice) -> bool:
        """Tell whether this cell has one of the chosen options on every axis that `choice` names."""
        lists = {axis: wanted if isinstance(wanted, list) else [wanted] for axis, wanted in choice.items()}
        return all(self.options.get(axis) in list(map(label, wanted)) for axis, wanted in lists.items())

    @property
    def name(self) -> str:
        return ", ".join(f"{axis} {option}" for axis, option in self.options.items())


@dataclass(frozen=True)
class Finding:
    """A finding is a paper's claim about the cells `of`. Exactly one of the last four fields says how to check it."""

    says: str
    of: Choice
    measure: str = "accuracy"
    beats: Choice | None = None
    keeps_up_with: Choice | None = None
    best: bool | None = None
    collapses: bool | None = None


@dataclass(frozen=True)
class Study:
    """A study is a grid of settings to train and compare, with the findings to check against the scores."""

    name: str
    vary: dict[str, dict[str, dict[str, Any]]]  # axis -> option -> settings
    question: str = "Which of these settings learns the most?"
    paper: str | None = None
    figure: Literal["bars", "lines", "matrix"] = "bars"
    equal: Literal["epochs", "time"] = "epochs"  # what every cell gets the same of
    fixed: dict[str, Any] = field(default_factory=dict)
    skip: list[Choice] = field(default_factory=list)
    shows: list[str] = field(default_factory=list)  # measures beside the accuracy
    curves: list[str] = field(default_factory=list)  # monitors to draw over the steps of pretraining
    findings: list[Finding] = field(default_factory=list)

    def cells(self) -> list[Cell]:
        """Return the combinations that are not skipped.

        A value such as "{negatives}" copies that setting of its cell.
        """
        cells = []
        for options in itertools.product(*self.vary.values()):
            settings = dict(self.fixed)
            for bundles, option in zip(self.vary.values(), options, strict=True):
                settings |= bundles[option]
            references = {f"{{{key}}}": value for key, value in settings.items()}
            settings = {key: references.get(str(value), value) for key, value in settings.items()}
            cells.append(Cell(dict(zip(self.vary, options, strict=True)), settings))
        return [cell for cell in cells if not any(map(cell.among, self.skip))]

    def varied(self) -> set[str]:
        """Return the names of the settings that some axis changes."""
        return {key for options in self.vary.values() for bundle in options.values() for key in bundle}

    def varying(self, changes: Mapping[str, Any] | Sequence[str] | None) -> "Study":
        """Return the study with these axes, each given as AXIS=A,B. An option that is declared keeps its settings."""
        vary = dict(self.vary)
        for axis, values in read_overrides(None, changes).items():
            require(axis in vary or axis not in self.varied(), f"This study already varies {axis}, along another axis.")
            options = [label(value).strip() for value in (values.split(",") if isinstance(values, str) else values)]
            vary[axis] = {option: vary.get(axis, {}).get(option, {axis: option}) for option in options}
        study = replace(self, vary=vary)
        varies_size = "size" in study.varied()
        require(not varies_size, "A study has one store of images, so it cannot vary size. Vary view_scale.")
        count = len(list(itertools.islice(itertools.product(*vary.values()), MOST_CELLS + 1)))
        require(0 < count <= MOST_CELLS and study.cells(), f"A study must have from 1 to {MOST_CELLS:,} cells.")
        return study


def names() -> list[str]:
    """Return the names of the studies in the catalogue."""
    return sorted(path.stem for path in CATALOGUE.glob("*.toml"))


def read_study(name: str | Path) -> Study:
    """Read and check a study, given its name in the catalogue or the path of its file."""
    path = CATALOGUE / f"{name}.toml" if name in names() else Path(name).expanduser()
    if not path.is_file():
        raise unknown("study", str(name), [*names(), "the path of a .toml file"])
    try:
        declared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check_keys(declared, Study)
        require(declared.get("vary"), f"{path} varies nothing. Add a table [vary], with lines such as lr = [0.1, 0.3].")
        vary = {axis: _options(axis, options, declared["vary"]) for axis, options in declared["vary"].items()}
        findings = [Finding(**_check_keys(finding, Finding)) for finding in declared.get("findings", [])]
        declared.update(name=path.stem, vary=vary, findings=findings)
        study = Study(**declared)
        _check_claims(study.varying(None))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"Cannot read {path} as a study ({error}). The manual's page on studies has the form."
        ) from None
    require(study.figure in ("bars", "lines", "matrix"), f"{path}: figure is bars, lines or matrix.")
    require(study.equal in ("epochs", "time"), f"{path}: equal is epochs or time.")
    return study


def _check_claims(study: Study) -> None:
    choices = [*study.skip, *(c for f in study.findings for c in (f.of, f.beats, f.keeps_up_with) if c is not None)]
    for axis, wanted in (item for choice in choices for item in choice.items()):
        if axis not in study.vary:
            raise unknown("axis", axis, study.vary)
        for option in map(label, wanted if isinstance(wanted, list) else [wanted]):
            if option not in study.vary[axis]:
                raise unknown(f"option of {axis}", option, study.vary[axis])
    for measure in (*study.shows, *(finding.measure for finding in study.findings)):
        if measure not in MEASURES:
            raise unknown("measure", measure, MEASURES)
    for curve in study.curves:
        if curve not in CURVES:
            raise unknown("curve", curve, CURVES)
    for f in study.findings:
        claims = bool(f.beats) + bool(f.keeps_up_with) + bool(f.best) + (f.collapses is not None)
        require(claims == 1, f"The finding {f.says!r} needs one of beats, keeps_up_with, best and collapses.")


def _options(axis: str, options: Any, axes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return an axis's options, from a list of its setting's values, named bundles of settings, or another axis."""
    if isinstance(options, list):
        return {label(value): {axis: value} for value in options}
    return {option: dict(bundle) for option, bundle in (axes[options] if isinstance(options, str) else options).items()}


def _check_keys(table: dict[str, Any], kind: type) -> dict[str, Any]:
    allowed = [item.name for item in fields(kind)]
    for key in table.keys() - allowed:
        raise unknown("key", key, allowed)
    return table
