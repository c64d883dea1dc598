#!/usr/bin/env python3
"""Measure Kamerton and llama.cpp side by side, and write a table and a chart.

    compare.py --peer llama.cpp/build/bin/llama-bench model.gguf:pp512,tg128,tg128@16384,tg128x8

After each model come its tests:

    pp512        a prompt of 512 tokens
    tg128        128 generated tokens
    tg128@16384  the same with 16,384 tokens in the cache (pp too)
    tg128x8      8 sequences of 256 tokens each generate 128; needs llama-batched-bench
    start        seconds to the first token, and peak GPU memory; needs llama-completion

The programs take turns for each round, and the mean of the rounds is reported. The peer runs with
flash attention, and its prompts count at the better of -ub 512 and 2048. Needs only the standard
library.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from report import Row, chart, table

PARALLEL_PROMPT = 256
START_CONTEXT = 8192
Figures = dict[str, float]


@dataclass(frozen=True)
class Test:
    name: str
    generates: bool
    tokens: int
    depth: int
    sequences: int

    @staticmethod
    def parse(name: str) -> "Test":
        match = re.fullmatch(r"(pp|tg)(\d+)(?:@(\d+))?|tg(\d+)x(\d+)", name)
        if not match:
            sys.exit(f"unknown test '{name}'; see --help")
        if match[5]:
            return Test(name, True, int(match[4]), PARALLEL_PROMPT, int(match[5]))
        return Test(name, match[1] == "tg", int(match[2]), int(match[3] or 0), 0)


def json_lines(command: list[str]) -> list[dict[str, float]]:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def gpu_mebibytes() -> float:
    """Memory in use on the first GPU, by every process."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


@dataclass
class Program:
    """One of the two engines, with the flags that all its runs take."""

    path: Path
    flags: list[str]
    is_peer: bool

    def command(self, ours: str, theirs: str, model: Path) -> list[str]:
        tool = [str(self.path.with_name(theirs))] if self.is_peer else [str(self.path), ours]
        return [*tool, "-m", str(model), *self.flags]

    def single(self, model: Path, tests: list[Test], repetitions: int) -> Figures:
        """Runs tests of one sequence, which share a depth."""
        prompts = ",".join(str(test.tokens) for test in tests if not test.generates)
        replies = ",".join(str(test.tokens) for test in tests if test.generates)
        command = self.command("bench", self.path.name, model)
        command += ["-p", prompts or "0", "-n", replies or "0", "-d", str(tests[0].depth)]
        command += ["-r", str(repetitions), "-o", "jsonl"]
        if self.is_peer and prompts:
            command += ["-ub", "512,2048"]
        rows = json_lines(command)
        return {
            test.name: max(
                row["avg_ts"]
                for row in rows
                if row["n_gen" if test.generates else "n_prompt"] == test.tokens
            )
            for test in tests
        }

    def parallel(self, model: Path, test: Test) -> Figures:
        command = self.command("bench", "llama-batched-bench", model)
        command += ["-npl", str(test.sequences)]
        if not self.is_peer:
            command += ["-p", str(test.depth), "-n", str(test.tokens), "-r", "1", "-o", "jsonl"]
            return {test.name: json_lines(command)[0]["avg_ts"]}
        context = test.sequences * (test.depth + test.tokens)
        command += ["-npp", str(test.depth), "-ntg", str(test.tokens), "-c", str(context)]
        return {test.name: json_lines([*command, "--output-format", "jsonl"])[0]["speed_tg"]}

    def start(self, model: Path, on_gpu: bool) -> Figures:
        command = self.command("run", "llama-completion", model)
        command += ["-c", str(START_CONTEXT), "-p", "the thin", "-no-cnv", "--no-display-prompt"]
        command += ["-n", str(START_CONTEXT // 2), "--ignore-eos", "-s", "1"]
        idle = gpu_mebibytes() if on_gpu else 0
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            if process.stdout is None or not process.stdout.read(1):
                sys.exit(f"{shlex.join(command)} printed nothing")
            figures = {"first token, s": time.perf_counter() - began}
            if on_gpu:
                process.stdout.read(200)  # By now its graphs and pools exist too.
                figures["GPU memory, MiB"] = gpu_mebibytes() - idle
            process.kill()
        return figures


def measure(programs: list[Program], case: str, options: argparse.Namespace) -> list[Row]:
    path, _, listed = case.rpartition(":")
    model = Path(path)
    if not model.is_file():
        sys.exit(f"'{case}' must be a GGUF file, a colon and its tests")
    names = listed.split(",")
    tests = [Test.parse(name) for name in names if name != "start"]
    by_depth: dict[int, list[Test]] = defaultdict(list)
    for test in tests:
        if not test.sequences:
            by_depth[test.depth].append(test)

    samples: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for program in programs * options.rounds:
        figures: Figures = {}
        for group in by_depth.values():
            figures |= program.single(model, group, options.repetitions)
        for test in tests:
            if test.sequences:
                figures |= program.parallel(model, test)
        if "start" in names:
            figures |= program.start(model, options.device != "CPU")
        print(model.stem, program.path.name, figures, file=sys.stderr)
        for name, value in figures.items():
            samples[name][program.is_peer].append(value)
    return [
        Row(model.stem, name, statistics.mean(ours), statistics.mean(theirs), name in names)
        for name, (ours, theirs) in samples.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", metavar="MODEL:TESTS")
    parser.add_argument("--peer", type=Path, required=True, help="the path of llama-bench")
    parser.add_argument("--kamerton", type=Path, default=Path("build/bin/kamerton"))
    parser.add_argument("--device", default="CUDA0", help="CUDA0 (the default) or CPU")
    parser.add_argument("--flags", default="", help="more flags for both, as in --flags='-t 8'")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--repetitions", type=int, default=3, help="within each round")
    parser.add_argument("--output", type=Path, help="a folder for table.md and chart.svg")
    options = parser.parse_args()

    flags = shlex.split(options.flags)
    layers = [] if "-ngl" in flags else ["-ngl", "0" if options.device == "CPU" else "99"]
    programs = [
        Program(options.kamerton, ["-dev", options.device, *flags], is_peer=False),
        Program(options.peer, [*layers, "-fa", "1", *flags], is_peer=True),
    ]
    rows = [row for case in options.cases for row in measure(programs, case, options)]
    print(table(rows))
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "table.md").write_text(table(rows))
        (options.output / "chart.svg").write_text(chart(rows))


if __name__ == "__main__":
    main()
