"""Label files as people and their tools write them give what the clean file gives, or are refused with the cause."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from selftaught import UserError
from selftaught.data.labels.classes import read_labels, read_splits
from selftaught.data.labels.hints import Hints

CLEAN = {"images/0.png": "cat", "images/1.png": "dog", "images/2.png": "cat", "images/3.png": "dog"}


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*CLEAN)


def touch(*names):
    for name in names:
        write(name, name)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def sheet(header, row, name="labels.csv"):
    """A sheet of the four images. In `row`, {0} is the image's number, {1} its class, and {2} and {3} its one-hot."""
    rows = [row.format(n, label, 1 - n % 2, n % 2) for n, label in enumerate(CLEAN.values())]
    return write(name, "\n".join([header] * bool(header) + rows) + "\n")


def labelled(*labels):
    touch(*(f"many/{n}.png" for n in range(len(labels))))
    return write("many.csv", "path;label\n" + "".join(f"many/{n}.png;{label}\n" for n, label in enumerate(labels)))


def read(source, **hints):
    labels = read_labels(source, hints=Hints(**hints))
    paths = [(labels.files.root / name).resolve().relative_to(Path.cwd()).as_posix() for name in labels.files]
    return {path: labels.classes[target] for path, target in zip(paths, labels.targets, strict=True)}


def write_workbook(name, merged="", **sheets):
    """The least that a reader takes for an .xlsx file."""
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    relations = '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">{}</Relationships>'

    def cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    with zipfile.ZipFile(name, "w") as book:
        listed = "".join(f'<sheet name="{title}" sheetId="{n}" r:id="{title}"/>' for n, title in enumerate(sheets, 1))
        book.writestr("xl/workbook.xml", f'<workbook {main} xmlns:r="{links}"><sheets>{listed}</sheets></workbook>')
        top = f'<Relationship Id="book" Type="{links}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", relations.format(top))
        each = (f'<Relationship Id="{t}" Type="{links}/worksheet" Target="worksheets/{t}.xml"/>' for t in sheets)
        book.writestr("xl/_rels/workbook.xml.rels", relations.format("".join(each)))
        for title, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            data = f"<sheetData>{data}</sheetData>" + f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' * bool(
                merged
            )
            book.writestr(f"xl/worksheets/{title}.xml", f"<worksheet {main}>{data}</worksheet>")
    return name


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename,label", "{0}.png,{1}"),
        ("image,label", "images/{0},{1}"),
        ("id,label", "{0},{1}"),
        ("ImageId,Class Name", "{0},{1}"),
        ("image_name,target", "{0}.PNG,{1}"),
        ("file_name,label,group", "images/{0}.png,{1},g{0}"),
        (",photo,label", "{0},images/{0}.png,{1}"),
        ("id,Foto,label", "9{0},{0}.png,{1}"),
        ("", "images/{0}.png {1}"),
        ("", "{0}.png   {1} "),
        ("path label", "images/{0}.png {1}"),
        ("Image labels", "images/{0}.png\t{1}"),
        ("path,label,confidence", "{0}.png,{1},0.9"),
        ("filename, cat, dog", "{0}.png, {2}, {3}"),
        ("image,cat,dog", "{0},{2}.0,{3}.0"),
        (",image,cat,dog,Remarks", "{0},{0}.png,{2}.00E+00,{3},blurred"),
        ("annotation_id,choice,id,image", "1{0},{1},2{0},/data/upload/7/0a1b2c3d-{0}.png"),
        ("choice,id,image", "{1},2{0},/data/local-files/?d=images%2F{0}.png"),
        ("path,label", "C:\\Users\\ann\\images\\{0}.png,{1}"),
        ("path,label", "/content/drive/images/{0}.png,{1}"),
        ("path,label", "s3://bucket/images/{0}.png,{1}"),
    ],
)
def test_a_sheet_as_tools_write_it(header, row):
    assert read(sheet(header, row)) == CLEAN
    assert read(sheet(header, row, "elsewhere/labels.csv"), images="images") == CLEAN


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label", "{0}.png,{1}"),
        ("metadata.jsonl", "", '{{"file_name": "{0}.png", "label": "{1}", "size": [1, 2]}}'),
        ("metadata.jsonl", "", '{{"labels": ["{1}"], "file_name": "{0}.png"}}\n'),
        ("_classes.csv", "filename, Unlabeled, cat, dog\ngone.png, 1, 0, 0\nlost.png, 0, 0, 0", "{0}.png, 0, {2}, {3}"),
    ],
)
def test_a_folder_with_its_own_sheet(name, header, row):
    assert read(sheet(header, row, f"images/{name}")) == read("images") == CLEAN


