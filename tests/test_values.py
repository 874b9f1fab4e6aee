"""Deep values and transparency: one scene gives one picture, and what cannot be read right is named."""

import json
import runpy
import warnings
from dataclasses import asdict

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from samples import pattern, untrained, write_classes

import selftaught
from selftaught.data.files import find_images
from selftaught.data.pixels import Pixels
from selftaught.data.store import open_store
from selftaught.data.survey import plain_survey, survey
from selftaught.data.tiling import in_tiles
from selftaught.migrations import upgrade_model
from selftaught.model.folder import describe
from selftaught.model.registry import for_training, open_model


def counts(seed, side=32):
    return (200 + 3800 * pattern("spots", seed, side, 1)[..., 0]).astype(np.uint16)


def write(folder, images, **options):
    folder.mkdir(exist_ok=True)
    for number, values in enumerate(images):
        tifffile.imwrite(folder / f"{number}.tif", values, **options)
    return folder


def rule_for(folder, images):
    return survey(find_images(write(folder, images)))


def read(pixels, path, values, side=None, **options):
    tifffile.imwrite(path, values, **options)
    return pixels.read(path, side)[0]


def as_released(pixels):
    """The rule as it is read from a model that release 0.3.0 saved."""
    record = describe(untrained())
    saved = json.loads(json.dumps(asdict(pixels)))
    record["preprocessing"]["pixels"] = {key: saved[key] for key in ("channels", "low", "high", "reads_8_bit", "bands")}
    return Pixels.from_record(upgrade_model(record)["preprocessing"]["pixels"])


UNITS = {
    "counts": lambda x: x,
    "reflectance": lambda x: np.float32(x / 10_000),
    "percent": lambda x: np.float32(x / 100),
    "floats to 255": lambda x: np.float32(x / 10_000 * 255),
    "shifted": lambda x: x << 4,
    "decibels": lambda x: np.float32(10 * np.log10(x / 10_000)),
    "standardised": lambda x: np.float32((x - 2000.0) / 700),
    "kelvin": lambda x: np.float32(273.15 + x / 200),
    "celsius": lambda x: np.float32(x / 200),
}


@pytest.mark.parametrize(
    ("learned", "given"),
    [
        *(("counts", other) for other in ("reflectance", "percent", "shifted", "decibels", "standardised")),
        *(("reflectance", other) for other in ("counts", "floats to 255", "decibels")),
        ("floats to 255", "reflectance"),
        ("shifted", "counts"),
        ("kelvin", "celsius"),
        ("celsius", "kelvin"),
    ],
)
def test_other_units_are_refused_with_both_ranges(tmp_path, learned, given):
    pixels = rule_for(tmp_path / "train", [UNITS[learned](counts(seed)) for seed in range(6)])
    read(pixels, tmp_path / "a.tif", UNITS[learned](counts(9)))
    with pytest.raises(ValueError, match=r"values from \S+ to \S+, but the model learned from \S+ to \S+;"):
        read(pixels, tmp_path / "a.tif", UNITS[given](counts(9)))


