"""Chooses the files that clang-tidy must read to cover what has changed since a recorded commit."""

import collections
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

UNITS_PER_HEADER = 2
# Where `#include "..."` looks, after the folder of the file itself.
INCLUDE_FOLDERS = ("src", "tests", "include")


def git(root: Path, *arguments: str | Path) -> str:
    return subprocess.check_output(["git", "-C", root, *arguments], text=True)


def listed(root: Path, command: str, *arguments: str) -> set[Path]:
    return {root / name for name in git(root, command, "-z", *arguments).split("\0") if name}


def find_base(root: Path, record: Path) -> str | None:
    """The recorded commit. If a rebase has replaced that, the one before the record was last
    written. A shallow clone may have neither."""
    writer = git(root, "log", "-1", "--format=%H", "--", record).strip()
    for name in [(root / record).read_text().strip(), f"{writer}^"]:
        exists = ["git", "-C", str(root), "cat-file", "-e", f"{name}^{{commit}}"]
        if subprocess.run(exists, stderr=subprocess.DEVNULL).returncode == 0:
            return name
    return None


def read_includers(root: Path) -> dict[Path, set[Path]]:
    """For each of our headers, the files that name it."""
    includers = collections.defaultdict(set)
    files = listed(root, "ls-files", "--cached", "--others", "--exclude-standard", "*.h", "*.cpp")
    for path in filter(Path.exists, files):
        for name in re.findall(r'(?m)^\s*#\s*include\s*["<](.+?)[">]', path.read_text()):
            for folder in [path.parent, *(root / name for name in INCLUDE_FOLDERS)]:
                if folder / name in files:
                    includers[folder / name].add(path)
                    break
    return includers


def including(header: Path, includers: dict[Path, set[Path]]) -> Iterator[Path]:
    """Every file that includes it, nearest first, and of those its namesake first."""
    seen = {header}
    level = {header}
    while level := {path for file in level for path in includers[file]} - seen:
        seen |= level
        yield from sorted(level, key=lambda path: (path.stem != header.stem, path))


def choose(root: Path, record: Path, units: set[Path]) -> set[Path]:
    """Those of `units` that changed, and for each changed header a few that include it."""
    base = find_base(root, record)
    if base is None:
        print(f"The commit in {record} is not in this clone, so all is linted", file=sys.stderr)
        return units
    changed = listed(root, "diff", "--name-only", base, "--")
    changed |= listed(root, "ls-files", "--others", "--exclude-standard")
    if any(path.name == ".clang-tidy" for path in changed):
        print("The checks have changed, so all is linted", file=sys.stderr)
        return units

    chosen = changed & units
    includers = read_includers(root)
    for header in sorted(path for path in changed if path.suffix == ".h"):
        users = [path for path in including(header, includers) if path in units]
        # The nearest is most likely to define what the header declares. Others are added only
        # while too few of those already chosen include it.
        chosen.update(users[:1])
        lacking = UNITS_PER_HEADER - len(chosen.intersection(users))
        chosen.update([path for path in users if path not in chosen][: max(lacking, 0)])
    return chosen
