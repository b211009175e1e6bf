"""HTTP in front of the gateway."""

import json
import re
import subprocess
import time
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

from gateway import Gateway, parse_json
from model import Answer, Fault, Refusal


class Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    gateway: Gateway


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Listener

    def dispatch(self, body: bytes) -> tuple[Answer, Fault]:
        gateway, url = self.server.gateway, urlsplit(self.path)
        try:
            if url.path.startswith("/v1/"):
                return gateway.api(self.command, url.path[3:], url.query, body, self.headers.get("Authorization", ""))
            if found := re.fullmatch(r"(?:/servers/(\d+))?/hetzner/v1/metadata/(.*)", url.path):
                return gateway.metadata(found[1], found[2], self.client_address[0])
            return (200, gateway.control(self.command, url.path.removeprefix("/control/"), parse_json(body))), Fault()
        except Refusal as refusal:
            return refusal.answer, Fault()
        except (KeyError, TypeError, ValueError, OSError, subprocess.CalledProcessError) as error:
            return Refusal(400, "stand_in_error", repr(error)).answer, Fault()

    def serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.gateway.project.lock:
            (status, content), fault = self.dispatch(body)
            is_json = isinstance(content, dict)
            payload = (json.dumps(content) if isinstance(content, dict) else content or "").encode()
            is_limited = self.path.startswith("/v1/") and status != 401 and not isinstance(content, str)
            limits = self.server.gateway.rate_limit_headers() if is_limited else {}
        time.sleep(fault.delay)
        if fault.lose_reply:
            self.close_connection = True
            return
        self.send_response(status)
        kind = "application/json" if is_json else "text/plain"
        for name, value in ({"Content-Type": kind, "Content-Length": len(payload)} | limits).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            pass

    def log_message(self, *_: object) -> None:
        pass
