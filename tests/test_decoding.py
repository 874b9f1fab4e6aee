"""Files as people save them, to the pixels that a viewer shows."""

import io
import os
import struct
import tarfile
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image
from samples import SHARED, pattern, write_classes, write_image

from selftaught import UserError
from selftaught.data import parallel, store
from selftaught.data.files import find_images
from selftaught.data.formats import decode
from selftaught.data.formats.decode import read_header, upright_shape
from selftaught.data.pixels import Pixels
from selftaught.data.store import open_store
from selftaught.data.tiling import in_tiles

PICTURE = (pattern("spots", 0) * 255).astype(np.uint8)
RAMP = np.linspace(0, 1, 256).reshape(16, 16)
# What each EXIF tag undoes
STORED_AS = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def stored(folder, side=16):
    return open_store(find_images(folder), side)


def unit(found):
    return found.images / np.iinfo(found.images.dtype).max


def whole(path, channels=3):
    return Pixels(channels).read(path, None)[0].transpose(1, 2, 0)


def write_pages(path, *pages):
    """Each page is its values and its subfile type."""
    with tifffile.TiffWriter(path) as file:
        for values, kind in pages:
            file.write(values, subfiletype=kind, metadata=None, photometric="mask" if kind == 4 else None)


def scan_of(values, kind="MONOCHROME2", bits=12):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.CTImageStorage
    file.set_pixel_data(values, kind, bits)
    return file


def test_bad_files_are_named_and_hidden_ones_ignored(tmp_path):
    write_classes(tmp_path, 6)
    write_image(tmp_path / "a" / "b" / "c" / "deep", pattern("down", 1)).rename(tmp_path / "a/b/c/PNG INSIDE.JPG")
    for hidden in (".ipynb_checkpoints/x", "__MACOSX/x", "._x"):
        write_image(tmp_path / hidden, pattern("down", 1))
    Image.fromarray(PICTURE).resize((200, 200)).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "gone.png").symlink_to("nowhere.png")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    found = stored(tmp_path)
    reasons = {item.path: item.reason for item in found.files.skipped}
    assert len(found) == 7 and "a/b/c/PNG INSIDE.JPG" in found.files
    assert set(reasons) == {"cut.jpg", "empty.png", "text.png", "gone.png"}
    assert "truncated" in reasons["cut.jpg"] and "empty" in reasons["empty.png"] and "format" in reasons["text.png"]


@pytest.mark.parametrize("tag", STORED_AS)
@pytest.mark.parametrize("kind", ["png", "tif", "deep.tif"])
def test_orientation(tmp_path, tag, kind):
    path, turned = tmp_path / f"a.{kind}", np.ascontiguousarray(STORED_AS[tag](PICTURE))
    if kind == "deep.tif":
        tifffile.imwrite(path, turned.astype(np.uint16) * 257, extratags=[(274, "H", 1, tag)])
    else:
        exif = Image.Exif()
        exif[274] = tag
        Image.fromarray(turned).save(path, exif=exif)
    assert np.array_equal(Pixels(3).read(path, 16)[0], PICTURE.transpose(2, 0, 1))


@pytest.mark.parametrize("kind", ["png", "jpg", "tif", "webp", "avif", "heic"])
def test_a_header_gives_the_upright_shape(tmp_path, kind):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (80, 64)).save(tmp_path / f"a.{kind}", exif=exif.tobytes())
    assert (
        read_header(tmp_path / f"a.{kind}").shape
        == Pixels(3).read(tmp_path / f"a.{kind}", None)[0].shape[1:]
        == (80, 64)
    )


def test_a_png_may_keep_its_orientation_behind_its_pixels(tmp_path):
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.new("RGB", (30, 20)).save(file, "PNG")
    body = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    (tmp_path / "a.png").write_bytes(file.getvalue()[:-12] + chunk + file.getvalue()[-12:])
    assert upright_shape(tmp_path / "a.png") == whole(tmp_path / "a.png").shape[:2] == (30, 20)


