import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import write_classes

from selftaught import UserError
from selftaught.data.labels import read_labels
from selftaught.data.tables import escape, unescape

CLEAN = "path,label\nx/a.png,007\nx/b é.png,NA\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "x").mkdir()
    for name in ("a.png", "b é.png", "c.png"):
        (tmp_path / "x" / name).touch()

    def parse(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_labels(tmp_path / "labels.csv")

    return parse


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("path,label", "Path,LABEL"),
        CLEAN.removeprefix("path,label\n"),
        unicodedata.normalize("NFD", CLEAN),
        "My labels\n\n" + CLEAN + ",\n\n",
        CLEAN + "x/c.png,\n",
        CLEAN + "./x/a.png,007\n",
        "label,note,path\nNA,,x/b é.png\n007,hm,x/a.png\n",
    ],
)
def test_a_csv_as_people_save_it(read, text):
    labels = read(text)
    assert list(labels.files) == ["x/a.png", "x/b é.png"]
    assert [labels.classes[target] for target in labels.targets] == ["007", "NA"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "x/gone.png,NA\n", "row 4: there is no file 'x/gone.png'"),
        (CLEAN + ",NA\n", "row 4: there is no file ''"),
        (CLEAN + "./x/a.png,NA\n", "rows 2 and 4"),
        ("path,label\nx/a.png,Cat\nx/c.png,cat\n", "both 'Cat' and 'cat'"),
        ("a,b\n1,2\n", "columns path and label"),
        ("path,label\nx/a.png,\n", "no labels yet"),
        ("path,label\nx/a.png,cat\n", "only the class 'cat'"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_another_encoding_is_refused_with_the_fix(read):
    with pytest.raises(UserError, match="CSV UTF-8"):
        read(CLEAN, "utf-16")


def test_classes_match_by_name(tmp_path, train):
    classes = read_labels(train).classes
    fewer = read_labels(write_classes(tmp_path / "fewer", 2, names=("spots", "across")), classes)
    assert [classes[target] for target in fewer.targets] == ["across", "spots"]
    with pytest.raises(UserError, match="'zebra'"):
        read_labels(write_classes(tmp_path / "more", 2, names=("spots", "zebra")), classes)


@given(st.text("'=+-@\t1a", max_size=5))
def test_cells_stay_text_and_come_back(cell):
    assert unescape(escape(cell)) == cell
    assert not escape(cell).startswith(("=", "+", "@", "\t", "-a", "-="))
