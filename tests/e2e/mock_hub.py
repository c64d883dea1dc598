"""A model hub on loopback that holds one repository and misbehaves on request."""

import hashlib
import json
import os
import threading
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "owner/model"
PAGE_SIZE = 4


@dataclass
class Request:
    path: str
    file: str | None
    token: str | None
    start: int


class MockHub(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []
        self.listing_changes = {}  # merged into every entry
        self.answer = None  # (status, headers, body) for every request
        self.answers = deque()  # the same, one for each request to come; None for the usual
        self.faults = deque()  # one for each download to come; see Handler.send_file
        self.redirect = None  # another hub's address, for downloads
        self.stalled = threading.Event()
        self.resume = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.resume.set()
        self.shutdown()
        super().__exit__(*exception)

    def become_the_hub(self, monkeypatch, folder):
        """Everything that a pull could read or reach is then the test's own."""
        ours = ("HF_", "HUGGING", "LLAMA_", "MODEL_ENDPOINT", "TRANSFORMERS_OFFLINE")
        for name in list(os.environ):
            if name.upper().startswith(ours) or name.upper().endswith("_PROXY"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", self.url + "/")
        monkeypatch.setenv("HOME", str(folder / "home"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    @property
    def downloads(self):
        return [(request.file, request.start) for request in self.requests if request.file]

    def entry(self, path):
        data = self.files[path]
        git_id = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        entry = {"type": "file", "path": path, "size": len(data), "oid": git_id}
        if path.endswith((".gguf", ".safetensors")):
            lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
            entry |= {"oid": "0" * 40, "lfs": lfs}
        return entry | self.listing_changes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        path = unquote(address.path)
        file = path.split("/", 5)[5] if path.startswith(f"/{REPOSITORY}/resolve/") else None
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        if self.command == "GET":
            hub.requests.append(Request(path, file, self.headers["Authorization"], start))
        if answer := (hub.answers.popleft() if hub.answers else hub.answer):
            self.reply(*answer)
        elif file in hub.files and hub.redirect:
            location = f"{hub.redirect}{quote(path)}?signature=1"
            self.reply(302, {"Location": location}, b"Found")
        elif file in hub.files:
            self.send_file(file, start, hub.faults.popleft() if hub.faults else None)
        elif path.startswith("/api/models/owner/old-name/"):
            self.reply(307, {"Location": self.path.replace("owner/old-name", REPOSITORY)}, b"")
        elif path == f"/api/models/{REPOSITORY}/revision/main":
            self.reply(200, {}, json.dumps({"sha": hub.commit}).encode())
        elif path == f"/api/models/{REPOSITORY}/tree/{hub.commit}":
            self.send_page(path, int(parse_qs(address.query).get("cursor", [0])[0]))
        else:
            self.reply(401, {"X-Error-Code": "RepoNotFound"}, b"Repository not found")

    def send_page(self, path, first):
        entries = [
            {"type": "directory", "path": "docs"},
            *map(self.server.entry, self.server.files),
        ]
        end = first + PAGE_SIZE
        link = {"Link": f'<{self.server.url}{path}?cursor={end}>; rel="next"'}
        self.reply(200, link if end < len(entries) else {}, json.dumps(entries[first:end]).encode())

    def send_file(self, file, start, fault):
        hub = self.server
        data, entry = hub.files[file], hub.entry(file)
        start = {"ignore range": 0, "wrong range": start + 1}.get(fault, start)
        body = {"corrupt": data[::-1], "too long": data * 2}.get(fault, data)[start:]
        headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X-Repo-Commit": hub.commit}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if isinstance(fault, int):
            self.reply(fault, {"X-Error-Code": "GatedRepo"} if fault == 403 else {}, b"no")
            return
        sent = len(body) // 2 if fault in ("drop", "stall") else len(body)
        self.reply(206 if start else 200, headers | {"Content-Length": len(body)}, body[:sent])
        self.close_connection = fault == "drop"
        if fault == "stall":
            hub.stalled.set()
            hub.resume.wait(60)
            self.wfile.write(body[sent:])