def test_damaged_tags_do_not_cost_the_picture(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png", exif=b"Exif\0\0not tags at all")
    assert np.array_equal(stored(tmp_path).images[0], PICTURE.transpose(2, 0, 1))
    # Orientation 6, and a resolution that is text, which Pillow cannot write out again.
    tags = struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
    Image.new("RGB", (30, 20)).save(tmp_path / "b.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags, dpi=(72, 72))
    assert whole(tmp_path / "b.jpg").shape == (30, 20, 3)


def test_heic_is_read_once_its_extra_is_there(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 30, 90))).save(write_classes(tmp_path, 1) / "b.HEIC")
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None)
        assert "pip install pillow-heif" in stored(tmp_path).files.skipped[0].reason
    assert np.abs(stored(tmp_path).images[1].mean((1, 2)) - (200, 30, 90)).max() < 4


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_dicom_is_read_in_its_own_units(tmp_path, kind):
    for name, intercept in (("a", 0), ("b", -1024)):
        values = (RAMP * 2000).astype(np.uint16) - np.int16(intercept)
        file = scan_of((4095 - values if kind == "MONOCHROME1" else values).astype(np.uint16), kind)
        file.RescaleSlope, file.RescaleIntercept = 1, intercept
        file.save_as(tmp_path / f"{name}.dcm", enforce_file_format=True)
    assert np.abs(unit(stored(tmp_path))[:, 0] - RAMP).max() < 1e-3


@pytest.mark.parametrize("start", ["meta", "explicit", "implicit"])
def test_dicom_without_a_preamble(tmp_path, start):
    values = (RAMP * 4095).astype(np.uint16)
    file, path = scan_of(values), tmp_path / "IM1"
    if start == "meta":
        file.save_as(path, enforce_file_format=True)
        path.write_bytes(path.read_bytes()[132:])
    else:
        del file.file_meta
        file.save_as(path, implicit_vr=start == "implicit", little_endian=True)
    assert b"DICM" not in path.read_bytes() and list(stored(tmp_path).files) == ["IM1"]
    assert np.array_equal(decode.decode(path).values[..., 0], values)


@pytest.mark.parametrize("syntax", [pydicom.uid.JPEGLosslessSV1, pydicom.uid.JPEGLSLossless])
def test_dicom_as_archives_compress_it(tmp_path, syntax):
    values = (RAMP * 3000 - 1000).astype(np.int16)
    file, bits = scan_of(values, bits=16), values.view(np.uint16)
    if syntax == pydicom.uid.JPEGLSLossless:
        frame = imagecodecs.jpegls_encode(bits)
    else:
        frame = imagecodecs.ljpeg_encode(bits, bitspersample=16)
    file.PixelData, file.file_meta.TransferSyntaxUID = pydicom.encaps.encapsulate([bytes(frame)]), syntax
    file.RescaleSlope = file.RescaleIntercept = None
    file.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.array_equal(decode.decode(tmp_path / "a.dcm").values[..., 0], values)


def test_files_without_an_extension_count_by_their_content(tmp_path):
    for name in ("IM000001", "1.2.840.113619.7", "DICOMDIR"):
        scan_of((RAMP * 4095).astype(np.uint16)).save_as(tmp_path / name, enforce_file_format=True)
    Image.fromarray(PICTURE).save(tmp_path / "download", "JPEG")
    (tmp_path / "README").write_text("hello")
    (tmp_path / "raw.NEF").touch()
    found = stored(tmp_path).files
    assert list(found) == ["1.2.840.113619.7", "IM000001", "download"]
    assert [item.path for item in found.skipped] == ["raw.NEF"]


