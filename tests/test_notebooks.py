"""Images and labels as Python code holds them, answers as tables, and the scikit-learn classifier."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from samples import CLASSES, pattern, read_rows
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import selftaught
from selftaught import UserError
from selftaught.data.formats.decode import decode
from selftaught.data.inputs import as_files
from selftaught.model import Model

pd = pytest.importorskip("pandas")
KINDS = np.arange(18) % 3
BATCH = np.stack([(255 * pattern(CLASSES[kind], seed)).astype(np.uint8) for seed, kind in enumerate(KINDS)])
NAMES = [CLASSES[kind] for kind in KINDS]
QUICK = {"size": 28, "domain": "upright", "device": "cpu"}


@pytest.fixture(scope="module")
def paths(held_out):
    return sorted(held_out.glob("*/*"), key=lambda path: path.name, reverse=True)[:9]


@pytest.fixture(scope="module")
def model(classifier):
    return selftaught.load(classifier)


def stacked(paths):
    return np.stack([np.asarray(Image.open(path)) for path in paths])


FORMS = {
    "texts": lambda paths: np.array(list(map(str, paths))),
    "pictures": lambda paths: map(Image.open, paths),
    "arrays": lambda paths: list(stacked(paths)),
    "batch": stacked,
    "tensor": lambda paths: torch.from_numpy(stacked(paths)).permute(0, 3, 1, 2),
    "batches": lambda paths: torch.from_numpy(stacked(paths)).split(4),
    "mixed": lambda paths: [paths[0], Image.open(paths[1]), *stacked(paths[2:])],
    "frame": lambda paths: pd.DataFrame({"note": "x", "file": paths}, index=range(50, 59)),
    "dict": lambda paths: {f"name {number}": image for number, image in enumerate(stacked(paths))},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gets_the_answers_of_its_files_in_its_order(form, model, classifier, paths, tmp_path):
    one_by_one = np.concatenate([model.predict(path).probabilities for path in paths])
    np.testing.assert_allclose(model.predict(FORMS[form](paths)).probabilities, one_by_one, atol=1e-5)
    selftaught.predict(classifier, FORMS[form](paths), tmp_path / "p.csv")
    written = [float(row["confidence"]) for row in read_rows(tmp_path / "p.csv")]
    np.testing.assert_allclose(written, one_by_one.max(1), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "bands"), [("uint8", 4), ("uint16", 1), ("uint16", 3), ("int16", 12), ("float32", 3), ("float64", 2)]
)
def test_deep_and_many_band_values_arrive_as_from_a_file(dtype, bands, tmp_path):
    values = np.random.default_rng(0).uniform(0, 250 if dtype == "uint8" else 4000, (30, 26, bands)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values.squeeze(), photometric="minisblack", planarconfig="contig")
    files = as_files([values, values.transpose(2, 0, 1)])
    for name in files:
        raster = decode(files.root / name)
        np.testing.assert_array_equal(raster.values, values)
        assert raster._replace(values=0) == decode(tmp_path / "a.tif")._replace(values=0)


def test_floats_from_0_to_1_are_pictures(model, paths):
    floats = torch.from_numpy(stacked(paths)).permute(0, 3, 1, 2) / 255
    np.testing.assert_allclose(model.embed(floats).vectors, model.embed(paths).vectors, atol=1e-4)


@pytest.mark.parametrize(
    ("images", "fix"),
    [
        (BATCH.reshape(18, -1), "reshape the rows"),
        (np.zeros((5, 16, 16), np.uint8), r"\[x\] for one image, or list\(x\)"),
        ([np.zeros((20, 30, 40))], "bands first or last"),
        (BATCH.astype(np.float32), "Give uint8 pixels, or floats from 0 to 1"),
        (BATCH.astype(np.int64), "Give uint8 pixels"),
        ((BATCH / 255 - 0.6) * 2, "not normalised"),
        ([(BATCH[0], "cat")], "without their labels"),
        (pd.DataFrame({"a": [1]}), "None of these columns"),
        ([], "empty"),
    ],
)
def test_what_could_be_misread_is_refused_with_the_fix(images, fix, model, classifier, tmp_path):
    with pytest.raises(UserError, match=fix):
        model.predict(images)
    with pytest.raises(UserError, match=fix):
        selftaught.predict(classifier, images, tmp_path / "p.csv")


def test_an_unusable_item_is_named_and_copies_do_not_outlive_their_answers(model):
    with pytest.raises(UserError, match="item 1 of the images: it has 5 bands"):
        model.embed([BATCH[0], np.zeros((16, 16, 5), np.uint8)])
    folder = Path(str(model.embed(BATCH).files.root))
    gc.collect()
    assert not folder.exists()


def test_answers_and_results_are_tables_of_text(model, paths, tmp_path):
    nasty = tmp_path / "<img src=x>.png"
    nasty.write_bytes(paths[0].read_bytes())
    answers = model.predict([nasty, *paths])
    frame = answers.to_pandas()
    assert frame["label"].tolist() == answers.labels and frame["path"].tolist() == list(map(str, [nasty, *paths]))
    assert frame.equals(pd.DataFrame(answers))
    vectors = model.embed([nasty, *paths])
    np.testing.assert_array_equal(vectors.to_pandas().drop(columns="path"), vectors.vectors)
    for shown in (answers, vectors, selftaught.search(model, [nasty, *paths], query=[paths[0]])):
        assert "&lt;img src=x&gt;.png</td>" in shown._repr_html_() and "<img" not in shown._repr_html_()


def test_the_same_data_resumes_its_run_and_passes_the_encoder_once(stand_in, tmp_path, monkeypatch, capsys):
    labels = [*NAMES[:12], *[None] * 6]
    done = selftaught.fit(BATCH, labels, tmp_path / "run", test=(BATCH[12:, :, ::-1] // 2, NAMES[12:]), **QUICK)
    assert (done.classes, done.labels, done.measured_images) == (list(CLASSES), 12, 6) and "<td" in done._repr_html_()
    page = (tmp_path / "run" / "report.html").read_text()
    assert "data from Python" in page and "/given" not in page
    model = selftaught.load(tmp_path / "run")
    first = model.predict(BATCH)
    pictures = list(map(Image.fromarray, BATCH))
    with monkeypatch.context() as patch:
        patch.setattr(Model, "summary_of", lambda *_: pytest.fail("an image passed through the encoder again"))
        assert model.predict(pictures).labels == first.labels
    capsys.readouterr()
    again = selftaught.fit(pictures, labels, tmp_path / "run", test=(BATCH[12:, :, ::-1] // 2, NAMES[12:]), **QUICK)
    assert again == done and "is finished" in capsys.readouterr().err


LABELS = {
    "frame": lambda paths: pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]}),
    "relative": lambda paths: pd.DataFrame({"file": [p.name for p in paths], "class": [p.parent.name for p in paths]}),
    "dict": lambda paths: {path: path.parent.name for path in paths},
    "series": lambda paths: pd.Series({str(path): path.parent.name for path in paths}),
    "pair": lambda paths: (stacked(paths), [path.parent.name for path in paths]),
}


@pytest.mark.parametrize("form", LABELS)
def test_every_form_of_labels_reaches_its_images(form, run, held_out, paths, tmp_path):
    selftaught.suggest(run, held_out, tmp_path / "s.csv", train=LABELS[form](paths), count=1)
    carried = [row for row in read_rows(tmp_path / "s.csv") if row["label"]]
    expected = {stacked([path]).tobytes(): path.parent.name for path in paths}
    assert {stacked([tmp_path / row["path"]]).tobytes(): row["label"] for row in carried} == expected


def test_labels_that_do_not_line_up_are_refused(train, tmp_path):
    with pytest.raises(UserError, match="18 of images and 3 of label"):
        selftaught.fit(BATCH, NAMES[:3], tmp_path)
    with pytest.raises(UserError, match="does not say of which images"):
        selftaught.fit(train, NAMES, tmp_path)
    with pytest.raises(UserError, match=r"`train`, row \d+: there is no file 'gone.png'"):
        selftaught.fit(train, {"gone.png": "a", "lost.png": "b"}, tmp_path)


@pytest.mark.parametrize("form", ["texts", "batch"])
def test_the_other_commands_take_data(form, run, paths, tmp_path):
    images, steps = FORMS[form](paths), {"steps": 1, "device": "cpu"}
    assert selftaught.inspect(images).images == 9
    assert selftaught.embed(run, images, tmp_path / "e.npz").images == 9
    assert selftaught.adapt(images, tmp_path / "a", weights=run).images == 9
    assert selftaught.pretrain(images, tmp_path / "p", backbone="tiny", **steps).images == 9
    assert selftaught.evaluate(run, (BATCH, KINDS), (images, [CLASSES.index(p.parent.name) for p in paths])).knn > 0.6


def test_the_classifier_is_one_of_scikit_learns(stand_in):
    labels = np.array([10, 2, 7])[KINDS]  # as texts, these sort in another order
    estimator = clone(selftaught.Classifier(**QUICK))
    assert cross_val_score(estimator, BATCH, labels, cv=2, error_score="raise").mean() > 0.7
    fitted = pickle.loads(pickle.dumps(estimator.fit(BATCH, np.where(np.arange(18) < 12, labels, -1))))
    assert fitted.classes_.tolist() == [2, 7, 10] and fitted.result_.labels == 12
    probabilities = fitted.predict_proba(BATCH)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert (fitted.classes_[probabilities.argmax(1)] == fitted.predict(BATCH)).all()
    assert fitted.score(BATCH, labels) > 0.8


def test_the_classifier_keeps_texts_as_they_are_and_learns_from_a_pool(stand_in, held_out):
    labels = [["unlabelled", "=1+1", "NA"][kind] for kind in KINDS[:-1]]
    fitted = selftaught.Classifier(held_out, **QUICK).fit(list(BATCH), [*labels, None])
    assert (fitted.result_.images, fitted.result_.labels) == (48, 17)
    assert fitted.score(BATCH[:-1], labels) > 0.8
