"""What the benchmarks share: starting a server on a loopback port, and timing its replies."""

import json
import os
import random
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HOST = "127.0.0.1"
STALL_SECONDS = 600
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_ready(port: int) -> bool:
    try:
        OPENER.open(f"http://{HOST}:{port}/health").close()
    except OSError:
        return False
    return True


@contextmanager
def running_server(program: Path, flags: list[str], cache: str) -> Iterator[int]:
    """Yields the port of a `kamerton serve` or a llama-server that is ready.

    It keeps its cache in that folder.
    """
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [] if program.name.endswith("-server") else ["serve"]
    command = [str(program.absolute()), *words, "--host", HOST, "--port", str(port), *flags]
    folders = {"XDG_CACHE_HOME": f"{cache}/cache", "XDG_STATE_HOME": f"{cache}/state"}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | folders)
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    sys.exit(f"the server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            yield port
        finally:
            process.terminate()
            process.wait()


def post(port: int, path: str, body: Json) -> Json:
    request = urllib.request.Request(f"http://{HOST}:{port}{path}", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with OPENER.open(request) as response:
        answer: Json = json.load(response)
        return answer


def make_messages(port: int, tokens: int) -> list[Json]:
    """A random message that the chat template makes a prompt of about this many tokens."""
    letters = tokens
    while True:
        # Every vocabulary has a token for a digit and for a comma, and few join the two.
        text = ",".join(random.choices("0123456789", k=letters))[:letters]
        messages = [{"role": "user", "content": text}]
        count = post(port, "/v1/messages/count_tokens", {"messages": messages})["input_tokens"]
        if count <= tokens or letters == 1:
            return messages
        letters = max(1, letters - (count - tokens))


@dataclass
class Stream:
    """One reply's bytes and when they came. They are parsed only after the clock has stopped."""

    arrivals: list[tuple[float, bytes]] = field(default_factory=list)

    def timings(self) -> Json:
        text = b"".join(data for _, data in self.arrivals)
        found = re.findall(rb'"timings": ?(\{.*?\})', text)
        if not found:
            sys.exit(f"a request failed: {text[-500:].decode(errors='replace')}")
        timings: Json = json.loads(found[-1])
        return timings

    def event_times(self) -> list[float]:
        """When each event arrived: one for each token, but for split letters, and then the last."""
        return [moment for moment, data in self.arrivals for _ in range(data.count(b"data: "))]


def stream_all(port: int, bodies: list[Json]) -> tuple[float, list[Stream]]:
    """Streams completions, all at once. Returns when that was, and what came back."""
    selector = selectors.DefaultSelector()
    streams = [Stream() for _ in bodies]
    connections = [socket.create_connection((HOST, port)) for _ in bodies]
    start = time.perf_counter()
    for connection, body, stream in zip(connections, bodies, streams, strict=True):
        data = json.dumps(body | {"stream": True}).encode()
        header = f"POST /completion HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
        header += "Content-Type: application/json\r\n"
        connection.sendall(f"{header}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        selector.register(connection, selectors.EVENT_READ, (connection, stream.arrivals))
    while selector.get_map():
        ready = selector.select(STALL_SECONDS)
        if not ready:
            sys.exit("the server stopped answering")
        for key, _ in ready:
            connection, arrivals = key.data
            if data := connection.recv(1 << 16):
                arrivals.append((time.perf_counter(), data))
            else:
                selector.unregister(connection)
                connection.close()
    return start, streams


def split_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The script's own arguments, and those after `--`."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:cut], arguments[cut + 1 :]
