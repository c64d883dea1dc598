#!/usr/bin/env python3
"""Measure how the cost of reading input grows, and how soon input past a limit is refused.

    scaling.py build/bin/kamerton model.gguf [--vocabulary FILE...] [--template FILE...]

Each case runs at one size and at ten times that, and each refusal with the server's memory capped.
No case evaluates more than one reply, so a small model serves. Needs Linux, and only the Python
standard library.
"""

import argparse
import itertools
import json
import random
import resource
import string
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from client import HOST, Json, running_server

MEMORY_CAP = 1 << 30
CHAT = "/v1/chat/completions"
COUNT = "/v1/messages/count_tokens"
HELLO = [{"role": "user", "content": "Hello"}]
ALPHABETS = {
    "letters": string.ascii_lowercase,
    "one letter": "a",
    "digits": string.digits,
    "Chinese": "音叉是一种发声的工具",
    "accents": "\u0301\u0323",
    "spaces": " ",
}


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def report(name: str, size: int, measure: Callable[[int], float]) -> None:
    small, large = measure(size // 10), measure(size)
    print(f"{name:<64}{size:>9}{small * 1000:>9.1f}{large * 1000:>9.1f}{large / small:>7.1f}")


def send(port: int, path: str, body: bytes) -> str:
    """Returns the refusal, or nothing."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{HOST}:{port}{path}", body) as response:
            response.read()
    except urllib.error.HTTPError as error:
        return f"{error.code} {json.load(error)['error']['message']}"
    return ""


def time_request(port: int, path: str, make: Callable[[int], Json], size: int) -> float:
    body = json.dumps(make(size)).encode()
    if refusal := send(port, path, body):
        raise SystemExit(f"{path} refused a size of {size}: {refusal}")
    return best_seconds(lambda: send(port, path, body))


def time_tokenizing(kamerton: Path, vocabulary: Path, alphabet: str, size: int) -> float:
    """Less the time to start and to load the vocabulary."""

    def seconds(text: str) -> float:
        command = [str(kamerton), "tokenize", "-m", str(vocabulary), "--ids", "-bf", "-"]
        data = text.encode()
        return best_seconds(
            lambda: subprocess.run(command, input=data, stdout=subprocess.DEVNULL, check=True)
        )

    letters = size // len(alphabet[0].encode())
    return seconds("".join(random.Random(1).choices(alphabet, k=letters))) - seconds("a")


def chat(count: int) -> Json:
    roles = itertools.islice(itertools.cycle(["user", "assistant"]), count | 1)
    text = "A tuning fork gives one steady note. " * 5
    # Some templates need a tool.
    return tools(1) | {"messages": [{"role": role, "content": text} for role in roles]}


def tools(count: int) -> Json:
    fields = {name: {"type": "string", "description": name} for name in ["path", "old", "new"]}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    offered = [
        {"name": f"edit_{index}", "description": "Edits a file", "input_schema": schema}
        for index in range(count)
    ]
    return {"messages": HELLO, "tools": offered}


def oversized() -> Iterator[tuple[str, Json | bytes]]:
    def asking(**fields: object) -> Json:
        return {"messages": HELLO, "max_tokens": 1} | fields

    yield "JSON, 10 million levels", b"[" * 10_000_000
    yield "JSON, 10 million values", b'{"a":[' + b"0," * 10_000_000 + b"0]}"
    yield "JSON, a million members", {str(index): 0 for index in range(1_000_000)}
    yield "A word of 30 MB", {"messages": [{"role": "user", "content": "ab" * 15_000_000}]}
    yield "A prompt of 30 MB", {"messages": [{"role": "user", "content": "fork " * 6_000_000}]}
    yield "A grammar of 20 MB", asking(grammar="root ::= " + '"a" ' * 5_000_000)
    yield "A grammar, 100,000 levels", asking(grammar="root ::= " + "(" * 100_000)
    yield "A pattern of 500 kB", asking(json_schema={"type": "string", "pattern": "a" * 500_000})
    yield "A million stop strings", asking(stop=["a"] * 1_000_000)
    yield "A million replies", asking(n=1_000_000)


@contextmanager
def memory_cap() -> Iterator[None]:
    """Applies to this process, and so to the servers that it starts."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--vocabulary", type=Path, nargs="*", default=[], help="GGUF files")
    parser.add_argument("--template", type=Path, nargs="*", default=[], help="Jinja files")
    args = parser.parse_args()
    flags = ["-m", str(args.model), "-dev", "CPU", "-c", "4096", "--no-tune"]

    print(f"{'':<64}{'size':>9}{'tenth ms':>9}{'ms':>9}{'ratio':>7}")
    for vocabulary in args.vocabulary:
        for name, alphabet in ALPHABETS.items():
            measure = partial(time_tokenizing, args.kamerton, vocabulary, alphabet)
            report(f"{vocabulary.stem}: {name}", 1_000_000, measure)

    with tempfile.TemporaryDirectory() as cache, memory_cap():
        for template in args.template:
            extra = ["--chat-template-file", str(template)]
            with running_server(args.kamerton, flags + extra, cache) as port:
                report(f"{template.stem}: messages", 1000, partial(time_request, port, COUNT, chat))
                report(f"{template.stem}: tools", 100, partial(time_request, port, COUNT, tools))

        print(f"\n{'Past a limit':<28}{'ms':>7}")
        with running_server(args.kamerton, flags, cache) as port:
            for name, fields in oversized():
                body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
                start = time.perf_counter()
                answer = send(port, CHAT, body) or "accepted"
                print(f"{name:<28}{(time.perf_counter() - start) * 1000:>7.0f}  {answer:.100}")


if __name__ == "__main__":
    main()
