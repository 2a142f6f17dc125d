"""A web server on the loopback address, for the gateway to fetch images from."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileHost(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages = {}
        self.requests = []  # The headers of each.

    @classmethod
    @contextmanager
    def running(cls):
        with cls() as host:
            threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield host
            finally:
                host.shutdown()

    def add(self, body=b"", status=200, headers=None, pause=0, name="127.0.0.1"):
        """Returns the new page's URL. With `pause`, the body comes a byte at a time."""
        path = f"/{len(self.pages)}"
        self.pages[path] = (body, status, headers or {}, pause)
        return f"http://{name}:{self.server_port}{path}"

    def redirect(self, location, **headers):
        return self.add(status=302, headers={"Location": location, **headers})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        body, status, headers, pause = self.server.pages[self.path]
        with suppress(ConnectionError):
            if status:  # Without one, the answer is not HTTP.
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
            for piece in [bytes([byte]) for byte in body] if pause else [body]:
                self.wfile.write(piece)
                time.sleep(pause)

    def log_message(self, *arguments):
        pass