def test_single_bits_are_black_and_white(tmp_path):
    np.save(tmp_path / "a.npy", RAMP > 0.5)
    file = scan_of(np.zeros((16, 16), np.uint8), bits=8)
    file.BitsAllocated, file.BitsStored, file.HighBit = 1, 1, 0
    file.PixelData = pydicom.pixels.pack_bits((RAMP > 0.5).astype(np.uint8))
    file.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    for name in ("a.npy", "a.dcm"):
        assert np.array_equal(unit(stored(tmp_path / name))[0, 0], RAMP > 0.5)


def test_arrays_have_their_bands_first_or_last(tmp_path):
    cube = (pattern("down", 0, bands=5) * 255).astype(np.uint8)
    np.save(tmp_path / "first.npy", cube.transpose(2, 0, 1))
    np.save(tmp_path / "last.npy", cube)
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    found = stored(tmp_path)
    assert (found.images == cube.transpose(2, 0, 1)).all() and [item.path for item in found.files.skipped] == [
        "objects.npy"
    ]


def test_too_large_a_file_is_refused_from_its_header(tmp_path):
    options = {"dtype": "uint16", "planarconfig": "contig", "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "scene.tif", shape=(10_000, 10_000, 8), **options)
    tifffile.imwrite(tmp_path / "cube.tif", shape=(4, 4, 513), **options)
    (tmp_path / "wide.ppm").write_bytes(b"P6 30000 20000 255 ")
    (tmp_path / "wider.ppm").write_bytes(b"P6 90000 90000 255 ")
    Image.fromarray(PICTURE).save(tmp_path / "heavy.webp")
    os.truncate(tmp_path / "heavy.webp", 4_000_000_001)
    for name, message in {
        "scene.tif": "800,000,000 values.*--tile",
        "cube.tif": "513 bands",
        "wide.ppm": "30,000 x 20,000 x 3.*--tile",
        "wider.ppm": "smaller scenes",
        "heavy.webp": "4,000,000,001 bytes",
    }.items():
        for read in (read_header, decode.decode):
            with pytest.raises(ValueError, match=message):
                read(tmp_path / name)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_pillows_own_limit_neither_binds_nor_changes(tmp_path, monkeypatch, suffix):
    Image.fromarray(PICTURE).save(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(stored(tmp_path).images[0], PICTURE.transpose(2, 0, 1)) and Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize("top", [4095, 65535])
@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_images_keep_their_contrast_and_their_bits(tmp_path, top, bands, suffix):
    for name, scale in (("bright", 1), ("dim", 1 / 15)):
        values = (np.dstack([RAMP] * bands) * scale * top).round().astype(np.uint16).squeeze()
        imagecodecs.imwrite(tmp_path / f"{name}.{suffix}", values)
    bright, dim = unit(stored(tmp_path))
    assert bright.shape == (bands, 16, 16) and np.abs(bright - RAMP).max() < 1e-3
    assert np.abs(dim - RAMP / 15).max() < 1e-3  # scaled over the set, not by image
    assert len(np.unique(dim)) == 256


def test_files_of_another_depth_are_not_guessed_at(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "8.png")
    tifffile.imwrite(tmp_path / "12.tif", PICTURE.astype(np.uint16) * 16)
    np.save(tmp_path / "gaps.npy", np.where(RAMP > 0, 300 * RAMP, np.nan))
    for name in ("12.tif", "gaps.npy"):
        with pytest.raises(ValueError, match="reads 8-bit images"):
            Pixels(3).read(tmp_path / name, 16)
    with pytest.raises(ValueError, match="it has 8 bits"):
        stored(tmp_path / "12.tif").pixels.read(tmp_path / "8.png", 16)


def test_a_deep_copy_among_8_bit_files_looks_the_same(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "b.tif", PICTURE.astype(np.uint16) * 257, compression="lzw")
    assert np.abs(np.subtract(*unit(stored(tmp_path)))).max() < 1e-4


@pytest.mark.parametrize("layout", ["contig", "separate", "pages", "appended"])
def test_many_bands(tmp_path, layout):
    cube = (pattern("down", 0, bands=13) * 255).astype(np.uint8).transpose(2, 0, 1)
    if layout == "appended":
        for band in cube:
            tifffile.imwrite(tmp_path / "a.tif", band, append=True)
    else:
        values = cube.transpose(1, 2, 0) if layout == "contig" else cube
        planar = None if layout == "pages" else layout
        tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", planarconfig=planar)
    assert np.array_equal(stored(tmp_path).images[0], cube)


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
@pytest.mark.parametrize("layout", ["overviews", "thumbnail first", "unmarked thumbnail", "mask"])
def test_thumbnails_overviews_and_masks_are_no_pages(tmp_path, layout, depth):
    main, small = (PICTURE.astype(depth) * (np.iinfo(depth).max // 255), 0), PICTURE[::4, ::4]
    pages = {
        "overviews": [main, (main[0][::2, ::2], 1), (main[0][::4, ::4], 1)],
        "thumbnail first": [(small[:3], 1), main],
        "unmarked thumbnail": [main, (small, 0)],
        "mask": [main, (RAMP > 0.5, 4)],
    }
    write_pages(tmp_path / "a.tif", *pages[layout])
    assert list(find_images(tmp_path)) == ["a.tif"] and read_header(tmp_path / "a.tif").left_out
    assert np.array_equal(whole(tmp_path / "a.tif"), PICTURE)


def test_pages_of_different_sizes_become_images(tmp_path):
    pages = [PICTURE, PICTURE[:8, :8], PICTURE[::-1], PICTURE[:, :12].astype(np.uint16) * 257]
    write_pages(tmp_path / "a.tif", *((page, 0) for page in pages))
    files = stored(tmp_path).files
    assert list(files) == list(find_images(tmp_path / "a.tif")) == [f"a.tif#page={number}" for number in range(1, 5)]
    for name, page in zip(files, [*pages[:3], PICTURE[:, :12]], strict=True):
        assert np.array_equal(whole(tmp_path / name), page) and upright_shape(tmp_path / name) == page.shape[:2]
    assert np.array_equal(whole(tmp_path / in_tiles(files, 8).name(5)), PICTURE[::-1][:8, :8])
    with pytest.raises(ValueError, match="pages differ in size"):
        whole(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("photometric", "red"), [("separated", (0, 65535, 65535, 0)), ("cielab", (35580, 81 * 256, 70 * 256))]
)
def test_deep_colours_for_print_are_shown_as_colours(tmp_path, photometric, red):
    tifffile.imwrite(tmp_path / "a.tif", np.full((8, 8, len(red)), red, np.uint16), photometric=photometric)
    assert np.abs(stored(tmp_path).images[0].mean((1, 2)) - (255, 0, 0)).max() < 8


def test_premultiplied_alpha_is_transparency(tmp_path):
    values = np.dstack([PICTURE * RAMP[..., None], 255 * RAMP]).round().astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=["assocalpha"])
    on_white = 255 + (PICTURE - 255.0) * RAMP[..., None]
    assert np.abs(stored(tmp_path).images[0].transpose(1, 2, 0) - on_white).max() <= 1


@pytest.mark.parametrize("mark", ["unassalpha", "assocalpha"])
def test_an_infrared_band_marked_as_alpha_is_kept(tmp_path, mark):
    cube = (pattern("down", 0, bands=4) * 255).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", cube, photometric="rgb", extrasamples=[mark])
    assert np.array_equal(stored(tmp_path).images[0], cube.transpose(2, 0, 1))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_transparency_shows_white(tmp_path, suffix):
    Image.fromarray(np.dstack([PICTURE, (RAMP > 0.5) * np.uint8(255)])).save(tmp_path / f"a.{suffix}")
    image = stored(tmp_path).images[0].transpose(1, 2, 0)
    assert (image[:8] == 255).all() and np.array_equal(image[8:], PICTURE[8:])


@pytest.mark.parametrize(
    ("fill", "tag"), [(-1, "-1"), (-3.4028235e38, "-3.4028234663852886e+38"), (-3.4028235e38, None), (-9999, None)]
)
def test_missing_values_do_not_set_the_scale(tmp_path, fill, tag):
    values = (100 + 50 * RAMP).astype(np.float32)
    values[0, 1:5] = np.nan, np.inf, fill, fill
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, tag)] if tag else [])
    image = unit(stored(tmp_path))[0, 0]
    assert not image[0, 1:5].any() and np.abs(image[1:] - RAMP[1:]).max() < 0.01


