#!/usr/bin/env python3
"""Measure transcription by the client's clock, for one recording and for several at once.

    speech.py build/bin/kamerton whisper.bin speech.wav [--peer whisper-server] [-- FLAGS FOR BOTH]

Both servers stay loaded and take turns. Each request uploads the recording to /inference, in
English and with a beam of 5. Needs only the Python standard library.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from client import HOST, OPENER, running_server, split_flags

FIELDS = {"response_format": "json", "language": "en", "beam_size": "5"}


def make_request(port: int, recording: Path) -> urllib.request.Request:
    boundary = uuid.uuid4().hex
    start = f"--{boundary}\r\nContent-Disposition: form-data; "
    fields = "".join(f'{start}name="{name}"\r\n\r\n{value}\r\n' for name, value in FIELDS.items())
    head = f'{fields}{start}name="file"; filename="recording"\r\n\r\n'
    return urllib.request.Request(
        f"http://{HOST}:{port}/inference",
        head.encode() + recording.read_bytes() + f"\r\n--{boundary}--\r\n".encode(),
        {"Content-Type": f"multipart/form-data; boundary={boundary}"},
    )


def transcribe(request: urllib.request.Request) -> None:
    with OPENER.open(request) as response:
        if not json.load(response)["text"].strip():
            sys.exit("a transcript is empty; give a recording of speech")


def milliseconds_for(
    pool: ThreadPoolExecutor, request: urllib.request.Request, count: int
) -> float:
    start = time.perf_counter()
    list(pool.map(transcribe, [request] * count))
    return 1000 * (time.perf_counter() - start)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--peer", type=Path, help="whisper-server, or another build of kamerton")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--repetitions", type=int, default=5, help="after one that is not counted")
    return parser.parse_args(arguments)


def main() -> None:
    own, shared_flags = split_flags(sys.argv[1:])
    options = parse_options(own)
    flags = ["-m", str(options.model), *shared_flags]
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(options.clients))
        requests = []
        for program in filter(None, [options.kamerton, options.peer]):
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            port = stack.enter_context(running_server(program, flags, cache))
            requests.append(make_request(port, options.recording))
        print(f"Medians of {options.repetitions} runs, in ms")
        print(f"{'recordings':<12}{'Kamerton':>10}{'of one':>10}{'peer':>10}{'faster':>10}")
        alone = None
        for count in sorted({1, options.clients}):
            runs = [
                [milliseconds_for(pool, request, count) for request in requests]
                for _ in range(options.repetitions + 1)
            ]
            ours, *theirs = map(statistics.median, zip(*runs[1:], strict=True))
            alone = alone or ours
            peers = "".join(f"{peer:>10.1f}{peer / ours:>9.2f}x" for peer in theirs)
            print(f"{count:<12}{ours:>10.1f}{ours / alone:>9.2f}x{peers}", flush=True)


if __name__ == "__main__":
    main()