def test_class_folders_stand_unless_their_sheet_says_more():
    touch("set/a/0.png", "set/a/1.png", "set/b/2.png")
    for column, cells, classes in (("text", "xyz", "aab"), ("label", "001", "aab"), ("label", "xyx", "xyx")):
        write("set/metadata.csv", "file_name,{}\na/0.png,{}\na/1.png,{}\nb/2.png,{}\n".format(column, *cells))
        assert "".join(read("set").values()) == classes


def test_a_workbook():
    rows = [["My labels"], ["id", "label"], *([n, label] for n, label in enumerate(CLEAN.values()))]
    assert read(write_workbook("a.xlsx", notes=[["Made in May"]], labels=rows)) == CLEAN
    assert read_labels(write_workbook("b.xlsx", labels=[["0.png", 1], ["1.png", 2]])).classes == ("1", "2")
    merged = [["id", "label", "patient"], [0, "cat", "ann"], [1, "dog"], [2, "cat", "bo"]]
    assert read_labels(write_workbook("m.xlsx", "C2:C3", labels=merged)).groups.tolist() == ["ann", "ann", "bo"]
    with pytest.raises(UserError, match="worksheets train, test"):
        read(write_workbook("c.xlsx", train=rows, test=rows))
    with pytest.raises(UserError, match="as a workbook"):
        read(write("d.xlsx", "path,label\n"))


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("path,patient", "images/{0}.png,p{2}", "columns are: path, patient.*--label-column"),
        ("Bild,Arzt", "images/{0}.png,p{2}", "columns are: Bild, Arzt.*--label-column"),
        ("id,width", "{0},{0}0", "columns are: id, width.*--label-column"),
        ("path,flipped", "images/{0}.png,{2}", "--label-column"),
        ("left,right,label", "images/{0}.png,images/{2}.png,{1}", "--path-column"),
        ("path,target,choice", "images/{0}.png,{1},{1}", "target and choice may each be the label"),
        ("path,label,confidence,corrected", "{0}.png,dog,0.5,{1}", "label and corrected may each be the label"),
        ("filename,cat,dog", "{0}.png,1,{3}", "row 3 has a 1 under cat and dog"),
        ("filename,cat,dog\n9.png,x,1", "{0}.png,{2},{3}", "row 2 has 'x' under cat"),
        ("path,breed,male,female", "{0}.png,{1},{2},{3}", "--label-column"),
        ("filename,cat,dog", "{0}.png,0,{3}", "row 2 has a 1 under no class"),
        ("image,choice", '{0}.png,"{{""choices"": [""cat"", ""{1}""]}}"', "Give each image one class"),
        ("", "images/{0}.png,{1},p{0}", "no header"),
        ("", "images/{0}.png masks/{0}.png", "--task segment"),
        ("path,label", "other/{0}.png,{1}", "no file 'other/0.png'. Rows without a file: 4 of 4"),
        ("path,label", "/mnt/unplugged/test/{0}.png,{1}", "no file"),
        ("path,label", "{0}.jpg,{1}", "no file '0.jpg'"),
    ],
)
def test_a_sheet_that_is_ambiguous_or_wrong(header, row, message):
    with pytest.raises(UserError, match=message):
        read(sheet(header, row))


def test_a_column_of_marks_is_a_class_whatever_its_name():
    assert read_labels(sheet("image,lesion,skin", "{0},{2},{3}")).classes == ("lesion", "skin")


def test_other_json_is_refused():
    with pytest.raises(UserError, match="--task detect"):
        read(write("boxes.json", json.dumps({"annotations": []})))
    with pytest.raises(UserError, match="row 2 is not JSON"):
        read(write("a.jsonl", '{"path": "0.png", "label": 1}\n{"path": '))


def test_flags_name_the_columns():
    source = sheet("path,Scan,label,Breed,farm", "x,{0},old,{1},f{2}")
    hints = {"path_column": "scan", "label_column": "Breed", "group_column": "farm"}
    assert read(source, **hints) == CLEAN
    assert read_labels(source, hints=Hints(**hints)).groups.tolist() == ["f1", "f0", "f1", "f0"]
    with pytest.raises(UserError, match=r"no column 'herd', which --group-column names.*Breed, farm"):
        read(source, **hints | {"group_column": "herd"})


