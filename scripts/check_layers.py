"""Checks that each folder in src/ includes only itself and the folders added before it.

The order is that of the add_subdirectory lines in CMakeLists.txt. Two pairs are also kept apart:
back ends know no model family, and models know no device.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE_SUFFIXES = {".h", ".cpp", ".cu", ".cuh"}
KEPT_APART = [{"backends", "models"}, {"backends", "text"}]


def find_faults(root: Path) -> Iterator[str]:
    order = re.findall(r"add_subdirectory\(src/(\w+)\)", (root / "CMakeLists.txt").read_text())
    folders = {path.name for path in (root / "src").iterdir()}
    for path in sorted((root / "src").rglob("*")):
        if path.suffix not in SOURCE_SUFFIXES:
            continue
        name = path.relative_to(root)
        own = name.parts[1]
        if own not in order:
            yield f"{name}: CMakeLists.txt does not add src/{own}"
            continue
        allowed = {f for f in order[: order.index(own) + 1] if {own, f} not in KEPT_APART}
        for number, line in enumerate(path.read_text().splitlines(), start=1):
            include = re.match(r'\s*#\s*include\s*["<]([\w.]+)/', line)
            if include and include[1] == "..":
                yield f"{name}:{number}: write the path from src/"
            elif include and include[1] in folders - allowed:
                yield f"{name}:{number}: {own}/ may not include {include[1]}/"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    faults = list(find_faults(root))
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
