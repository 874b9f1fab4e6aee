"""Label images in the browser, while a model learns from them."""

import secrets
import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import selftaught
from selftaught.active.notes import Notes
from selftaught.active.pool import embedding_order, growing, images_to_label, open_encoder
from selftaught.active.record import RECORDS, Record
from selftaught.active.session import Session
from selftaught.commands import command
from selftaught.commands.options import LabelOptions
from selftaught.console import say
from selftaught.data.files import Skipped, report_skipped
from selftaught.engine.signals import handling_stops
from selftaught.errors import unknown
from selftaught.extras import need_extra
from selftaught.features.changes import changes_of
from selftaught.features.plan import DEFAULT_MINUTES
from selftaught.runs.options import PretrainingOptions
from selftaught.runs.outputs import claim
from selftaught.runs.request import Request

ENCODER_OPTIONS = ("backbone", "weights", "size", "tile", "bands", "domain", "device")


@dataclass(frozen=True)
class Labelling:
    """The result of `label`."""

    out: str
    labels: int
    counts: dict[str, int]
    run: str | None  # the folder that Finish wrote
    images: int
    skipped: list[Skipped]


@command(LabelOptions)
def label(options: LabelOptions) -> Labelling:
    """Serve a page on this machine for labelling the images below a folder, until it or Ctrl-C says to stop.

    Each label is written to the CSV `out` at once. If that exists, its labels are carried on from.
    """
    need_extra("label", "starlette", "uvicorn")
    from selftaught.labeller.server import listen, open_in_browser, serving

    if options.task not in RECORDS:
        raise unknown("task to label", options.task, RECORDS)
    changes = changes_of(options.domain)
    shared = {name: getattr(options, name) for name in ENCODER_OPTIONS}
    request = Request.read(PretrainingOptions(**shared))
    sheet = claim(options.out, [".csv"], lambda _: True)  # it is added to, and never replaced
    folder = Path(options.run or sheet.with_name(f"{sheet.stem}-run")).expanduser()
    files = images_to_label(options.images, options.tile, options.seed)
    notes = Notes(sheet)

    with notes.alone(), listen(options.port) as listener:
        record = RECORDS[options.task](sheet, files, notes, options.hints)
        session = Session(record, files, options.seed)
        order = embedding_order(files, record.answers)
        # The address stays the same, so that a page that was left open can hand in its last changes.
        secret = notes.get("secret") or notes.keep("secret", secrets.token_urlsafe(16))
        stops = handling_stops(signal.default_int_handler)
        with suppress(KeyboardInterrupt), stops, serving(session, listener, secret) as address:
            say(f"Label at {address}\nEach label goes into {sheet} at once. Ctrl-C stops.")
            if not options.no_browser:
                open_in_browser(address)
            model, viewed = open_encoder(options.images, request, notes)
            finish = partial(_fit, options, record, folder, shared | {"size": model.preprocessing.size})
            session.work(growing(model, order, viewed, changes), finish)
        session.close()

    if record.sheet.restored:
        say(f"An older copy of {sheet} lacked {record.sheet.restored:,} of your labels. They are back in it.")
    skipped = (session.pool or session).files.skipped
    report_skipped(skipped)
    run = session.finish.folder or None
    return Labelling(str(sheet), record.labelled(), record.counts(), run, len(files), skipped)


def _fit(options: LabelOptions, record: Record, folder: Path, shared: dict[str, Any]) -> Any:
    """Run `fit` as a user would, on the encoder whose features are in the cache."""
    pretrains = options.backbone or options.weights  # which by default takes far longer than a page should wait
    return selftaught.fit(
        options.images,
        record.sheet.path,
        folder,
        task=options.task,
        minutes=options.minutes or (DEFAULT_MINUTES if pretrains else None),
        path_column=options.path_column,
        label_column=record.label_columns(),
        group_column=options.group_column,
        unlabelled=options.unlabelled,
        **shared,
    )
