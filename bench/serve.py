#!/usr/bin/env python3
"""Measure a server by its clients' clock, beside a peer and beside `kamerton bench`.

    serve.py build/bin/kamerton model.gguf [--peer llama-server] [-- FLAGS FOR BOTH]

Both servers stay loaded and take turns. Requests stream from /completion, with default sampling and
caching. Prompts are random token ids, so only a turn finds anything cached. The disk cache is on,
in a temporary folder. Needs only the Python standard library.
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from client import Json, Stream, running_server, split_flags, stream_all

# Ordinary tokens in every vocabulary.
TOKENS = range(300, 500)
SETTLING_SECONDS = 0.5


def random_tokens(count: int) -> list[int]:
    return random.choices(TOKENS, k=count)


def schema(first_key: str) -> Json:
    """Both a real model and random weights fill it for as long as they are allowed to."""
    properties = {
        first_key: {"enum": ["city", "river", "mountain"]},
        "visited": {"type": "boolean"},
        "rating": {"type": "integer", "minimum": 0, "maximum": 100},
        "description": {"type": "string"},
    }
    item = {"type": "object", "properties": properties, "required": list(properties)}
    return {"json_schema": {"type": "array", "minItems": 50, "items": item}}


def generated(stream: Stream) -> int:
    return int(stream.timings()["predicted_n"])


def decode_rate(port: int, tokens: int, settings: Json) -> float:
    _, [stream] = stream_all(port, [{"prompt": random_tokens(1), "n_predict": tokens} | settings])
    times = stream.event_times()
    return (generated(stream) - 1) / max(times[-1] - times[0], sys.float_info.epsilon)


def seconds_to_first_token(port: int, prompt: list[int], reply_tokens: int) -> float:
    body = {"prompt": prompt, "n_predict": reply_tokens, "ignore_eos": True}
    start, [stream] = stream_all(port, [body])
    stream.timings()
    return stream.event_times()[0] - start


def clients_rate(port: int, options: argparse.Namespace, settings: Json) -> float:
    """Generated tokens a second, from the first request to the last reply's end."""
    body = {"n_predict": options.client_tokens, "ignore_eos": True} | settings
    prompts = [random_tokens(options.client_prompt) for _ in range(options.clients)]
    start, streams = stream_all(port, [body | {"prompt": prompt} for prompt in prompts])
    end = max(stream.event_times()[-1] for stream in streams)
    return sum(map(generated, streams)) / (end - start)


@dataclass(frozen=True)
class Case:
    name: str
    unit: str
    measure: Callable[[int], float]  # takes a port
    bench_flags: tuple[str, ...] = ()  # the same work without a server


def make_cases(options: argparse.Namespace) -> list[Case]:
    histories: dict[int, list[int]] = {}

    def turn(port: int) -> float:
        history = histories.setdefault(port, random_tokens(options.prompt - options.turn))
        history += random_tokens(options.turn)
        return 1000 * seconds_to_first_token(port, history, 16)

    def prompt(port: int) -> float:
        length: int = options.prompt
        return length / seconds_to_first_token(port, random_tokens(length), 1)

    def decode(name: str, settings: Callable[[], Json]) -> Case:
        flags = ("-p", "0", "-n", str(options.generate))
        return Case(name, "t/s", lambda p: decode_rate(p, options.generate, settings()), flags)

    uncached = {"cache_prompt": False}
    return [
        decode("decode", lambda: {"ignore_eos": True}),
        decode("same-schema", lambda: schema("kind")),
        decode("new-schema", lambda: schema(str(time.time_ns()))),
        Case("prompt", "t/s", prompt, ("-p", str(options.prompt), "-n", "0")),
        Case("turn", "ms", turn),
        Case("clients", "t/s", lambda port: clients_rate(port, options, {})),
        Case("clients-uncached", "t/s", lambda port: clients_rate(port, options, uncached)),
    ]


def take_turns(case: Case, ports: list[int]) -> list[float]:
    """A server goes on saving its cache after a reply, which must not slow the other's turn."""
    results = []
    for port in ports:
        time.sleep(SETTLING_SECONDS if len(ports) > 1 else 0)
        results.append(case.measure(port))
    return results


def bench_rate(kamerton: Path, flags: list[str]) -> float:
    command = [str(kamerton.resolve()), "bench", "-o", "json", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"kamerton bench failed:\n{result.stderr}")
    return float(json.loads(result.stdout)[-1]["avg_ts"])


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, help="llama-server, or another build of kamerton")
    parser.add_argument("--peer-flags", type=shlex.split, default=[], help="for the peer alone")
    parser.add_argument("--server-flags", type=shlex.split, default=[], help="not for `bench`")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run only these rows")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--generate", type=int, default=256, help="tokens that one stream decodes")
    parser.add_argument("--prompt", type=int, default=4096, help="also a turn's first history")
    parser.add_argument("--turn", type=int, default=256, help="tokens that a turn adds")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--client-prompt", type=int, default=512)
    parser.add_argument("--client-tokens", type=int, default=128)
    parser.add_argument("--repetitions", type=int, default=5, help="after one that is not counted")
    return parser.parse_args(arguments)


def main() -> None:
    own, shared_flags = split_flags(sys.argv[1:])
    options = parse_options(own)
    cases = make_cases(options)
    if unknown := set(options.only or []) - {case.name for case in cases}:
        sys.exit(f"there is no case {min(unknown)}; choose from {[case.name for case in cases]}")
    cases = [case for case in cases if not options.only or case.name in options.only]
    flags = ["-m", str(options.model), *shared_flags]
    bench = {
        own_flags: bench_rate(options.kamerton, [*flags, *own_flags])
        for own_flags in {case.bench_flags for case in cases if case.bench_flags}
    }

    flags += ["-c", str(options.context), "-np", str(options.clients), *options.server_flags]
    servers = [(options.kamerton, flags)]
    if options.peer:
        servers.append((options.peer, flags + options.peer_flags))
    with ExitStack() as stack:
        ports = [
            stack.enter_context(
                running_server(*server, stack.enter_context(tempfile.TemporaryDirectory()))
            )
            for server in servers
        ]
        print(f"Medians of {options.repetitions} runs")
        print(f"{'':<22}{'Kamerton':>10}{'bench':>10}{'of bench':>10}{'peer':>10}{'faster':>10}")
        for case in cases:
            runs = [take_turns(case, ports) for _ in range(options.repetitions + 1)]
            ours, *theirs = map(statistics.median, zip(*runs[1:], strict=True))
            row = f"{case.name:<17}{case.unit:<5}{ours:>10.1f}"
            alone = bench.get(case.bench_flags)
            row += f"{alone:>10.1f}{ours / alone:>10.1%}" if alone else " " * 20
            for peer in theirs:
                row += f"{peer:>10.1f}{peer / ours if case.unit == 'ms' else ours / peer:>9.2f}x"
            print(row.rstrip(), flush=True)


if __name__ == "__main__":
    main()
