"""An HTTP proxy in front of one server on loopback, which notes each request, and adds delay and errors.

python tests/support/proxy.py PORT SERVER_PORT SECONDS
"""

import contextlib
import http.client
import http.server
import shutil
import sys
import threading
import time
import urllib.parse
from typing import NamedTuple

ERROR = '<?xml version="1.0" encoding="UTF-8"?><Error><Code>{0}</Code><Message>{0} by the proxy</Message></Error>'
CODES = {400: "ExpiredToken", 403: "AccessDenied", 429: "TooManyRequests", 500: "InternalError", 503: "SlowDown"}
CUT, HANG_UP = "cut the answer short", "hang up with no answer"


class Request(NamedTuple):
    method: str  # as in HTTP; or LIST, or COPY
    path: str
    query: str


class Quiet(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler, port=0, host="127.0.0.1"):
        super().__init__((host, port), handler)
        self.url = f"http://{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, *_):
        """Many tests kill a client."""

    def close(self):
        self.shutdown(), self.server_close()


class Forwarder(Quiet):
    def forward(self):
        proxy, (path, _, query) = self.server, self.path.partition("?")
        method = "COPY" if "x-amz-copy-source" in self.headers else "LIST" if "list-type" in query else self.command
        request = Request(method, urllib.parse.unquote(path), urllib.parse.unquote(query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(request)
        time.sleep(proxy.delay)
        if (fault := proxy.fault(request)) == HANG_UP:
            self.close_connection = True
        elif fault in CODES:
            self.answer(fault, ERROR.format(CODES[fault]).encode())
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.behind)) as connection:
                dropped = ("expect", *proxy.dropped_headers)
                headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
                connection.request(self.command, self.path, body, headers)
                self.relay(connection.getresponse(), is_cut=fault == CUT)

    def relay(self, response, is_cut):
        own = ("connection", "transfer-encoding", "content-length", "date", "server")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in own}
        if not (length := response.getheader("Content-Length")):
            self.answer(response.status, response.read(), headers)
            return
        self.answer(response.status, b"", {**headers, "Content-Length": length})
        if is_cut:
            self.wfile.write(response.read(int(length) // 2))
            self.close_connection = True
        else:
            shutil.copyfileobj(response, self.wfile, 2**20)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy(Server):
    """`fault` gets each request. It may wait, and returns a status, CUT, HANG_UP, or None to let the request pass."""

    def __init__(self, behind, port=0, delay=0, host="127.0.0.1"):
        self.behind, self.delay, self.requests, self.dropped_headers = behind, delay, [], ()
        self.fault = lambda request: None
        super().__init__(Forwarder, port, host)

    def paths(self, method, containing=""):
        return [one.path for one in self.requests if one.method == method and containing in one.path]


if __name__ == "__main__":
    Proxy(int(sys.argv[2]), int(sys.argv[1]), float(sys.argv[3]))
    threading.Event().wait()
