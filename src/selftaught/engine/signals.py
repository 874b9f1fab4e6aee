"""Ctrl-C, and the SIGTERM that a scheduler sends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling_stops(handler: Any) -> Iterator[None]:
    """Send SIGINT and SIGTERM to `handler` inside the block. Outside the main thread, this does nothing."""
    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {kind: signal.signal(kind, handler) for kind in kinds}
    try:
        yield
    finally:
        for kind, earlier in before.items():
            signal.signal(kind, earlier)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C or SIGTERM sets, so that the loop can stop between steps.

    A second Ctrl-C stops it at once. A second SIGTERM does not: under torchrun or `timeout`, one comes from the
    scheduler and another from the parent.
    """
    stop = threading.Event()

    def request(kind: int, _: object) -> None:
        if stop.is_set() and kind == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with handling_stops(request):
        yield stop
