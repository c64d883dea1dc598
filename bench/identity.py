#!/usr/bin/env python3
"""Check that speculation changes no reply: neither its text nor a log probability.

    identity.py build/bin/kamerton model.gguf [--drafting='FLAGS'] [-- FLAGS FOR BOTH]

One server has `--spec-type none`. Both take the same varied requests, first one by one and then
four at once. Prompts that run together round differently, so the four find theirs cached. Needs
only the Python standard library.
"""

import argparse
import random
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from client import Json, post, running_server, split_flags

CLIENTS = 4
WORDS = ["red", "old", "new", "river", "stone", "house", "garden", "runs", "over", "the", "and"]
ITEM = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
SCHEMA = {"type": "array", "minItems": 8, "items": ITEM}
TOOL = {"type": "function", "function": {"name": "record", "parameters": ITEM}}
SAMPLERS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 0, "repeat_penalty": 1.05, "presence_penalty": 0.1},
    {"temperature": 0.3, "top_k": 0, "frequency_penalty": 0.05},
    {"temperature": 0.1, "logit_bias": {"40": 2}},
]
FORMS: list[Json] = [
    {},
    {"stop": ["garden runs", "stone stone"]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    {"tools": [TOOL], "tool_choice": "required"},
]


def make_request(number: int, tokens: int) -> Json:
    """Its prompt invites a copy, so that there is something to draft."""
    draw = random.Random(number)
    lines = [f'{{"name": "{" ".join(draw.choices(WORDS, k=4))}"}},' for _ in range(8)]
    text = f"{number}. Repeat these lines exactly:\n" + "\n".join(lines)
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "seed": number}
    scores = {"logprobs": True, "top_logprobs": 3} if number % 3 else {}
    return body | scores | SAMPLERS[number % len(SAMPLERS)] | FORMS[number % len(FORMS)]


def ask(port: int, body: Json) -> tuple[Json, Json]:
    """What must not change, and the timings."""
    answer = post(port, "/v1/chat/completions", body)
    choice: Json = answer["choices"][0]
    for call in choice["message"].get("tool_calls") or []:
        del call["id"]
    return choice, answer["timings"]


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--drafting", type=shlex.split, default=[], help="for the other server")
    parser.add_argument("--requests", type=int, default=200, help="half of them one by one")
    parser.add_argument("--tokens", type=int, default=48, help="the most in a reply")
    return parser.parse_args(arguments)


def main() -> None:
    own, shared_flags = split_flags(sys.argv[1:])
    options = parse_options(own)
    flags = ["-m", str(options.model), "--no-tune", "--no-disk-cache", *shared_flags]
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        plain, drafting = (
            stack.enter_context(running_server(options.kamerton, flags + extra, cache))
            for extra in [["--spec-type", "none"], options.drafting]
        )
        pools = [stack.enter_context(ThreadPoolExecutor(count)) for count in [1, CLIENTS]]
        timings = []
        different = 0
        for first in range(0, options.requests // 2, CLIENTS):
            bodies = [make_request(first + index, options.tokens) for index in range(CLIENTS)]
            for pool in pools:
                expected = list(pool.map(ask, [plain] * CLIENTS, bodies))
                actual = list(pool.map(ask, [drafting] * CLIENTS, bodies))
                different += sum(a[0] != b[0] for a, b in zip(actual, expected, strict=True))
                timings += [figures for _, figures in actual]
    generated, drafted, accepted = (
        sum(figures.get(name, 0) for figures in timings)
        for name in ["predicted_n", "draft_n", "draft_n_accepted"]
    )
    print(f"{different} of {len(timings)} replies differ")
    print(f"{accepted} of {drafted} drafts were accepted, among {generated} tokens")
    sys.exit(different > 0 or accepted == 0)


if __name__ == "__main__":
    main()