@pytest.mark.parametrize("units", ["counts", "reflectance", "shifted"])
def test_dark_bright_and_blank_images_are_read(tmp_path, units):
    pixels = rule_for(tmp_path / "train", [UNITS[units](counts(seed) // 4) for seed in range(6)])
    scene = counts(9) // 4
    for values in (scene // 50, scene * 4 - scene % 3, scene + 3000, scene * 0, scene * 0 + 4095, scene % 2):
        if units != "reflectance" or values.max() > 1:
            read(pixels, tmp_path / "a.tif", UNITS[units](values))
    read(pixels, tmp_path / "a.tif", UNITS[units](scene).astype(np.float32))
    read(pixels, tmp_path / "a.tif", UNITS[units](scene) * np.float32(0.21))


def test_a_saved_model_names_files_in_other_units(tmp_path):
    images = write(tmp_path / "images", map(counts, range(4)))
    selftaught.pretrain(images, tmp_path / "run", backbone="tiny", steps=1)
    tifffile.imwrite(images / "floats.tif", UNITS["reflectance"](counts(0)))
    found = selftaught.load(tmp_path / "run").embed(images)
    assert len(found.paths) == 4 and [item.path for item in found.skipped] == ["floats.tif"]


@pytest.mark.parametrize(("low", "high"), [("reflectance", "counts"), ("counts", "shifted")])
def test_a_set_in_two_units_is_refused(tmp_path, low, high):
    with pytest.raises(selftaught.UserError, match=r"differ in their units: 1\.tif has .*, 0\.tif has"):
        rule_for(tmp_path, [UNITS[high](counts(0)), UNITS[low](counts(1))])


def test_a_model_of_pictures_refuses_floats_around_zero(tmp_path):
    with pytest.raises(ValueError, match="values from -"):
        read(Pixels(1), tmp_path / "a.tif", np.float32(counts(0) / 2000 - 1))


def test_floats_among_pictures_of_8_and_16_bits_look_the_same(tmp_path):
    picture = (counts(0) // 16).astype(np.uint8)
    images = open_store(find_images(write(tmp_path, [picture, picture * np.uint16(257), picture / 255])), 32).images
    assert np.ptp(images, axis=0).max() <= 1


def test_a_preview_does_not_change_the_scale_of_deep_files(tmp_path):
    alone = rule_for(tmp_path, [counts(seed) // 4 + 28_000 for seed in range(24)])
    Image.new("L", (32, 32)).save(tmp_path / "preview.png")
    store = open_store(find_images(tmp_path), 16)
    assert store.pixels == alone and [item.path for item in store.files.skipped] == ["preview.png"]


def noise(seed, spot=None, width=1):
    values = np.random.default_rng(seed).normal(20_000, 5, (384, 384)).astype(np.uint16)
    if spot:
        values[101 : 101 + width, 201 : 201 + width] = spot
    return values


@pytest.mark.parametrize(("spot", "width"), [(60_000, 1), (21_000, 3), (100, 2)])
def test_rare_extreme_values_stand_out_from_the_noise(tmp_path, spot, width):
    write(tmp_path, [noise(0), noise(1), noise(2, spot, width)])
    empty, _, marked = open_store(find_images(tmp_path), 48).images.astype(float)
    assert np.abs(marked - empty.mean()).max() > 30 * empty.std()


def test_extreme_values_keep_their_order_and_their_units(tmp_path):
    pixels = rule_for(tmp_path, [noise(0, 60_000), noise(1, 500), noise(2)])
    for spot in (500, 15_000, 25_000, 60_000):
        image = read(pixels, tmp_path / "a.tif", noise(3, spot))
        np.testing.assert_allclose(pixels.in_units(image)[0], noise(3, spot), atol=1)


@pytest.mark.parametrize(("value", "columns"), [(65_535, 0), (65_535, 30), (0, 30), (-32_767, 30)])
def test_hot_pixels_and_fills_leave_the_rest_its_contrast(tmp_path, value, columns):
    scenes = [counts(seed, 128).astype(np.int32) // 4 + 28_000 for seed in range(3)]
    for scene in scenes:
        scene[0, 0] = scene[:, :columns] = value
    image = rule_for(tmp_path, scenes).read(tmp_path / "0.tif", 128)[0][0, :, 32:]
    assert np.ptp(image) > 0.4 and np.corrcoef(image.ravel(), scenes[0][:, 32:].ravel())[0, 1] > 0.999


def test_ordinary_deep_files_are_stored_as_they_were(tmp_path):
    files = find_images(write_classes(tmp_path, 6, bands=5))
    assert open_store(files, 8).digest == open_store(files, 8, plain_survey(files, None)).digest


def gdal(*lines):
    items = (
        f'<Item name="{role.upper()}" sample="{band}" role="{role}">{number}</Item>'
        for band, line in enumerate(lines)
        for role, number in zip(("scale", "offset"), line, strict=True)
    )
    return [(42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>")]


@pytest.mark.parametrize("depth", [np.uint8, np.int16])
@pytest.mark.parametrize("bands", [1, 3, 4])
def test_a_geotiff_is_read_through_its_scale_and_offset(tmp_path, depth, bands):
    stored = (pattern("spots", 0, 32, bands) * 200).astype(depth)
    stored[0, 0] = 255
    lines = np.array([(0.002 * (band + 1), -0.1 * band) for band in range(bands)])
    true = np.where(stored == 255, np.nan, stored * lines[:, 0] + lines[:, 1]).astype(np.float32)
    layout = {"photometric": "rgb" if bands == 3 else "minisblack", "planarconfig": "contig" if bands > 1 else None}
    tifffile.imwrite(tmp_path / "a.tif", true.squeeze(), **layout)
    tifffile.imwrite(tmp_path / "b.tif", stored.squeeze(), extratags=[*gdal(*lines), (42113, "s", 0, "255")], **layout)
    for files, chosen in ((find_images(tmp_path), None), (in_tiles(find_images(tmp_path), 16), (bands,))):
        floats, packed = np.split(open_store(files, 16, bands=chosen).images, 2)
        assert np.abs(floats - packed).max() <= 1


def test_an_earlier_model_ignores_scale_and_offset(tmp_path):
    pixels = as_released(rule_for(tmp_path, [counts(0)]))
    tagged = read(pixels, tmp_path / "a.tif", counts(0), extratags=gdal((1e-4, 0)))
    assert np.array_equal(tagged, pixels.read(tmp_path / "0.tif", None)[0])
    read(pixels, tmp_path / "a.tif", UNITS["reflectance"](counts(0)))


@pytest.mark.parametrize("bands", [3, 4])
@pytest.mark.parametrize("codec", ["jp2", "j2k"])
def test_colour_jpeg_2000_keeps_its_bits(tmp_path, bands, codec):
    values = np.dstack([counts(band) for band in range(bands)])
    (tmp_path / f"a.{codec}").write_bytes(imagecodecs.jpeg2k_encode(values, level=0, codecformat=codec))
    pixels = survey(find_images(tmp_path))
    found = pixels.in_units(pixels.read(tmp_path / f"a.{codec}", None)[0])
    assert np.median(abs(found - values.transpose(2, 0, 1))) < 0.1
    assert as_released(Pixels(3)).read(tmp_path / f"a.{codec}", None)[0].dtype == np.uint8


def group(slope, intercept):
    line, found = pydicom.Dataset(), pydicom.Dataset()
    line.RescaleSlope, line.RescaleIntercept = slope, intercept
    found.PixelValueTransformationSequence = [line]
    return found


def test_dicom_is_rescaled_wherever_it_says_how(tmp_path):
    true = np.stack([counts(0), counts(1)]) // 2 * 2
    encodings = {
        "plain": (true, {}),
        "classic": (true + 1024, {"RescaleSlope": 1, "RescaleIntercept": -1024}),
        "shared": (true + 1024, {"SharedFunctionalGroupsSequence": [group(1, -1024)]}),
        "own": ([true[0] // 2, true[1] + 7], {"PerFrameFunctionalGroupsSequence": [group(2, 0), group(1, -7)]}),
        "dose": (true * 4, {"DoseGridScaling": 0.25}),
    }
    for name, (values, tags) in encodings.items():
        file = pydicom.Dataset()
        file.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
        file.set_pixel_data(np.array(values), "MONOCHROME2", 16)
        file.update(tags)
        file.save_as(tmp_path / f"{name}.dcm", enforce_file_format=True)
    store = open_store(find_images(tmp_path), 16)
    assert len(store) == 5 and len(set(store.hashes)) == 1


@pytest.mark.parametrize("units", ["counts", "reflectance", "decibels"])
def test_a_stock_model_gives_a_deep_file_one_vector(tmp_path, units):
    images = write(tmp_path / "images", [UNITS[units](counts(0) // 8), UNITS[units](counts(1))])
    for name, source in (("alone", images / "0.tif"), ("together", images)):
        selftaught.embed("random:test_resnet", source, tmp_path / f"{name}.npz", size=224)
    loaded = selftaught.load("random:test_resnet").embed(images).vectors
    assert not np.allclose(*loaded)
    for name in ("alone", "together"):
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npz")["embeddings"][0], loaded[0], atol=1e-5)


def test_a_stock_model_stretches_a_scene_and_not_each_tile(tmp_path):
    pixels = Pixels(1, stretches=True)
    whole = read(pixels, tmp_path / "a.tif", np.hstack([counts(0) // 8, counts(1)]))
    assert np.array_equal(pixels.read(tmp_path / "a.tif#xywh=0,0,32,32", None)[0], whole[..., :32])


def test_a_stock_model_that_is_trained_keeps_brightness(tmp_path):
    files = find_images(write(tmp_path, [counts(0) // 8, counts(0)]))
    pixels = for_training(open_model("random:tiny", files), files).preprocessing.pixels
    assert pixels.read(tmp_path / "0.tif", 8)[0].max() < pixels.read(tmp_path / "1.tif", 8)[0].mean() / 2


def test_training_from_a_stock_model_measures_one_range(tmp_path):
    images = write_classes(tmp_path / "images", 6, bands=5)
    selftaught.finetune("random:tiny", images, tmp_path / "tuned", steps=1)
    selftaught.distill("random:tiny", images, tmp_path / "student", backbone="tiny", steps=1)
    for run in ("tuned", "student"):
        assert selftaught.load(tmp_path / run).preprocessing.pixels == survey(find_images(images))


def write_icon(path, seed, colour=255):
    alpha = (pattern("spots", seed, bands=1) > 0.5).astype(np.uint8) * 255
    rgba = np.dstack([np.full((16, 16, 3), colour, np.uint8), alpha])
    kind = path.name.partition(".")[2]
    if kind == "deep.png":
        path.write_bytes(imagecodecs.png_encode(rgba * np.uint16(257)))
    elif kind == "palette.png":
        image = Image.fromarray(alpha[..., 0] // 255).convert("P")
        image.putpalette([colour] * 6)
        image.save(path, transparency=0)
    else:
        Image.fromarray(rgba).convert("LA" if kind == "grey.png" else "RGBA").save(path, lossless=True)
    return alpha[..., 0] > 0


@pytest.mark.parametrize("colour", [0, 250, 255])
@pytest.mark.parametrize("kind", ["png", "grey.png", "palette.png", "deep.png", "tif", "webp"])
def test_a_drawing_in_the_transparency_shows(tmp_path, kind, colour):
    drawings = [write_icon(tmp_path / f"{seed}.{kind}", seed, colour) for seed in range(2)]
    for pixels in (survey(find_images(tmp_path)), Pixels(3, stretches=True)):
        images = open_store(find_images(tmp_path), 16, pixels).images
        for image, drawing in zip(images[:, 0] / np.iinfo(images.dtype).max, drawings, strict=True):
            assert abs(image[drawing].mean() - image[~drawing].mean()) > 0.9


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_an_alpha_channel_of_zeros_hides_nothing(tmp_path, suffix):
    picture = (pattern("down", 0) * 255).astype(np.uint8)
    Image.fromarray(np.dstack([picture, 0 * picture[..., 0]])).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(Pixels(3).read(tmp_path / f"a.{suffix}", None)[0], picture.transpose(2, 0, 1))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_an_earlier_model_shows_all_transparency_on_white(tmp_path, suffix):
    write_icon(tmp_path / f"a.{suffix}", 0)
    assert as_released(Pixels(3)).read(tmp_path / f"a.{suffix}", 8)[0].min() == 255


@pytest.mark.parametrize("kind", ["icons", "bright", "dark", "both"])
def test_the_exported_script_reads_as_the_model_does(tmp_path, kind):
    spots = {"icons": [], "bright": [60_000, None], "dark": [100, None], "both": [60_000, 100]}[kind]
    images = write(tmp_path / "images", [noise(seed, spot, 2) for seed, spot in enumerate(spots)])
    for seed, colour in enumerate([] if spots else [0, 255]):
        write_icon(images / f"{seed}.png", seed, colour)
    selftaught.pretrain(images, tmp_path / "run", backbone="test_resnet", weights="random", size=32, steps=1)
    script = runpy.run_path(selftaught.export(tmp_path / "run", tmp_path / "out").files[-1])
    pixels = selftaught.load(tmp_path / "run").preprocessing.pixels
    for path in images.iterdir():
        found = script["load_image"](tifffile.imread(path) if spots else path) * script["STD"] + script["MEAN"]
        np.testing.assert_allclose(found, pixels.read(path, 32)[0] / (1 if spots else 255), atol=1e-5)


def test_reading_in_threads_neither_warns_nor_leaves_a_filter(tmp_path, monkeypatch):
    files = find_images(write_classes(tmp_path, 300))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200)
    monkeypatch.setattr("selftaught.data.parallel.cpu_count", lambda: 8)
    with warnings.catch_warnings(action="error"):
        before = list(warnings.filters)
        assert len(open_store(files, 8)) == 300 and warnings.filters == before