def test_no_data_with_a_decimal_point_among_integers(tmp_path):
    values = (RAMP * 255).round().astype(np.int16)
    values[0, 1] = -5000
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-5000.0")])
    assert np.abs(unit(stored(tmp_path))[0, 0] - RAMP).max() < 0.01


def test_one_colour_image_among_grey_ones_keeps_its_colour(tmp_path):
    write_classes(tmp_path, 300, bands=1, side=8)
    assert stored(tmp_path).pixels.channels == 1
    Image.fromarray(PICTURE).save(tmp_path / "z.png")
    assert np.array_equal(stored(tmp_path).images[-1], PICTURE.transpose(2, 0, 1))


def test_mixed_bands_name_an_example_of_each(tmp_path):
    write_image(tmp_path / "rgb", pattern("down", 0))
    write_image(tmp_path / "five", pattern("down", 0, bands=5))
    with pytest.raises(UserError, match=r"five\.tif has 5, rgb\.png has 3"):
        stored(tmp_path)


def test_shape_and_statistics(tmp_path):
    Image.new("RGB", (60, 20), (255, 0, 51)).save(tmp_path / "a.png")
    Image.new("RGB", (20, 40), (0, 0, 102)).save(tmp_path / "b.png")
    found = stored(tmp_path)
    assert found.aspects.tolist() == [3, 0.5]
    assert np.allclose(found.statistics(), [(0.5, 0, 0.3), (0.5, 1, 0.1)])


