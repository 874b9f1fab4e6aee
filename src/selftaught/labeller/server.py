"""The web server: it hands the page's requests to a session, and answers nobody else."""

import os
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cattrs
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from selftaught.active.pictures import Picture
from selftaught.active.record import Change
from selftaught.active.screens import View
from selftaught.active.session import Session
from selftaught.errors import Damaged, UserError

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8765
OWN_NAMES = (LOOPBACK, "localhost", "[::1]")  # with any port, since a tunnel may change it
PAGE = Path(__file__).parent / "page"
SHARED_STYLE = Path(__file__).parents[1] / "reporting" / "templates" / "style.css"
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# The report holds its own styles, scripts and pictures, so it is given no way to reach the server.
REPORT_POLICY = "sandbox allow-scripts allow-modals; default-src 'unsafe-inline' data:"


@dataclass(frozen=True)
class Changes:
    changes: list[Change]


@dataclass(frozen=True)
class ClassChange:
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Nothing:
    pass


def application(session: Session, secret: str) -> ASGIApp:
    """Return the server's application. All of it lies below `secret`, which other users of the machine do not know."""

    def picture(wanted: Picture) -> Response:
        content, kind = session.picture(wanted)
        return Response(content, media_type=kind, headers={"Cache-Control": "private, max-age=60"})

    def report(_: Nothing) -> Response:
        return FileResponse(session.report(), headers={"Content-Security-Policy": REPORT_POLICY})

    routes = [
        _route("GET", "/", Nothing, lambda _: FileResponse(PAGE / "index.html")),
        _route("GET", "/style.css", Nothing, lambda _: FileResponse(SHARED_STYLE)),
        Mount("/page", StaticFiles(directory=PAGE)),
        _route("GET", "/status", Nothing, lambda _: session.status()),
        _route("GET", "/screen", View, session.screen),
        _route("GET", "/image", Picture, picture),
        _route("GET", "/report", Nothing, report),
        _route("POST", "/changes", Changes, lambda sent: session.change(sent.changes)),
        _route("POST", "/classes", ClassChange, lambda sent: session.change_class(sent.old, sent.new)),
        _route("POST", "/finish", Nothing, lambda _: session.ask_to_finish()),
        _route("POST", "/stop", Nothing, lambda _: session.stop()),
    ]
    return _guarded(Starlette(routes=[Mount(f"/{secret}", routes=routes)]), secret)


def _route(method: str, path: str, kind: type, handle: Callable[[Any], Any]) -> Route:
    """Return a route that reads its query or its JSON as the dataclass `kind`, and answers with what `handle` gives."""
    converter = cattrs.Converter()
    converter.register_structure_hook(bool, lambda value, _: value in (True, "true"))

    async def endpoint(request: Request) -> Response:
        try:
            sent: Any = converter.structure(await request.json() if method == "POST" else request.query_params, kind)
        except (cattrs.BaseValidationError, TypeError, ValueError):
            return PlainTextResponse("The request is malformed.", 400)
        try:
            result = await run_in_threadpool(handle, sent)
        except (Damaged, OSError) as error:  # the page keeps its changes, and tries again
            return PlainTextResponse(str(error), 503)
        except UserError as error:
            return PlainTextResponse(str(error), 400)
        return result if isinstance(result, Response) else JSONResponse(asdict(result) if result else {})

    return Route(path, endpoint, methods=[method])


def _guarded(app: ASGIApp, secret: str) -> Callable[[Scope, Receive, Send], Awaitable[None]]:
    """Refuse requests that lack the secret, that name another host, or that another site's page has sent."""
    refusal = PlainTextResponse("Paste the address that selftaught label printed into the address bar.", 403)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        headers = Headers(scope=scope)
        host = headers.get("host", "")
        is_ours = (
            (host in OWN_NAMES or host.rpartition(":")[0] in OWN_NAMES)
            and headers.get("origin", f"http://{host}") == f"http://{host}"
            and headers.get("sec-fetch-site", "none") in ("none", "same-origin")
            and secrets.compare_digest(ascii(scope["path"][1:].partition("/")[0]), ascii(secret))
        )
        await (app if is_ours else refusal)(scope, receive, send_with_headers)

    return guard


def listen(port: int | None) -> socket.socket:
    """Open a port on loopback. By default it is the same each time, if free, so that an open page finds it again."""
    if port is None:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, USUAL_PORT))
    try:
        return socket.create_server((LOOPBACK, port or 0))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port} ({error.strerror}). Choose another --port.") from None


def open_in_browser(address: str) -> None:
    """Open the page, unless there is no screen: a text browser would take over the terminal."""
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()  # it may wait for the browser


@contextmanager
def serving(session: Session, listener: socket.socket, secret: str) -> Iterator[str]:
    """Serve the page from another thread during the block, and yield its address."""
    app = application(session, secret)
    config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for its second packet
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/{secret}/"
    thread.start()
    try:
        yield address
    finally:
        server.should_exit = True
        thread.join()
