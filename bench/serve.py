#!/usr/bin/env python3
"""Measure how fast `kamerton serve` generates, as clients see it over HTTP.

    serve.py build/bin/kamerton model.gguf [--clients 32] [-- DEVICE FLAGS]

It runs `kamerton bench` for the rates without a server, then starts one on a free loopback port and
streams chat completions from it. Every prompt is different and uncached, and the disk cache is on,
in a temporary folder. Needs only the Python standard library.
"""

import argparse
import bisect
import json
import os
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HOST = "127.0.0.1"
STALL_SECONDS = 600


def schema_format(first_key: str) -> Json:
    """Both a real model and random weights fill it for as long as they are allowed to."""
    properties = {
        first_key: {"enum": ["city", "river", "mountain"]},
        "visited": {"type": "boolean"},
        "rating": {"type": "integer", "minimum": 0, "maximum": 100},
        "description": {"type": "string"},
    }
    item = {"type": "object", "properties": properties, "required": list(properties)}
    schema = {"type": "array", "minItems": 50, "items": item}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@dataclass
class Stream:
    """One reply's bytes and when they came. They are parsed only after the clock has stopped."""

    arrivals: list[tuple[float, bytes]] = field(default_factory=list)

    def text(self) -> bytes:
        return b"".join(data for _, data in self.arrivals)

    def usage(self) -> Json:
        found = re.search(rb'data: (.*"usage".*)', self.text())
        if found is None:
            sys.exit(f"a request failed: {self.text()[-500:].decode(errors='replace')}")
        usage: Json = json.loads(found[1])["usage"]
        return usage

    def delta_times(self) -> list[float]:
        """When each piece of text arrived. That is one for each token, but for split letters."""
        times, pending = [], b""
        for moment, data in self.arrivals:
            events, _, pending = (pending + data).rpartition(b"\n\n")
            times += [moment] * events.count(b'content":"')
        return times


@contextmanager
def running_server(kamerton: Path, flags: list[str], cache: str) -> Iterator[int]:
    """Yields the port of a server that is ready, and keeps its cache in that folder."""
    command = [str(kamerton.resolve()), "serve", "--host", HOST, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | {"XDG_CACHE_HOME": cache})
        try:
            while not (found := re.search(r"listening on .*:(\d+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(f"the server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            yield int(found[1])
        finally:
            process.terminate()
            process.wait()


def post(port: int, path: str, body: Json) -> Json:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{HOST}:{port}{path}", json.dumps(body).encode()) as response:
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


def stream_all(port: int, bodies: list[Json]) -> tuple[float, list[Stream]]:
    """Sends the requests at once. Returns when that was, and what came back."""
    selector = selectors.DefaultSelector()
    streams = [Stream() for _ in bodies]
    connections = [socket.create_connection((HOST, port)) for _ in bodies]
    start = time.perf_counter()
    for connection, body, stream in zip(connections, bodies, streams, strict=True):
        data = json.dumps(body).encode()
        header = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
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


def decode_rate(streams: list[Stream]) -> float:
    """Tokens a second, from when the last stream starts generating until the first one ends."""
    times = [stream.delta_times() for stream in streams]
    begin, end = max(t[0] for t in times), min(t[-1] for t in times)
    if end <= begin:
        return float("nan")
    tokens = 0.0
    for stream, moments in zip(streams, times, strict=True):
        deltas = bisect.bisect_right(moments, end) - bisect.bisect_right(moments, begin)
        tokens += deltas * stream.usage()["completion_tokens"] / len(moments)
    return tokens / (end - begin)


@dataclass(frozen=True)
class Case:
    name: str
    clients: int
    prompt_tokens: int
    settings: Callable[[], Json]
    baseline: float


def measure(port: int, case: Case, reply_tokens: int) -> tuple[float, float, float]:
    """The decode rate, the end-to-end rate of generated tokens, and the mean prompt length."""
    common = {"max_tokens": reply_tokens, "stream": True, "stream_options": {"include_usage": True}}
    bodies = [
        {"messages": make_messages(port, case.prompt_tokens), **common, **case.settings()}
        for _ in range(case.clients)
    ]
    start, streams = stream_all(port, bodies)
    usages = [stream.usage() for stream in streams]
    seconds = max(stream.arrivals[-1][0] for stream in streams) - start
    generated = sum(usage["completion_tokens"] for usage in usages)
    prompt = statistics.mean(usage["prompt_tokens"] for usage in usages)
    return decode_rate(streams), generated / seconds, prompt


def bench_rate(kamerton: Path, flags: list[str]) -> float:
    command = [str(kamerton.resolve()), "bench", "-o", "json", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"kamerton bench failed:\n{result.stderr}")
    return float(json.loads(result.stdout)[-1]["avg_ts"])


def split_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The script's own arguments, and those after `--`."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:cut], arguments[cut + 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure `kamerton serve` over HTTP.")
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=256, help="tokens in, for each client")
    parser.add_argument("--generate", type=int, default=128, help="tokens out, for each client")
    parser.add_argument("--repetitions", type=int, default=3, help="after one that is not counted")
    own, device_flags = split_flags(sys.argv[1:])
    options = parser.parse_args(own)
    clients, prompt, generate = options.clients, options.prompt, options.generate
    flags = ["-m", str(options.model), *device_flags]

    common = [*flags, "-n", str(generate), "-r", str(options.repetitions)]
    alone = bench_rate(options.kamerton, [*common, "-p", "0"])
    together = bench_rate(options.kamerton, [*common, "-p", str(prompt), "-npl", str(clients)])
    cases = [
        Case("one stream", 1, 1, lambda: {"ignore_eos": True}, alone),
        Case("one stream, the same schema", 1, 1, lambda: schema_format("kind"), alone),
        Case("one stream, a new schema", 1, 1, lambda: schema_format(f"{time.time_ns()}"), alone),
        Case(f"{clients} clients", clients, prompt, lambda: {"ignore_eos": True}, together),
    ]
    flags += ["-np", str(clients), "-c", str(clients * (prompt + generate + 64))]
    with (
        tempfile.TemporaryDirectory() as cache,
        running_server(options.kamerton, flags, cache) as port,
    ):
        print(f"Median tokens/s of {options.repetitions} runs, {generate} tokens out")
        print(f"{'':<28}{'tokens in':>10}{'end to end':>12}{'decode':>10}{'bench':>10}{'ratio':>8}")
        for case in cases:
            runs = [measure(port, case, generate) for _ in range(options.repetitions + 1)]
            decode, overall, length = map(statistics.median, zip(*runs[1:], strict=True))
            rates = f"{overall:>12.1f}{decode:>10.1f}{case.baseline:>10.1f}"
            ratio = decode / case.baseline
            print(f"{case.name:<28}{length:>10.0f}{rates}{ratio:>8.1%}", flush=True)


if __name__ == "__main__":
    main()
