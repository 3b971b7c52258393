"""Serves the live page on loopback. The page polls `/state`, the only path that has data and needs the token."""

import json
import secrets
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import PurePath
from typing import Any, Self, override
from urllib.parse import parse_qsl

from persist.errors import InputError
from persist.motion.display.page_state import PageState, StateRequest

_STATIC_FILES = {
    "/": "page.html",
    "/page.css": "page.css",
    "/page.js": "page.js",
    "/charts.js": "charts.js",
}
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_COMMON_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
}
_LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_SHUTDOWN_POLL_SECONDS = 0.1
_TOKEN_BYTES = 16


class PageServer(ThreadingHTTPServer):
    """Serves in background threads while it is entered as a context manager. `url` contains the token."""

    def __init__(self, port: int, state: PageState) -> None:
        try:
            super().__init__(("127.0.0.1", port), _RequestHandler)
        except OSError as error:
            raise InputError(
                f"cannot listen on port {port} ({error.strerror}); choose another --port"
            ) from None
        self.state = state
        self._token = secrets.token_hex(_TOKEN_BYTES)
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self._token}"

    def is_valid_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(), self._token.encode())

    @override
    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # closing a tab resets its connection
            super().handle_error(request, client_address)

    @override
    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True).start()
        return self

    @override
    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        parameters = dict(parse_qsl(query))
        # Checking the host name prevents DNS rebinding. The port is ignored, since a tunnel changes it.
        host_name = self.headers.get("Host", "").lower().partition(":")[0]
        if host_name not in _LOOPBACK_NAMES:
            self._send_forbidden()
        elif file_name := _STATIC_FILES.get(path):
            body = files("persist.motion.display").joinpath(file_name).read_bytes()
            self._send_body(HTTPStatus.OK, _CONTENT_TYPES[PurePath(file_name).suffix], body)
        elif path != "/state":
            self._send_body(HTTPStatus.NOT_FOUND, "text/plain", b"not found\n")
        elif not self.server.is_valid_token(parameters.get("token", "")):
            self._send_forbidden()
        else:
            request = StateRequest(*(parameters.get(name, "") for name in StateRequest._fields))
            state = self.server.state.encode_state(request)
            self._send_body(HTTPStatus.OK, "application/json", json.dumps(state).encode())

    def _send_forbidden(self) -> None:
        body = b"open the URL that `persist view` printed, including its token\n"
        self._send_body(HTTPStatus.FORBIDDEN, "text/plain", body)

    def _send_body(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        content_headers = {"Content-Type": f"{content_type}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_COMMON_HEADERS | content_headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """Disables the request log, which would print the token several times a second."""
