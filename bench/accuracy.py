#!/usr/bin/env python3
"""Hold a device's paths to the accuracy rule, on a model and a text.

    accuracy.py model.gguf text.txt "" "-ub 1" "--set cuda.prefill=int8"

Each argument after the text is a set of flags to try. A path passes if its mean KL divergence from
the reference device is under 0.002 or, with --peer, at most 1.25 times llama.cpp's.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT = 0.002
PEER_FACTOR = 1.25


def output_of(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{shlex.join(command)} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def divergence(command: list[str]) -> float:
    match = re.search(r"Mean\s+KLD:\s+(\S+)", output_of([*command, "--kl-divergence"]))
    if not match:
        sys.exit(f"{shlex.join(command)} printed no divergence")
    return float(match[1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("paths", nargs=argparse.REMAINDER, metavar="FLAGS")
    parser.add_argument("--kamerton", default="build/bin/kamerton")
    parser.add_argument("--peer", help="the path of llama-perplexity")
    parser.add_argument("--device", default="CUDA0")
    parser.add_argument("--cache", default="f16", help="the KV cache's format")
    parser.add_argument("--context", default="512", help="tokens in a chunk")
    parser.add_argument("--chunks", default="2")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        common = ["-m", options.model, "-c", options.context, "-ctk", options.cache]
        common += ["-ctv", options.cache, "--kl-divergence-base", str(Path(folder, "base"))]
        ours = [options.kamerton, "perplexity", *common, "-dev"]
        output_of([*ours, "reference", "-f", options.text, "--chunks", options.chunks])
        limit = LIMIT
        if options.peer:
            theirs = divergence([options.peer, *common, "-fa", "1"])
            limit = max(limit, PEER_FACTOR * theirs)
            print(f"{theirs:.6f} llama.cpp")
        passed = True
        for flags in options.paths or [""]:
            value = divergence([*ours, options.device, *shlex.split(flags)])
            passed &= value <= limit
            print(f"{value:.6f} {'passes' if value <= limit else 'FAILS'} {flags}", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
