import shutil

import av
import numpy as np
import pytest
import torch
from samples import SHARED, moving_spot, pattern, write_classes, write_image, write_video

import selftaught
from selftaught.data.clips import Clips, find_frames
from selftaught.data.formats import videos
from selftaught.data.store import open_store


def brightening(count):
    return [np.full((32, 32, 3), 0.1 + 0.02 * number) for number in range(count)]


def test_frames_come_in_any_order(tmp_path):
    path = write_video(tmp_path / "a.mp4", brightening(30))
    for number in (3, 20, 20, 7):
        assert np.mean(videos.read_frame(path, number)) / 255 == pytest.approx(0.1 + 0.02 * number, abs=0.01)


def test_a_title_in_another_encoding_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.avi", brightening(5), title="cafe")
    assert path.read_bytes().count(b"cafe") == 1
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert videos.probe(path).frames == 5


def test_videos_among_images_give_frames_and_bad_ones_are_named(tmp_path):
    folder = tmp_path / "mixed"
    write_image(folder / "still", pattern("down", 0))
    write_video(folder / "good #1.MP4", moving_spot(0, 32, side=32))
    write_video(folder / "one.mp4", brightening(1))
    for name, options in (("cut.avi", {}), ("cut.mkv", {}), ("cut.mp4", {"movflags": "faststart"}), ("end.mp4", {})):
        path = write_video(folder / name, (pattern("spots", n, side=32) for n in range(40)), **options)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with av.open(folder / "sound.mp4", "w") as container:
        stream, silence = (
            container.add_stream("aac", rate=8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 4000), "f"), "fltp", "mono"),
        )
        silence.sample_rate = 8000
        container.mux([*stream.encode(silence), *stream.encode()])
    (folder / "list.avi").write_text("ffconcat version 1.0\nfile one.mp4\n")
    done = selftaught.pretrain(folder, tmp_path / "run", backbone="tiny", steps=1)
    reasons = {item.path: item.reason for item in done.skipped}
    assert done.images == 1 + 10 and len(reasons) == 7
    assert all("cut short" in reasons[name] for name in ("cut.avi", "cut.mkv", "cut.mp4", "end.mp4"))
    assert (
        "one frame" in reasons["one.mp4"]
        and "no picture" in reasons["sound.mp4"]
        and "not a video" in reasons["list.avi"]
    )


def test_without_the_extra_a_video_is_named(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", brightening(9))
    monkeypatch.setattr("selftaught.data.formats.raster.has_reader", lambda name: False)
    with pytest.raises(selftaught.UserError, match=r"a\.mp4: .* pip install av"):
        find_frames(tmp_path)


def test_clips_are_drawn_in_order_from_where_there_is_motion(tmp_path):
    for number, frame in enumerate([brightening(1)[0]] * 20 + brightening(12)[1:]):
        write_image(tmp_path / "a" / f"frame{number}", frame)
    write_video(tmp_path / "b.avi", brightening(14))
    store = open_store(find_frames(tmp_path, "clips"), 8)
    clips = Clips(store, torch.device("cpu"), np.arange(len(store)), most_gap=2)
    steps = clips.batch(clips.order(np.random.default_rng(0)))["clip"].float().mean((2, 3, 4)).diff() / 255
    assert (steps > 0.005).all() and set((steps.median(1).values / 0.02).round().tolist()) == {1, 2}


@pytest.mark.skipif(not (SHARED / "video.tar.xz").exists(), reason="needs the HMDB51 clips")
def test_real_clips(tmp_path):
    shutil.unpack_archive(SHARED / "video.tar.xz", tmp_path / "clips", filter="data")
    done = selftaught.pretrain(
        tmp_path / "clips", tmp_path / "run", method="frame-order", backbone="tiny", size=16, steps=1
    )
    assert done.images > 350 and not done.skipped


def test_every_command_reads_a_video_or_names_it(tmp_path):
    images = write_classes(tmp_path / "images", 6)
    clip = write_video(images / "down" / "clip.mp4", moving_spot(0, 14, side=32))
    tuned = selftaught.finetune("random:tiny", images, run := tmp_path / "run", steps=1)
    assert [item.path for item in tuned.skipped] == ["down/clip.mp4"]
    assert selftaught.predict(run, images, tmp_path / "p.csv").images == 10
    assert selftaught.suggest(run, images, tmp_path / "s.csv", count=3).images == 10
    assert selftaught.search(run, images).images == 10
    assert selftaught.search(run, images, query=clip, count=1).matches[1].path == "down/clip.mp4#000003"