def test_namesakes_are_told_apart_or_refused():
    touch(*(f"{folder}/{n}.png" for folder in ("train", "test") for n in range(4)))
    with pytest.raises(UserError, match=r"row 2: '0' may be .*images/0.png or .*test/0.png"):
        read(sheet("id,label", "{0},{1}"))
    assert read("labels.csv", images="images") == CLEAN
    with pytest.raises(UserError, match="may be"):
        read_labels("labels.csv", ("cat", "dog"), Hints("images"))
    sheets = [sheet("id,label", "{0},{1}", name) for name in ("train.csv", "test_labels.csv")]
    assert [labels.files.root.name for labels in read_splits(*sheets, hints=Hints("train"))] == ["train", "test"]
    touch("images/0.jpg")
    with pytest.raises(UserError, match=r"0\.jpg or .*0\.png"):
        read("labels.csv", images="images")


def test_a_missing_file_is_not_replaced_by_its_namesake():
    touch("images/old/4.png")
    with pytest.raises(UserError, match=r"no file '4\.png'"):
        read(sheet("path,label\n4.png,cat", "{0}.png,{1}", "images/labels.csv"))


@pytest.mark.parametrize("blank", ["NA", "#N/A", "-1", "-1.0", "n/a", "?", "NaN", "null", "unlabeled", "#REF!"])
def test_a_placeholder_on_most_rows_is_no_label(blank, capsys):
    source = labelled(0, 1, blank, blank, blank)
    assert list(read(source).values()) == ["0", "1"]
    assert f"unlabelled: {blank!r} (3)" in capsys.readouterr().err
    assert len(read(source, unlabelled="")) == 5


def test_a_class_may_look_like_a_placeholder():
    for labels in (["-1", "-1", "-1", "1"], ["NA", "EU", "AS"], ["None", "None", "None", "dent", "crack"]):
        assert list(read(labelled(*labels)).values()) == labels
    assert list(read(labelled("NA", "EU", "AS"), unlabelled="NA").values()) == ["EU", "AS"]
    assert len(read_labels(labelled("NA", "NA", "NA", "EU", "AS"), ("AS", "EU", "NA"))) == 5
    assert len(read_labels(labelled("NA", "EU", "AS"), ("AS", "EU"))) == 2


@pytest.mark.parametrize(
    "twins",
    [("OK", "ok"), ("1", "1.0"), ("7", "007"), ("0.5", "0,50"), ("big cat", "Big_cat"), ("cat", "cat\u200b")],
)
def test_two_spellings_of_a_class_are_refused(twins):
    with pytest.raises(UserError, match="Spell one class one way"):
        read(labelled(*twins, "other"))
    with pytest.raises(UserError, match="where the training labels have"):
        read_labels(labelled(twins[0]), (twins[1], "other"))


def test_names_that_are_alike_but_differ():
    labels = ["A", "a", "A+", "A-", "C", "C++", "1", "-2", "2", "1-2", "12", "0.5", "1.5", "10", "100"]
    assert len(read_labels(labelled(*labels)).classes) == len(labels)


@pytest.mark.parametrize("labels", [np.linspace(1, 2, 53).tolist() * 3, [f"{n},25" for n in range(8)]])
def test_measurements_are_no_classes(labels):
    with pytest.raises(UserError, match="measurements"):
        read(labelled(*labels))
    assert len(read_labels(labelled(*[n / 2 for n in range(11)] * 3)).classes) == 11  # grades are


@pytest.mark.parametrize(
    "name", ["unlabeled", "Unlabelled", "_unlabeled_images", "not labeled", "to_label", "unsorted"]
)
def test_a_folder_of_unlabelled_images_is_no_class(name, capsys):
    touch("set/cat/0.png", "set/NA/1.png", f"set/{name}/2.png")
    assert read("set") == {"set/cat/0.png": "cat", "set/NA/1.png": "NA"}
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train test", "holds splits"),
        ("train/a train/b test", "holds splits"),
        ("train/a train/b val/a extra", "holds splits"),
        ("seg_train/a seg_test/a seg_pred", "holds splits"),
        ("TrainingSet test1", "holds splits"),
        ("a/train a/test b/train b/test", "holds splits"),
        ("images/train images/val labels/train", "holds splits"),
        ("cat dog test", "holds splits.*--unlabelled 'test'"),
        ("train/a train/b unlabeled", "holds splits"),
        ("labeled/a labeled/b unlabeled", "give set/labeled"),
        ("images masks", "--task segment"),
        ("JPEGImages SegmentationClass", "--task segment"),
        ("img/a img/b ground_truth/a ground_truth/b", "--task segment"),
    ],
)
def test_folders_that_are_no_classes(folders, message):
    touch(*(f"set/{folder}/0.png" for folder in folders.split()))
    with pytest.raises(UserError, match=message):
        read("set")


