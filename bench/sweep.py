#!/usr/bin/env python3
"""Compare the tuned picks with the best of every combination of some choices.

    sweep.py build/bin/kamerton model.gguf pp1024 cpu.task_tokens cpu.task_bands=1,2 chunk=256,512

After the test come the choices: a name alone takes every candidate that `kamerton devices` lists,
and `chunk` is -ub. Flags after `--` go to every run. Each combination is timed once, and the
leaders again until one is left. Since luck helped to pick it, it is then timed afresh, in turns
of three repetitions with the stored profile's picks. Needs only the Python standard library.
"""

import argparse
import math
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from client import split_flags
from compare import Test, json_lines

Picks = tuple[str, ...]  # each is name=candidate


def list_candidates(kamerton: Path, choice: str) -> str:
    """The choice as name=a,b,c."""
    if "=" in choice:
        return choice
    listing = subprocess.check_output([kamerton, "devices"], text=True, stderr=subprocess.DEVNULL)
    match = re.search(rf"^\s+{re.escape(choice)} = (.*)$", listing, re.MULTILINE)
    if not match:
        sys.exit(f"`kamerton devices` lists no choice '{choice}'")
    return f"{choice}={match[1].replace(' | ', ',')}"


def forcing(picks: Picks) -> list[str]:
    flags = ["--no-tune"]
    for pick in picks:
        name, _, candidates = pick.partition("=")
        flags += ["-ub", candidates] if name == "chunk" else ["--set", pick]
    return flags


def picks_of(row: dict[str, float]) -> Picks:
    """A row's choices name the chunk only when tuning has picked it."""
    return tuple(sorted({*str(row["choices"]).split(), f"chunk={row['n_ubatch']}"}))


def rates(bench: list[str], flags: list[str], repetitions: int = 1) -> dict[Picks, float]:
    """The rate of each combination that the flags ask for."""
    rows = json_lines([*bench, *flags, "-r", str(repetitions)])
    return {picks_of(row): row["avg_ts"] for row in rows}


def find_best(bench: list[str], grid: dict[Picks, float], leaders: int) -> Picks:
    """Halves the field in each round, by the mean of the rounds so far."""
    field = sorted(grid, key=grid.__getitem__, reverse=True)[:leaders]
    totals: dict[Picks, float] = defaultdict(float)
    while len(field) > 1:
        for picks in [*field, *reversed(field)]:
            totals[picks] += rates(bench, forcing(picks))[picks]
        field = sorted(field, key=totals.__getitem__, reverse=True)[: len(field) // 2]
    return field[0]


def shares(bench: list[str], best: Picks, turns: int) -> list[float]:
    """The tuned rate over the best's, for each turn. Each goes first in half of them."""
    found = []
    for turn in range(turns):
        order = [[], forcing(best)][:: -1 if turn % 2 else 1]
        rate = {bool(flags): max(rates(bench, flags, 3).values()) for flags in order}
        found.append(rate[False] / rate[True])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kamerton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("test", type=Test.parse, help="as in pp512, tg128 or tg128@4096")
    parser.add_argument("choices", nargs="+", metavar="CHOICE")
    parser.add_argument("--leaders", type=int, default=16, help="combinations timed again")
    parser.add_argument("--turns", type=int, default=30, help="of the tuned picks and the best")
    own, flags = split_flags(sys.argv[1:])
    options = parser.parse_args(own)
    test: Test = options.test
    if test.sequences or options.turns < 2 or options.leaders < 1:
        parser.error("a sweep takes one sequence, two turns or more, and a leader or more")

    prompt, reply = (0, test.tokens) if test.generates else (test.tokens, 0)
    bench = [str(options.kamerton), "bench", "-m", str(options.model), "-o", "jsonl"]
    bench += ["-p", str(prompt), "-n", str(reply), "-d", str(test.depth), *flags]
    (tuned,) = rates(bench, [])
    print("tuned:", *tuned, flush=True)
    choices = tuple(list_candidates(options.kamerton, choice) for choice in options.choices)
    grid = rates(bench, forcing(choices))
    print(f"{len(grid)} combinations: {min(grid.values()):.1f} to {max(grid.values()):.1f} t/s")
    best = find_best(bench, grid, options.leaders)
    print("best:", *best, flush=True)
    found = shares(bench, best, options.turns)
    error = statistics.stdev(found) / math.sqrt(len(found))
    print(f"tuned against best: {statistics.geometric_mean(found):.1%}, standard error {error:.1%}")


if __name__ == "__main__":
    main()
