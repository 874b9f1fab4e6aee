"""This module cuts files of many images, WebDataset's tars and Parquet, into blocks that can be read alone."""

import io
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from selftaught.data.files import SUFFIXES, Skipped
from selftaught.data.shards.remote import Remote
from selftaught.errors import require
from selftaught.extras import need_extra

Block = tuple[int, int, int]  # start and end, in a tar's bytes or a Parquet file's row groups; and its images
Named = tuple[str, bytes]
MOST_IMAGES, MOST_BYTES = 128, 2**25  # of a block of a tar
COLUMNS = ("image", "img", "jpg", "png")
UNDECODED = 2**28  # bytes of blocks that a process holds before decoding them
REGROUP = "That is too much to hold. Write them with row_group_size=100."
DAMAGE = tarfile.TarError, OSError, ValueError


def damaged(name: str, error: Exception) -> Skipped:
    """Return the record of a shard or block that `error` made unreadable."""
    return Skipped(name, " ".join(str(error).split()))


class Tar:
    """This reads WebDataset shards. A block is a range of bytes that holds whole samples."""

    @staticmethod
    def blocks(file: Remote) -> Iterator[Block]:
        """Go through the whole tar, and yield its blocks."""
        start = end = count = 0
        with file.open() as content, tarfile.open(fileobj=content, mode="r:") as tar:
            for members in _samples(tar):
                start = start if count else members[0].offset
                end = members[-1].offset_data + members[-1].size
                count += len(members)
                if count >= MOST_IMAGES or end - start >= MOST_BYTES:
                    yield start, end, count
                    count = 0
            content.seek(tar.offset)
            if content.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
                raise tarfile.ReadError(f"it is damaged or cut short at byte {tar.offset:,}")
        if count:
            yield start, end, count

    @staticmethod
    def block_bytes(file: Remote, blocks: int) -> int:
        """Return about how many bytes a block takes at most."""
        return MOST_BYTES

    @staticmethod
    def read(file: Remote, start: int, end: int) -> list[Named]:
        """Return the name and bytes of each image in a block, or none if the tar has changed since it was indexed."""
        content = file.read(start, end) + bytes(2 * tarfile.BLOCKSIZE)  # zeros end a tar
        with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
            return [(m.name, content[m.offset_data : m.offset_data + m.size]) for some in _samples(tar) for m in some]
        return []


def _samples(tar: tarfile.TarFile) -> Iterator[list[tarfile.TarInfo]]:
    """Yield the images of each sample, whose files share a name up to its first dot. 7.jpg hides 7.mask.png."""

    def parts(member: tarfile.TarInfo) -> tuple[str, str, str]:
        folder, _, name = member.name.rpartition("/")
        key, _, ending = name.partition(".")
        return folder, key, ending

    images = (m for m in tar if m.isfile() and m.name.lower().endswith(SUFFIXES) and parts(m)[1])
    for _, group in groupby(images, lambda member: parts(member)[:2]):
        members = list(group)
        plain = [member for member in members if "." not in parts(member)[2]]
        yield from [plain] if plain else ([member] for member in members)  # cat.1.jpg and cat.2.jpg stand alone


class Parquet:
    """This reads Parquet shards. A block is one row group."""

    @staticmethod
    def blocks(file: Remote) -> Iterator[Block]:
        """Return the blocks that the file's footer lists."""
        table, _ = _open_parquet(file)
        counts = (table.metadata.row_group(number).num_rows for number in range(table.num_row_groups))
        return ((number, number + 1, count) for number, count in enumerate(counts) if count)

    @staticmethod
    def block_bytes(file: Remote, blocks: int) -> int:
        """Return the mean bytes of a block, and refuse blocks that are too large to hold."""
        each = file.size // blocks
        require(each <= 2 * UNDECODED, f"These shards have row groups of {each / 1e6:,.0f} MB. {REGROUP}")
        return each

    @staticmethod
    def read(file: Remote, start: int, end: int) -> list[Named] | Skipped:
        """Return the name and bytes of each image in a block, or a `Skipped` if it is damaged."""
        try:
            table, column = _open_parquet(file)
            cells = table.read_row_groups(range(start, end), [column], use_threads=False).column(0).to_pylist()
        except DAMAGE as error:  # the index reads only the footer
            return damaged(f"{file.name}/row group {start}", error)
        first = sum(table.metadata.row_group(number).num_rows for number in range(start))
        contents = (cell["bytes"] if isinstance(cell, dict) else cell for cell in cells)
        return [(f"row {row}", content or b"") for row, content in enumerate(contents, first)]


def _open_parquet(file: Remote) -> tuple[Any, str]:
    """Return the file and its column of images: bytes, or the pairs of bytes and path that Hugging Face writes."""
    need_extra("parquet", "pyarrow")
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file.open(buffer=2**16))
    kinds = {field.name: str(field.type) for field in table.schema_arrow}
    names = [name for name, kind in kinds.items() if re.fullmatch(r"(large_)?binary|struct<.*\bbytes: .*", kind)]
    if not names:
        raise ValueError(f"none of its columns holds the bytes of images: {', '.join(kinds)}")
    return table, min(names, key=lambda name: name.lower() not in COLUMNS)


FORMATS: dict[str, type[Tar | Parquet]] = {".tar": Tar, ".parquet": Parquet}
