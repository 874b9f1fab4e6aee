"""Shards on S3: real s3fs against moto's server, on loopback."""

import os
import tarfile
from functools import partial

import pytest
import s3fs
from moto.server import ThreadedMotoServer
from samples import same_weights

import selftaught
from selftaught.data.shards import remote

pretrain = partial(selftaught.pretrain, backbone="tiny_0.25x", batch_size=8, steps=3, device="cpu")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """A client of a server with one empty bucket. The keys are made up, and no file or service is asked for others."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    nothing = str(tmp_path_factory.mktemp("aws") / "absent")
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), nothing),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setattr("fsspec.config.conf", {})  # the developer's own may name another server
        patch.setattr(remote, "FIRST_WAIT", 0.001)
        s3fs.S3FileSystem.clear_instance_cache()
        client = s3fs.S3FileSystem(skip_instance_cache=True)
        client.mkdir("shards")
        yield client
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_a_range_is_the_bytes_asked_for(bucket):
    bucket.pipe("shards/digits", b"0123456789")
    file = remote.describe("s3://shards/digits")
    assert (file.size, file.read(0, 10), file.read(3, 7)) == (10, b"0123456789", b"3456")


@pytest.mark.parametrize("pattern", ["{0..1}.tar", "*.tar"])
def test_shards_on_s3_train_as_those_on_disk(pattern, bucket, train, tmp_path):
    for number, kind in enumerate(("across", "down")):
        with tarfile.open(tmp_path / f"{number}.tar", "w") as tar:
            tar.add(train / kind, kind)
        bucket.put(str(tmp_path / f"{number}.tar"), f"shards/train/{number}.tar")
    assert pretrain(f"s3://shards/train/{pattern}", tmp_path / "s3").images == 40
    pretrain(str(tmp_path / pattern), tmp_path / "disk")
    assert same_weights(selftaught.load(tmp_path / "s3"), selftaught.load(tmp_path / "disk"))


def test_a_missing_shard_is_named(bucket, tmp_path):
    with pytest.raises(selftaught.UserError, match=r"Cannot read s3://shards/absent\.tar"):
        pretrain("s3://shards/absent.tar", tmp_path)
