#!/usr/bin/env python3
"""Measure how long after a word is spoken its text arrives, from a pipe and over HTTP.

    live.py build/bin/kamerton ggml-base.bin speech.wav [-- FLAGS FOR BOTH]

The WAV file is sent at the pace of its sound, as a recorder would send it. A word's end is taken
from a transcript of the whole file. Needs only the Python standard library.
"""

import argparse
import difflib
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from pathlib import Path

from client import HOST, running_server, split_flags

Words = list[tuple[str, float]]  # Each with a time, in seconds from the start of the sound.

PIECE_SECONDS = 0.1
# Of silence after the sound, so that the last words do not gain by the stream's end.
TRAILING_SECONDS = 4


def timed(text: str, seconds: float) -> Words:
    return [(word, seconds) for word in re.findall(r"[\w']+", text.lower())]


def read_spoken_words(command: list[str], path: Path) -> Words:
    words = [*command, "-ml", "1", "-sow", "-oj", "-of", "-", str(path)]
    output = subprocess.run(words, check=True, capture_output=True).stdout
    segments = json.loads(output)["transcription"]
    return [word for it in segments for word in timed(it["text"], it["offsets"]["to"] / 1000)]


def record(path: Path, start: float) -> Iterator[bytes]:
    """A header with no length, and then each piece once it has been spoken."""
    with wave.open(str(path)) as sound:
        frame_bytes = sound.getnchannels() * sound.getsampwidth()
        piece_bytes = int(PIECE_SECONDS * sound.getframerate()) * frame_bytes
        samples = sound.readframes(sound.getnframes())
        samples += bytes(TRAILING_SECONDS * sound.getframerate() * frame_bytes)
    file = path.read_bytes()
    yield file[: file.index(b"data")] + b"data\xff\xff\xff\xff"
    for count, first in enumerate(range(0, len(samples), piece_bytes), 1):
        time.sleep(max(start + count * PIECE_SECONDS - time.perf_counter(), 0))
        yield samples[first : first + piece_bytes]


def listen(path: Path, send: Callable[[Iterator[bytes]], None], texts: Iterable[str]) -> Words:
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send, record(path, start))
        words = [word for text in texts for word in timed(text, time.perf_counter() - start)]
        sending.result()
    return words


def through_pipe(command: list[str], path: Path) -> Words:
    with subprocess.Popen(
        [*command, "-np", "-"], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        sink, lines = process.stdin, process.stdout
        assert sink is not None and lines is not None

        def send(pieces: Iterator[bytes]) -> None:
            with sink:
                sink.writelines(pieces)

        return listen(path, send, (line.decode().partition("]")[2] for line in lines))


def over_http(port: int, path: Path) -> Words:
    with socket.create_connection((HOST, port)) as connection:

        def send(pieces: Iterator[bytes]) -> None:
            connection.sendall(
                b"POST /v1/audio/transcriptions?stream=true&language=en HTTP/1.1\r\n"
                b"Host: localhost\r\nContent-Type: audio/wav\r\nTransfer-Encoding: chunked\r\n\r\n"
            )
            for piece in pieces:
                connection.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
            connection.sendall(b"0\r\n\r\n")

        def deltas() -> Iterator[str]:
            response = HTTPResponse(connection)
            response.begin()
            for line in response:
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:")).get("delta", "")

        return listen(path, send, deltas())


def report(name: str, spoken: Words, heard: Words) -> None:
    matcher = difflib.SequenceMatcher(None, [it[0] for it in spoken], [it[0] for it in heard])
    delays = [
        heard[block.b + index][1] - spoken[block.a + index][1]
        for block in matcher.get_matching_blocks()
        for index in range(block.size)
    ]
    print(
        f"{name:<6}{statistics.median(delays):>12.2f}{max(delays):>12.2f}"
        f"{f'{len(delays)} of {len(spoken)}':>14}"
    )


def main() -> None:
    own, flags = split_flags(sys.argv[1:])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model")
    parser.add_argument("recording", type=Path, help="English, in 16-bit WAV")
    options = parser.parse_args(own)
    flags = ["-m", options.model, *flags]
    command = [str(options.kamerton.absolute()), "transcribe", "-bs", "1", *flags]
    spoken = read_spoken_words(command, options.recording)
    print(f"{'':<6}{'median, s':>12}{'longest, s':>12}{'words':>14}")
    report("Pipe", spoken, through_pipe(command, options.recording))
    with (
        tempfile.TemporaryDirectory() as cache,
        running_server(options.kamerton, flags, cache) as port,
    ):
        report("HTTP", spoken, over_http(port, options.recording))


if __name__ == "__main__":
    main()