def test_the_store_is_built_once_and_again_when_it_must_be(tmp_path, monkeypatch):
    builds, build = [], store._build
    monkeypatch.setattr(store, "_build", lambda folder, *rest: (builds.append(folder), build(folder, *rest)))
    first = stored(write_classes(tmp_path, 5)).digest
    assert stored(tmp_path).digest == first and len(builds) == 1
    (builds[0] / "images.bin").write_bytes(b"damaged")
    assert stored(tmp_path).digest == first and len(builds) == 2
    write_image(tmp_path / "across" / "000", pattern("down", 77))
    assert stored(tmp_path).digest != first


def test_processes_store_what_threads_do(tmp_path, monkeypatch):
    for name in "ab":
        (write_classes(tmp_path / name, 40) / "bad.png").touch()
    threads = stored(tmp_path / "a")
    monkeypatch.setattr(parallel, "PROCESSES_FROM", 1)
    processes = stored(tmp_path / "b")
    assert (threads.digest, threads.files.skipped) == (processes.digest, processes.files.skipped)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the sample archives beside the checkout")
def test_real_files(tmp_path):
    for name in ("formats", "sentinel2"):
        with tarfile.open(SHARED / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    for folder in ("pngsuite", "bmp", "gif", "jpeg", "webp", "avif", "heic"):
        assert not stored(tmp_path / "formats" / folder).files.skipped
    floats = stored(tmp_path / "formats" / "tiff").files.skipped  # around zero, among 16-bit counts
    assert [item.path for item in floats] == ["10ct_32bit_128.tiff", "rgb32f_color.tiff"]
    turned = unit(stored(tmp_path / "formats" / "exif"))
    assert np.abs(turned - turned[0]).mean((1, 2, 3)).max() < 0.02
    scenes = stored(next(tmp_path.glob("sentinel2*/bands12")), 64)
    assert scenes.images.shape == (5, 12, 64, 64) and min(scenes.statistics()[1]) > 0.03
