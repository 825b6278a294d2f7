"""A loopback web server for one folder."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def served(folder, kind="ignores ranges", keep=1.0):
    """Gives its URL, and the list of its requests. It sends only the share `keep` of a file."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if not (path := folder / self.path[1:]).is_file():
                return self.send_error(404)
            data, wanted = path.read_bytes(), re.match(r"bytes=(\d+)-", self.headers["Range"] or "")
            start = int(wanted[1]) if wanted and kind == "serves ranges" else None
            self.send_response(200 if start is None else 206)
            if start is not None:
                self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
            if kind == "claims ranges":
                self.send_header("Accept-Ranges", "bytes")
            if kind not in ("states no length", "never ends"):
                self.send_header("Content-Length", len(data[start:]))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(data[start : int(len(data) * keep)])
                while kind == "never ends":
                    self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
            thread.join()
