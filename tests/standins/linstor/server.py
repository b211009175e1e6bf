"""HTTP, with or without TLS."""

import json
import socket
import ssl
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

import control
from codes import Answer, Fail, Refusal
from gateway import Gateway


class Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], gateway: Gateway, tls: ssl.SSLContext | None) -> None:
        super().__init__(address, Handler)
        self.gateway, self.tls = gateway, tls
        self.url = f"{'https' if tls else 'http'}://{address[0]}:{self.server_address[1]}"

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = super().get_request()
        if self.tls:
            # The handshake is left to the connection's own thread.
            connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, peer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Listener

    def dispatch(self, content: bytes) -> Answer | None:
        gateway, url = self.server.gateway, urlsplit(self.path)
        try:
            if url.path.startswith("/control/"):
                return 200, control.serve(gateway, self.command, url.path.split("/")[2:], json.loads(content or b"{}"))
            return gateway.serve(self.command, url.path, url.query, content, self.headers.get("Authorization", ""))
        except Refusal as refusal:
            return 400, refusal.entries
        except Exception as error:
            traceback.print_exc()
            return 500, Refusal(Fail.UNKNOWN, f"The stand-in failed: {error!r}").entries

    def serve(self) -> None:
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.gateway.cluster.lock:
            if not (answer := self.dispatch(content)):
                self.close_connection = True
                return
            status, body = answer
            payload = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def handle(self) -> None:
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass
