#!/usr/bin/env python3
"""Measure what speculation gains on a real model, for a rewritten file and for free prose.

    speculation.py model.gguf 'build/bin/kamerton --spec-type none' build/bin/kamerton ...

Each further argument is a server and its flags. All stay loaded and take turns, with greedy
sampling. Rates are of the reply alone, by the client's clock, and ratios are to the first server's.
Needs only the Python standard library.
"""

import argparse
import shlex
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from client import Json, post, running_server, stream_all

FILE = '''import csv
from collections import defaultdict


def read_orders(path):
    """Yields the customer and the total price of each order in a file."""
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            price = float(row["unit_price"]) * int(row["quantity"])
            yield row["customer"].strip().lower(), price


def best_customers(path, limit=10):
    """Returns those who have spent the most, with what they have spent."""
    totals = defaultdict(float)
    for customer, price in read_orders(path):
        totals[customer] += price
    ranking = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return ranking[:limit]


def print_report(path):
    for place, (customer, total) in enumerate(best_customers(path), start=1):
        print(f"{place:>3}. {customer:<30} {total:>10.2f}")
'''
TASKS = {
    "rewrite": f"```python\n{FILE}```\nRename the variable `totals` to `spent`. "
    "Reply with the whole file, and change nothing else.",
    "prose": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


def measure(port: int, task: str, tokens: int) -> tuple[float, Json]:
    messages = [{"role": "user", "content": task}]
    prompt = post(port, "/apply-template", {"messages": messages})["prompt"]
    _, [stream] = stream_all(port, [{"prompt": prompt, "n_predict": tokens, "temperature": 0}])
    times, timings = stream.event_times(), stream.timings()
    return (timings["predicted_n"] - 1) / (times[-1] - times[0]), timings


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("servers", nargs="+", type=shlex.split)
    parser.add_argument("--only", choices=TASKS)
    parser.add_argument("--tokens", type=int, default=256, help="the most in a reply")
    parser.add_argument("--repetitions", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        common = ["-m", str(options.model), "-c", "2048"]
        ports = [
            stack.enter_context(running_server(Path(program), common + flags, cache))
            for program, *flags in options.servers
        ]
        print(f"Medians of {options.repetitions} runs")
        print(f"{'':<8}{'t/s':>8}{'ratio':>8}{'tokens':>8}{'drafted':>8}{'accepted':>9}")
        for name in [options.only] if options.only else TASKS:
            runs = [
                [measure(port, TASKS[name], options.tokens) for port in ports]
                for _ in range(options.repetitions)
            ]
            for index, (program, *flags) in enumerate(options.servers):
                rate = statistics.median(run[index][0] for run in runs)
                ratio = statistics.median(run[index][0] / run[0][0] for run in runs)
                last = runs[-1][index][1]
                counts = [
                    last.get(key, 0) for key in ["predicted_n", "draft_n", "draft_n_accepted"]
                ]
                figures = "{:>8}{:>8}{:>9}".format(*counts)
                label = shlex.join([Path(program).name, *flags])
                print(f"{name:<8}{rate:>8.1f}{ratio:>7.2f}x{figures}  {label}", flush=True)


if __name__ == "__main__":
    main()
