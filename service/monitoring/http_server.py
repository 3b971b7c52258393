"""The HTTP server for metrics and probes. It runs beside the service's loop, and knows only its `Health`."""

import contextlib
import logging
import socket
import socketserver
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from persist.errors import InputError
from persist.protocol.address import join_port
from persist.service.monitoring.health import Health, is_live, is_ready
from persist.service.monitoring.metrics import ServiceCollector

log = logging.getLogger("persist.service")

MAX_CONNECTIONS = 32  # each takes a thread, and a descriptor that the service's clients may need
IDLE_TIMEOUT_SECONDS = 10
ACCEPT_RETRY_SECONDS = 0.1
PROBES = {"/live": is_live, "/ready": is_ready}


class MetricsServer(socketserver.ThreadingTCPServer):
    """Answers from its construction until `close`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, health: Health) -> None:
        self.health = health
        self.registry = CollectorRegistry()
        self.registry.register(ServiceCollector(health))
        ProcessCollector(registry=self.registry)
        self._connections: list[socket.socket] = []  # oldest first
        self._is_closing = False
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise InputError(
                f"cannot serve metrics at {join_port(host, port)}: {error.strerror}; give --metrics another address"
            ) from None
        self.url = f"http://{join_port(host, self.server_address[1])}"
        self._thread = threading.Thread(target=self._serve, name="persist-metrics", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._is_closing:  # `serve_forever` would wake up to poll, and take the GIL each time
            self.handle_request()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            # Out of descriptors: trying again at once would take the GIL from the service.
            if not self._is_closing:
                time.sleep(ACCEPT_RETRY_SECONDS)
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """At the limit the oldest connection is closed, so that idle ones cannot block a probe."""
        self._connections = [*(old for old in self._connections if old.fileno() >= 0), request]
        if len(self._connections) > MAX_CONNECTIONS:
            _shut_down_socket(self._connections.pop(0))
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("a request for metrics failed")

    def close(self) -> None:
        self._is_closing = True
        _shut_down_socket(self.socket)  # which ends the thread's wait
        self._thread.join()
        for connection in self._connections:
            _shut_down_socket(connection)
        self.server_close()


def _shut_down_socket(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = IDLE_TIMEOUT_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        content_type = "text/plain; charset=utf-8"
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            status = HTTPStatus.OK
            body = encode(self.server.registry)
        elif path in PROBES:
            state = self.server.health.get_state()
            status = HTTPStatus.OK if PROBES[path](state) else HTTPStatus.SERVICE_UNAVAILABLE
            body = f"{state}\n".encode()
        else:
            status = HTTPStatus.NOT_FOUND
            body = b"ask for /metrics, /live or /ready\n"
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        log.debug("metrics: %r", format % args)
