import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import pattern, write_classes, write_image

from selftaught import UserError
from selftaught.data.labels.classes import read_labels
from selftaught.data.labels.masks import read_masked
from selftaught.data.tables import escape, unescape
from selftaught.settings import convert, read_overrides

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
        CLEAN.replace("x/a.png", "X\\A.PNG").replace("é", "E\u0301"),
        CLEAN.replace("label", "label,").replace("007", "007,a note"),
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
        ("path,label\nx/a.png,big cat\nx/c.png,big\xa0cat\n", "Spell one class one way"),
        (CLEAN + "x/c.png,cat, black\n", "row 4 has more cells"),
        (CLEAN.replace("007", '"007'), "row 2: a cell runs over several lines"),
        (CLEAN.replace("label", "label,Label"), "two columns named label"),
        (CLEAN.replace("label", "group"), "columns path and label"),
        pytest.param("\0" * 2**21, "Cannot read .* as CSV", id="no lines"),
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


def test_hidden_files_make_no_class(tmp_path):
    write_classes(tmp_path, 4, names=("cat", "dog"))
    for hidden in (".ipynb_checkpoints/a", "cat/._a", "__MACOSX/cat/a", "@eaDir/a"):
        write_image(tmp_path / hidden, pattern("down", 0))
    (tmp_path / ".DS_Store").touch()
    labels = read_labels(tmp_path)
    assert (labels.classes, len(labels), labels.files.skipped) == (("cat", "dog"), 4, [])


def test_masks_find_their_images_however_those_are_named(tmp_path):
    for image, mask in (("Café", "cafe\u0301_mask"), ("1.2.3", "1.2.3"), ("1.2.4", "1.2.4")):
        path = write_image(tmp_path / "images" / image, pattern("down", 0))
        path.rename(path.with_suffix("") if image[0] == "1" else path)
        write_image(tmp_path / "masks" / mask, pattern("down", 0, bands=1).round())
    assert list(read_masked(tmp_path, False).masks) == ["1.2.3.png", "1.2.4.png", "cafe\u0301_mask.png"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.toml", "\ufeffBatch-Size = 1e3\r\narea = [0.2, 0.9]\r\n"),
        ("c.JSON", '{"batch_size": 1000.0, "area": ["0.2", "0.9"]}'),
    ],
)
def test_a_config_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    values = read_overrides(tmp_path / name, None)
    assert repr(convert("batch_size", values["batch_size"], int)) == "1000"
    assert convert("area", values["area"], tuple[float, float]) == (0.2, 0.9)
    with pytest.raises(UserError, match="whole number"):
        convert("batch_size", 2.5, int)


@given(st.text("'=+-@\t1a", max_size=5))
def test_cells_stay_text_and_come_back(cell):
    assert unescape(escape(cell)) == cell
    assert not escape(cell).startswith(("=", "+", "@", "\t", "-a", "-="))
