"""Runs clang-tidy on a build's C++ files, skipping those that passed with the same content."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import lint_scope

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Unit:
    source: Path
    directory: Path
    command: str

    def inputs(self) -> list[Path]:
        """The source, every header that it includes, and the settings that apply to it."""
        words = shlex.split(self.command)
        output = words.index("-o")
        del words[output : output + 2]
        rule = subprocess.check_output([*words, "-M"], cwd=self.directory, text=True)
        names = shlex.split(rule.replace("\\\n", " "))[1:]
        settings = [folder / ".clang-tidy" for folder in self.source.parents]
        return [self.directory / name for name in names] + [p for p in settings if p.is_file()]


@functools.cache
def file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


@dataclass(frozen=True)
class Checker:
    clang_tidy: str
    version: bytes
    build: Path
    cache: Path

    def key(self, unit: Unit) -> str:
        """Covers all that decides the findings, and not where the checkout or the build lies."""
        command = unit.command.replace(str(self.build), "").replace(str(ROOT), "")
        digest = hashlib.sha256(self.version + command.encode())
        for path in [Path(__file__), *unit.inputs()]:
            digest.update(file_digest(path))
        return digest.hexdigest()

    def check(self, unit: Unit) -> list[str]:
        """Returns the findings, each with its excerpt and notes."""
        stamp = self.cache / self.key(unit)
        if stamp.exists():
            return []
        # The compiler's own warnings are the build's business.
        command = [self.clang_tidy, "--quiet", "--extra-arg=-w", f"-p={self.build}", unit.source]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if result.returncode == 0:
            stamp.touch()
            return []
        findings = re.split(r"(?m)^(?=\S+:\d+:\d+: error: )", result.stdout)
        return list(filter(None, findings)) or [f"{unit.source}: {result.stderr}"]


def read_units(build: Path, under: list[Path]) -> list[Unit]:
    """Our own C++ files: CUDA sources and generated ones are left out."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        chosen = any(source.is_relative_to(path.resolve()) for path in under)
        if chosen and source.suffix == ".cpp" and not source.is_relative_to(build):
            units[source] = Unit(source, Path(entry["directory"]), entry["command"])
    return list(units.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", default="clang-tidy")
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--changed-since",
        type=Path,
        metavar="RECORD",
        help="take only what has changed since the commit that this file names",
    )
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="files or folders")
    arguments = parser.parse_args()

    arguments.cache.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([arguments.clang_tidy, "--version"])
    checker = Checker(arguments.clang_tidy, version, arguments.build.resolve(), arguments.cache)
    units = read_units(checker.build, arguments.paths)
    if not units:
        parser.error(f"{checker.build} compiles no C++ file under those paths")
    if arguments.changed_since:
        sources = {unit.source for unit in units}
        chosen = lint_scope.choose(ROOT, arguments.changed_since, sources)
        units = [unit for unit in units if unit.source in chosen]

    # A finding in a header comes back from every file that includes it.
    seen: set[str] = set()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for findings in pool.map(checker.check, units):
            for finding in findings:
                headline = finding.partition("\n")[0]
                if headline not in seen:
                    seen.add(headline)
                    print(finding.replace(f"{ROOT}/", ""), end="", flush=True)
    print(f"clang-tidy: {len(seen)} findings in {len(units)} files")
    return 1 if seen else 0


if __name__ == "__main__":
    sys.exit(main())
