"""Training from WebDataset and Parquet shards, on disk and on a server that sometimes fails."""

import io
import itertools
import re
import shutil
import tarfile
import threading
from ftplib import FTP
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from fsspec.implementations.ftp import FTPFileSystem
from PIL import Image
from samples import same_weights

import selftaught
from selftaught.data.batches import Images
from selftaught.data.files import find_images
from selftaught.data.shards import containers, remote
from selftaught.data.shards.index import Shards, open_shards
from selftaught.data.shards.stream import Stream
from selftaught.data.store import open_store
from selftaught.engine.step import Stepper

CPU = torch.device("cpu")
pretrain = partial(selftaught.pretrain, backbone="tiny_0.25x", batch_size=8, steps=10, device="cpu")


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setattr(containers, "MOST_IMAGES", 4)
    monkeypatch.setattr(remote, "FIRST_WAIT", 0.001)
    monkeypatch.setattr("fsspec.implementations.http._RETRY_MAX_WAIT", 0, raising=False)  # it tries again by itself


@pytest.fixture(scope="module")
def folder(tmp_path_factory, train):
    """The training images in order, in uneven shards of each format."""
    root, files = tmp_path_factory.mktemp("shards"), find_images(train)
    contents = [(train / name).read_bytes() for name in files]
    for number, part in enumerate((contents[:9], contents[9:40], contents[40:])):
        samples = ([(f"{'long/' * 30}{n}.{end}", c) for end in ("cls", "mask.png", "png")] for n, c in enumerate(part))
        write_tar(root / f"{number}.tar", itertools.chain(*samples))
        images = part if number else [{"bytes": content, "path": "a.png"} for content in part]
        table = pyarrow.table({"hash": [b"0"] * len(part), "image": images})
        pyarrow.parquet.write_table(table, root / f"{number}.parquet", row_group_size=4)
    return root


