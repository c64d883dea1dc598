#!/usr/bin/env python3
"""Measure what the prompt cache saves, as a client of `kamerton serve` sees it.

    prompt_cache.py repeat build/bin/kamerton model.gguf [--prompt 4000] [-- SERVER FLAGS]
    prompt_cache.py agent build/bin/kamerton model.gguf [--prompt 4000] [-- SERVER FLAGS]

`repeat` times one prompt's first token: cold, again, and after a restart. `agent` counts how much
of a growing conversation is reused on each turn. Needs only the Python standard library.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from client import Json, make_messages, post, running_server, split_flags

CHAT = "/v1/chat/completions"
TURNS = 6
RESULT_TOKENS = 150
TOOL = {"name": "read", "parameters": {"properties": {"path": {"type": "string"}}}}

Start = Callable[[], AbstractContextManager[int]]


def repeat(start: Start, tokens: int) -> None:
    def ask(port: int, name: str, cold: float | None = None) -> float:
        begin = time.perf_counter()
        timings = post(port, CHAT, {"messages": messages, "max_tokens": 1})["timings"]
        seconds = time.perf_counter() - begin
        gain = (cold or seconds) / seconds
        print(f"{name:<18}{timings['prompt_n']:>10}{seconds * 1000:>12.1f}{gain:>9.0f}x")
        return seconds

    print(f"{'':<18}{'evaluated':>10}{'ms':>12}{'sooner':>10}")
    with start() as port:
        messages = make_messages(port, tokens)
        cold = ask(port, "cold")
        ask(port, "repeated", cold)
        reply = post(port, CHAT, {"messages": messages, "max_tokens": 17, "ignore_eos": True})
    with start() as port:
        ask(port, "after a restart", cold)
    print(f"{'one decode step':<18}{1:>10}{reply['timings']['predicted_per_token_ms']:>12.1f}")


def agent(start: Start, tokens: int) -> None:
    """Between turns comes a request for a title, and halfway the server restarts."""
    messages: list[Json] = []
    history = 0

    def text(port: int, length: int) -> str:
        return str(make_messages(port, length)[0]["content"])

    def take_turn(port: int, turn: int) -> None:
        nonlocal history
        body = {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}
        reply = post(port, CHAT, body | {"max_tokens": 8, "ignore_eos": True})
        length, cached = reply["usage"]["prompt_tokens"], reply["timings"]["cache_n"]
        share = f"{min(cached / history, 1):.1%}" if history else ""
        print(f"{turn:>4}{length:>10}{history:>10}{cached:>10}{share:>10}")
        history = length

        call = {"id": f"call{turn:05}", "function": {"name": "read", "arguments": {"path": "a"}}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": text(port, RESULT_TOKENS)}
        messages.extend([reply["choices"][0]["message"] | {"tool_calls": [call]}, result])
        if turn % 2 == 0:
            messages.append({"role": "assistant", "content": "Done."})
            messages.append({"role": "user", "content": "Go on."})
        post(port, CHAT, {"messages": make_messages(port, RESULT_TOKENS), "max_tokens": 4})

    turns = itertools.count(1)
    print(f"{'turn':>4}{'prompt':>10}{'history':>10}{'cached':>10}{'reused':>10}")
    for _ in range(2):
        with start() as port:
            if not messages:
                messages.append({"role": "system", "content": text(port, tokens)})
                messages.append({"role": "user", "content": "Fix the test."})
            for turn in itertools.islice(turns, TURNS // 2):
                take_turn(port, turn)


def main() -> None:
    scenarios = {"repeat": repeat, "agent": agent}
    parser = argparse.ArgumentParser(description="Measure the prompt cache over HTTP.")
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt", type=int, default=4000, help="tokens in the first prompt")
    own, server_flags = split_flags(sys.argv[1:])
    options = parser.parse_args(own)
    flags = ["-m", str(options.model), *server_flags]
    with tempfile.TemporaryDirectory() as cache:
        scenarios[options.scenario](
            lambda: running_server(options.kamerton, flags, cache), options.prompt
        )


if __name__ == "__main__":
    main()
