"""What a method is fed: images and the frames of videos, clips, or images beside renders."""

from pathlib import Path

import numpy as np

from selftaught.console import warn
from selftaught.data.batches import Images
from selftaught.data.clips import Clips, find_frames
from selftaught.data.files import Files, find_images
from selftaught.data.renders import WithRenders, read_renders
from selftaught.data.shards.index import Shards, names_shards
from selftaught.data.shards.stream import Stream, lanes_for
from selftaught.data.tiling import in_tiles
from selftaught.engine.distributed import group
from selftaught.engine.monitors import TASK_SAMPLE
from selftaught.errors import require
from selftaught.evaluation.duplicates import fingerprints, has_copy
from selftaught.method import Method
from selftaught.method.pretext.frame_order import FrameOrderSettings
from selftaught.method.pretext.synthetic import SyntheticSettings
from selftaught.workflows.runs import Run
from selftaught.workflows.start import Start, store_like


def unlabelled_files(run: Run, folder: str | Path, kind: type[Method]) -> Files:
    """A run of release 0.1 goes on without the kinds of file that it could not read."""
    require(not names_shards(folder), "Only pretrain reads shards. Run it first, and give its run here as --weights.")
    if run.choose("videos", lambda: not run.resumed):
        return find_frames(folder, kind.reads)
    files = find_images(folder)
    return files.take(np.array([not name.lower().endswith((".heic", ".heif", ".dcm", ".dicom")) for name in files]))


def source_for(method: Method, images: Images) -> Images:
    settings = method.settings
    if isinstance(settings, FrameOrderSettings):
        return Clips(images.store, images.device, images.rows, settings.frame_gap)
    if isinstance(settings, SyntheticSettings) and settings.renders:
        return WithRenders(images, read_renders(Path(settings.renders).expanduser(), method.model.preprocessing.size))
    return images


def stream_for(method: Method, sample: Images, shards: Shards, run: Run) -> Stream:
    at_random = method.needs_refresh(0) or method.needs_refresh(1) or source_for(method, sample) is not sample
    require(not at_random, f"{method.name} looks images up at will, which shards do not allow. Unpack them.")
    run.expect_content("shards", shards.digest())
    fitting = lanes_for(shards, sample.store.images[0].nbytes) * group.size()
    lanes = run.choose("lanes", lambda: fitting)
    if lanes > fitting:
        warn(f"This run began on more processes, so each now holds up to {lanes / fitting:.0f} GB of images.")
    return Stream(shards, sample, method.settings.batch_size, lanes)


def unseen_images(start: Start, files: Files, kind: type[Method]) -> Images:
    """`files`, or a sample of them, less copies of the images that training sees."""
    files = in_tiles(files, start.model.tile)
    store = store_like(start.store, files if kind.reads == "clips" else files.sample(TASK_SAMPLE))
    rows = np.flatnonzero(~has_copy(fingerprints(store.images), fingerprints(start.store.images)))
    if start.shards:
        warn("Copies of the test images are sought only in a sample of the shards. See that the shards hold none.")
    require(len(rows), "Every test image is also among the training images. Test on other images.")
    return Images(store, start.model.device, rows)
