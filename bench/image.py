#!/usr/bin/env python3
"""Measure from a request with an image to its first token, beside a peer's server.

    image.py build/bin/kamerton model.gguf mmproj.gguf [--peer llama-server] [-- FLAGS FOR BOTH]

Each image is a new PNG file that compresses like a screenshot. "A turn" adds one image of the last
size to a conversation that has some already, and resends those. Both servers are loaded at once,
and take turns. Needs only the Python standard library.
"""

import argparse
import base64
import random
import shlex
import statistics
import struct
import sys
import tempfile
import time
import zlib
from contextlib import ExitStack
from pathlib import Path

from client import Json, post, running_server, split_flags
from serve import SETTLING_SECONDS

LINE_HEIGHT = 24


def draw_png(width: int, height: int) -> bytes:
    """Bands of one colour, each with a few rows of speckles where text would be."""
    rows = []
    for row in range(height):
        if row % LINE_HEIGHT == 0:
            paper = random.randbytes(3)
        inked = random.randrange(width // 2) if row % LINE_HEIGHT < LINE_HEIGHT // 3 else 0
        rows.append(b"\0" + random.randbytes(3 * inked) + paper * (width - inked))
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(rows)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def show(size: str) -> Json:
    width, height = map(int, size.split("x"))
    url = "data:image/png;base64," + base64.b64encode(draw_png(width, height)).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}]
    return {"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}


def ask(port: int, messages: list[Json]) -> tuple[float, int]:
    """The milliseconds, and how many tokens were evaluated."""
    time.sleep(SETTLING_SECONDS)
    start = time.perf_counter()
    reply = post(port, "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    return 1000 * (time.perf_counter() - start), reply["timings"]["prompt_n"]


def report(name: str, ports: list[int], conversations: list[list[Json]]) -> None:
    """The first conversation only warms the servers."""
    rounds = [[ask(port, messages) for port in ports] for messages in conversations][1:]
    line = f"{name:<12}"
    medians = []
    for results in zip(*rounds, strict=True):
        medians.append(statistics.median(milliseconds for milliseconds, _ in results))
        line += f"{medians[-1]:>14.1f}{results[-1][1]:>8}"
    print(line + (f"{medians[0] / medians[1]:>9.1%}" if len(ports) > 1 else ""), flush=True)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model")
    parser.add_argument("projector")
    parser.add_argument("--peer", type=Path, help="llama-server, or another build of kamerton")
    parser.add_argument("--peer-flags", type=shlex.split, default=[], help="for the peer alone")
    parser.add_argument("--server-flags", type=shlex.split, default=[], help="not for the peer")
    parser.add_argument("--sizes", default="448x448,1920x1080,1280x800")
    parser.add_argument("--context", type=int, default=16384)
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--turn", action=argparse.BooleanOptionalAction, default=True)
    return parser.parse_args(arguments)


def main() -> None:
    own, shared_flags = split_flags(sys.argv[1:])
    options = parse_options(own)
    servers = [(options.kamerton, options.server_flags)]
    if options.peer:
        servers.append((options.peer, options.peer_flags))
    flags = ["-m", options.model, "--mmproj", options.projector, "-c", str(options.context)]
    sizes = options.sizes.split(",")
    rounds = range(options.repetitions + 1)
    random.seed(0)
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        ports = [
            stack.enter_context(running_server(program, [*flags, *shared_flags, *extra], cache))
            for program, extra in servers
        ]
        print(f"Medians of {options.repetitions}")
        peer = f"{'peer, ms':>14}{'tokens':>8}{'share':>9}" if options.peer else ""
        print(f"{'':<12}{'Kamerton, ms':>14}{'tokens':>8}{peer}")
        for size in sizes:
            report(size, ports, [[show(size)] for _ in rounds])
        if options.turn:
            answer = {"role": "assistant", "content": "A page."}
            history = [message for _ in rounds for message in (show(sizes[-1]), answer)]
            report("A turn", ports, [history[: 2 * turn + 1] for turn in rounds])


if __name__ == "__main__":
    main()
