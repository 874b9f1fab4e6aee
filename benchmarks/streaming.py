"""Images a second that one process can stream from tars on disk, decoding included."""

import argparse
import tarfile

import numpy as np
import torch
from timing import header, row, scratch, timed

from selftaught.data.batches import Images
from selftaught.data.files import find_images
from selftaught.data.shards.index import open_shards
from selftaught.data.shards.stream import Stream, lanes_for
from selftaught.data.store import open_store


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a folder, which each shard holds whole")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--shards", type=int, default=30)
    args = parser.parse_args()
    files = find_images(args.images)
    with scratch() as folder:
        with tarfile.open(folder / "0.tar", "w") as tar:
            for name in files:
                tar.add(files.root / name, name)
        for number in range(1, args.shards):
            (folder / f"{number}.tar").hardlink_to(folder / "0.tar")
        indexing, shards = timed(open_shards, folder / "*.tar")
        store = open_store(shards.sample(), args.size)
        stream = Stream(shards, Images(store, torch.device("cpu")), 256, lanes_for(shards, store.images[0].nbytes))
        order = stream.order(np.random.default_rng(0))
        seconds, _ = timed(lambda: [len(stream.batch(items)) for items in order.reshape(-1, 256)])
    header("Images", "kB each", "Indexing", "Streaming")
    each = sum(file.size for file in shards.files) / len(shards) / 1e3
    row(f"{len(shards):,}", f"{each:.0f}", f"{len(shards) / indexing:,.0f}", f"{len(order) / seconds:,.0f}")


if __name__ == "__main__":
    main()