@pytest.fixture
def server(folder):
    """Of every five requests, one is refused, one is dropped and one is cut short."""

    class Flaky(BaseHTTPRequestHandler):
        turns, down, ranges = {}, False, True

        def do_GET(self):
            path = folder / self.path[1:].partition("?")[0]
            turn = next(self.turns.setdefault((self.path, self.headers["Range"]), itertools.count())) % 5
            if not path.is_file() or self.down or turn == 0:
                return self.send_error(503 if path.is_file() else 404)
            if turn == 1:
                return None
            content = path.read_bytes()
            if span := self.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                content = content[int(span[1]) : int(span[2]) + 1]
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content[: len(content) // 2 if turn == 2 else None] * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        Flaky.url = f"http://127.0.0.1:{running.server_port}"
        yield Flaky
        running.shutdown()


def stream_of(pattern, batch_size, lanes):
    shards = open_shards(pattern)
    return Stream(shards, Images(open_store(shards.sample(), 16), CPU), batch_size, lanes)


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_an_epoch_gives_each_image_once_as_a_folder_would(kind, folder, train):
    stream, stored = stream_of(folder / f"*.{kind}", 10, 3), open_store(find_images(train), 16)
    first, second = (stream.order(np.random.default_rng(seed)) for seed in (0, 1))
    assert sorted(first) == sorted(second) == list(range(60)) and list(first) != list(second)
    for items in second.reshape(-1, 10):
        batch = stream.batch(items)
        assert np.array_equal(batch["images"], stored.images[batch["index"]])
        assert len(stream.held) <= 3 * 3


def test_each_process_reads_only_its_share(folder, monkeypatch):
    asked, read = [], Shards.read
    streams = [stream_of(folder / "*.tar", 10, 2) for _ in range(2)]
    monkeypatch.setattr(Shards, "read", lambda self, block: asked[-1].add(block) or read(self, block))
    for stream, share in zip(streams, (slice(5), slice(5, 10)), strict=True):
        asked.append(set())
        for items in stream.order(np.random.default_rng(0)).reshape(-1, 10):
            stream.batch(items[share])
        stream.pool.shutdown()
    assert len(asked[0] | asked[1]) == 16 and len(asked[0] & asked[1]) <= 3  # at the lanes' ends


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_failing_server_gives_the_same_model_even_after_an_outage(kind, folder, server, tmp_path, monkeypatch):
    straight = pretrain(folder / f"*.{kind}", tmp_path / "local")
    url, take = f"{server.url}/{{0..2}}.{kind}?key=secret", Stepper.forward

    def outage(self, step, steps):
        if step == 4:
            server.down = True
            self.source.held.clear()
        return take(self, step, steps)

    with monkeypatch.context() as patch, pytest.raises(selftaught.UserError, match="Service Unavailable") as error:
        patch.setattr(Stepper, "forward", outage)
        pretrain(url, tmp_path / "far", set={"checkpoint_seconds": 0})
    server.down = False
    assert pretrain(url, tmp_path / "far").images == straight.images == 60
    assert same_weights(selftaught.load(tmp_path / "far"), selftaught.load(tmp_path / "local"))
    assert "secret" not in str(error.value) + "".join(path.read_text() for path in tmp_path.glob("far/r*"))


def test_two_processes_stream(folder, tmp_path):
    done = pretrain(folder / "*.tar", tmp_path / "run", processes=2, steps=9, method="moco-v2")
    assert (done.images, done.steps) == (60, 9)


def test_damage_is_named_and_the_rest_is_used(folder, train, tmp_path, command):
    (shards := tmp_path / "shards").mkdir()
    good = [(f"{path.stem}.png", path.read_bytes()) for path in train.glob("spots/*")]
    write_tar(shards / "a.tar", [("../bad.png", b"text"), ("._1.png", b"text"), *good])
    (shards / "cut.tar").write_bytes((folder / "1.tar").read_bytes()[:20_000])
    pyarrow.parquet.write_table(pyarrow.table({"url": ["a.png"]}), shards / "links.parquet")
    for _ in range(2):
        done = command("pretrain", shards, "--backbone=tiny", "--batch-size=7", "--epochs=1", "--out", tmp_path / "run")
        assert [item["path"] for item in done["skipped"]] == ["cut.tar", "links.parquet", "a.tar/../bad.png"]
    shutil.copy(folder / "0.tar", shards)
    with pytest.raises(selftaught.UserError, match="began with other"):
        pretrain(shards, tmp_path / "run", backbone="tiny", batch_size=7, epochs=1, steps=None, device=None)


def test_a_test_image_in_the_shards_is_not_trained_on(folder, train, tmp_path, monkeypatch):
    sample = Shards.sample
    monkeypatch.setattr(Shards, "sample", lambda self: sample(self).take(np.arange(8)))
    (test := tmp_path / "test").mkdir()
    Image.open(sorted(train.glob("*/*"))[50]).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(test / "flipped.png")
    done = pretrain(folder / "*.tar", tmp_path / "run", method="rotation", test=test)
    assert [item.reason for item in done.skipped] == ["it looks like a test image"] and "10.png" in done.skipped[0].path


def test_no_block_stops_a_run(folder, train, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    good = [(f"cat.{number}.png", path.read_bytes()) for number, path in enumerate(train.glob("spots/*"))]
    write_tar(shards / "a.tar", [*good, ("alone.png", b"text")])
    whole = (folder / "1.parquet").read_bytes()
    start = pyarrow.parquet.read_metadata(folder / "1.parquet").row_group(2).column(1).dictionary_page_offset
    (shards / "page.parquet").write_bytes(whole[:start] + b"\xff" * 20 + whole[start + 20 :])
    (shards / "footer.parquet").write_bytes(whole[:-400] + b"\xff" * 392 + whole[-8:])
    with tarfile.open(shards / "a.tar") as tar:
        start, whole = tar.getmembers()[5].offset, (shards / "a.tar").read_bytes()
    (shards / "header.tar").write_bytes(whole[:start] + b"x" + whole[start + 1 :])
    (shards / "in-header.tar").write_bytes(whole[: start + 100])
    pyarrow.parquet.write_table(pyarrow.table({"images": [[{"bytes": good[0][1]}]]}), shards / "lists.parquet")
    assert open_shards(shards).blocks[:, 3].max() == 4
    done = pretrain(shards, tmp_path / "run", batch_size=13, steps=4)
    refused = ["footer.parquet", "header.tar", "in-header.tar", "lists.parquet"]
    assert {item.path for item in done.skipped} == {*refused, "a.tar/alone.png", "page.parquet/row group 2"}
    assert done.images == 52 and "header.tar" in (tmp_path / "run/report.html").read_text()


def test_a_url_keeps_its_host(monkeypatch):
    monkeypatch.setattr(FTPFileSystem, "_connect", lambda self: setattr(self, "ftp", FTP()))
    assert remote.expand("ftp://127.0.0.1:21/a{0..1}.tar") == [f"ftp://127.0.0.1:21/a{n}.tar" for n in (0, 1)]


def test_refusals(folder, server, train, tmp_path, refusal, monkeypatch):
    def message(*words):
        return refusal(*words, "--backbone=tiny", "--out", tmp_path / "run")

    assert "Not Found" in message("pretrain", f"{server.url}/{{2..3}}.tar")
    assert "There are no .tar" in message("pretrain", tmp_path / "*.tar")
    assert "gunzip" in message("pretrain", tmp_path / "a.tar.gz")
    assert "at will" in message("pretrain", folder / "1.tar", "--method=instdisc")
    assert "Only pretrain" in message("fit", folder, "--train", train)
    assert "secret" not in refusal("embed", "random:tiny", f"{server.url}/a?key=secret", "--out", tmp_path / "a.npz")
    monkeypatch.setattr("selftaught.data.shards.containers.UNDECODED", 100)
    assert "row_group_size" in message("pretrain", folder / "2.parquet")
    server.ranges = False
    assert "range requests" in message("pretrain", f"{server.url}/1.tar")