@pytest.mark.parametrize(
    "folders", ["bus car train", "test control", "valid invalid", "blood_test urine_test", "mask no_mask", "mask face"]
)
def test_classes_that_sound_like_splits_or_masks(folders):
    touch(*(f"set/{folder}/0.png" for folder in folders.split()))
    assert read_labels("set").classes == tuple(sorted(folders.split()))


def test_masks_are_known_by_their_look_where_the_folders_do_not_tell():
    touch("set/xrays/0.png", "set/masks/0.png")
    Image.new("L", (8, 8)).save("set/masks/0.png")
    with pytest.raises(UserError, match="--task segment"):
        read("set")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("x.png", "x_mask.png"),
        ("x (1).jpg", "x (1)_mask_1.png"),
        ("x.png", "gt_x.png"),
        ("images/x.png", "masks/x.png"),
    ],
)
def test_masks_among_the_classes_are_left_out(image, mask):
    touch(*(f"set/{folder}/{name}" for folder in "ab" for name in (image, mask)))
    assert read("set") == {f"set/a/{image}": "a", f"set/b/{image}": "b"}
    assert [item.path for item in read_labels("set").files.skipped] == [f"a/{mask}", f"b/{mask}"]
    with pytest.raises(UserError, match="--task segment"):
        read("set/a")


@pytest.mark.parametrize("column", ["patient_id", "group_id", "Patient ID", "subject", "lesion_id", "StudyInstanceUID"])
def test_a_column_of_sources_is_the_group(column, capsys):
    source = sheet(f"path,label,{column}", "images/{0}.png,{1},p{2}")
    assert read_labels(source).groups.tolist() == ["p1", "p0", "p1", "p0"]
    assert not any(read_labels(source).stated_groups)
    assert f"The column {column} " in capsys.readouterr().err
    assert not any(read_labels(source, hints=Hints(group_column="none")).groups)


def test_the_widest_group_wins_and_is_known_in_any_spelling():
    train = sheet("path,label,slide_id,patient_id", "images/{0}.png,{1},s{0},{2}")
    touch("4.png")
    kept, _ = read_splits(train, write("test.csv", "path,label,patient_id\n4.png,cat,1.0\n"))
    assert list(kept.files) == ["images/1.png", "images/3.png"]


@pytest.mark.parametrize("part", ['"{}.png#xywh={},0,8,8"', "{}.mp4#00000{}", "{}.tif#page=1{}"])
def test_the_parts_of_a_file_are_a_group(part):
    touch(*(f"{folder}/{file}.{ending}" for folder in ".y" for file in "ab" for ending in ("png", "mp4", "tif")))

    def parts(name, *rows):
        lines = (f"{part.format(row[0], row[1])},{row[0]},{row[2:]}\n" for row in rows)
        return write(name, "path,label,group\n" + "".join(lines))

    train = parts("train.csv", "a0", "a1", "b0", "b1")
    a, also_a, b, also_b = read_labels(train).groups
    assert a == also_a != b == also_b and not any(read_labels(train).named_groups)
    assert len(read_splits(train, parts("test.csv", "a2"))[0]) == 2
    assert len(read_splits(train, "test.csv", hints=Hints(group_column="none"))[0]) == 4
    assert len(read_splits(train, parts("y/test.csv", "a2"))[0]) == 4  # another file of the same name
    divided = parts("divided.csv", "a0east", "a1east", "b0north", "b1")
    assert read_labels(divided).groups.tolist() == ["east", "east", "north", "north"]
    assert len(read_splits(divided, parts("test.csv", "a2west"))[0]) == 4
    assert len(read_splits(divided, parts("test.csv", "a2"))[0]) == 2


def test_a_whole_scene_stays_apart_from_its_tiles():
    test = write("test.csv", 'path,label\n"images/0.png#xywh=0,0,8,8",cat\n')
    assert "images/0.png" not in list(read_splits(sheet("path,label", "images/{0}.png,{1}"), test)[0].files)
