"""A file server on loopback that can misbehave as real ones do."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # Name -> bytes.
        self.redirects = {}  # Name -> (status, address).
        self.cuts = []  # For each of the next answers, the bytes after which it ends.
        self.validator = "etag"  # Or "weak", "date" or None.
        self.ranges = self.if_range = self.lengths = True
        self.before_body = lambda: None
        self.requests = []  # (name, the first byte that was asked for).


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:].partition("?")[0]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, start))
        if name in server.redirects:
            status, address = server.redirects[name]
            return self.answer(status, {"Location": address})
        if name not in server.files:
            return self.answer(404, {})
        data = server.files[name]
        tag = f'"{hashlib.sha256(data).hexdigest()[:8]}"'
        headers = {
            "etag": {"ETag": tag},
            "weak": {"ETag": f"W/{tag}"},
            "date": {"Last-Modified": "Wed, 18 Aug 2021 10:00:00 GMT"},
            None: {},
        }[server.validator]
        same = self.headers.get("If-Range") in headers.values() or not server.if_range
        if not (server.ranges and same):
            start = 0
        if start and start >= len(data):
            return self.answer(416, {})
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if server.lengths:
            headers["Content-Length"] = len(data) - start
        self.answer(206 if start else 200, headers)
        server.before_body()
        with suppress(ConnectionError):
            self.wfile.write(data[start:][: server.cuts.pop(0) if server.cuts else None])

    def answer(self, status, headers):
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serve_files():
    with FileServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
