"""This module judges the names of classes: which mean "no label", which are one name twice, and which are measures."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from selftaught.console import say
from selftaught.errors import UserError, require

NO_LABEL = re.compile(
    r"#(n/a|nv|ref!|value!|name\?|div/0!|num!|null!)|<na>|nan"
    r"|[\W\d_]*(un|not.?|non.?|to.?be.?)(label+ed|annotated|sorted)(.?(images?|imgs|data|set|pool))?[\W\d_]*"
    r"|_*(no|to).?labels?",
    re.IGNORECASE,
)
DOUBTFUL = re.compile(r"n/?a|null|-(1|9{2,})(\.0)?|-+|\?+|todo|tbd", re.IGNORECASE)  # each is also somebody's class
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]\d{1,3})?", re.ASCII)
MANY_DECIMALS = 20


def placeholders(
    source: Path, labels: Sequence[str], classes: Sequence[str] | None, given: str | None, typed: bool
) -> set[str]:
    """Return the labels that stand for no label, and tell the user of them.

    The user may have `given` one, or "" to keep every label. Labels that are not `typed` in a sheet are the names of
    folders, and there NA is a class.
    """
    counts = Counter(filter(None, labels))
    if given == "":
        return set()
    found = {name for name in counts if name == given or (NO_LABEL.fullmatch(name) and name not in (classes or ()))}
    if typed and given is None:
        found |= _doubtful(source, counts, found, classes)
    if found:
        listed = ", ".join(f"{name!r} ({counts[name]:,})" for name in sorted(found))
        way_back = " If that is a class, add --unlabelled ''." if given is None else ""
        say(f"Images in {source} that count as unlabelled: {listed}.{way_back}")
    return found


def _doubtful(source: Path, counts: Counter[str], sure: set[str], classes: Sequence[str] | None) -> set[str]:
    """Return labels such as NA and -1, if they fill most rows beside two classes or more, or training lacks them."""
    found = {name for name in counts if DOUBTFUL.fullmatch(name)}
    if classes is not None:
        return found - set(classes) if counts.keys() & set(classes) else set()
    others = [counts[name] for name in counts.keys() - found - sure]
    if len(others) < 2:
        return set()
    if sum(counts[name] for name in found) > sum(others):
        return found
    for name in sorted(found):
        say(f"{name!r} is a class in {source}. If it means no label, add --unlabelled={name!r}.")
    return set()


def spelling(name: str) -> str:
    """Return a form that is equal for all spellings of one name, such as Big cat and big_cat, or 1 and 1.0."""
    name = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")  # these are invisible
    if NUMBER.fullmatch(name):
        return f"{Decimal(name.replace(',', '.')).normalize():f}"
    if len(name) == 1:  # A and a may well differ
        return name
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)|(?<=\w\w)[.,;]$", "", name)


def check_classes(source: Path, found: list[str], rows: int, classes: Sequence[str] | None) -> None:
    """Refuse two spellings of one class, and measurements in place of classes."""
    known = {spelling(name): name for name in classes or ()}
    for name in sorted(set(found) - set(classes or ())):
        twin = known.setdefault(spelling(name), name)
        if twin != name and twin not in found:
            raise UserError(f"{source} has {name!r} where the training labels have {twin!r}. Spell one class one way.")
        require(twin == name, f"{source} has both {twin!r} and {name!r}. Spell one class one way, or rename one.")
    decimals = [name for name in found if NUMBER.fullmatch(name) and "." in spelling(name)]
    seldom_repeated = len(decimals) >= 5 and rows < 2 * len(found)
    if classes is None and (len(decimals) > MANY_DECIMALS or seldom_repeated):
        raise UserError(
            f"{source} has {len(found):,} different labels such as {decimals[0]}, which are measurements, not classes. "
            "Use fit --task regress, choose another column with --label-column, or sort them into classes whose names "
            "have a letter."
        )
