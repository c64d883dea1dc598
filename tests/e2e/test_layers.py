"""The check that keeps the folders of src/ in layers."""

import sys
from pathlib import Path

import pytest
from conftest import ROOT, Program


@pytest.mark.parametrize(
    ("folder", "include", "fault"),
    [
        ("backends", "base/error.h", ""),
        ("base", "sys/mman.h", ""),
        ("base", "models/model.h", "base/ may not include models/"),
        ("backends", "models/model.h", "backends/ may not include models/"),
        ("base", "../models/model.h", "write the path from src/"),
        ("stray", "base/error.h", "does not add src/stray"),
    ],
)
def test_includes_follow_the_layers(tmp_path, folder, include, fault):
    layers = ["base", "models", "backends"]
    (tmp_path / "CMakeLists.txt").write_text(
        "".join(f"add_subdirectory(src/{n})\n" for n in layers)
    )
    for name in {*layers, folder}:
        (tmp_path / "src" / name).mkdir(parents=True)
    (tmp_path / "src" / folder / "file.cpp").write_text(f'#include "{include}"\n')

    result = Program(Path(sys.executable))(ROOT / "scripts/check_layers.py", tmp_path, check=False)

    assert result.returncode == (1 if fault else 0)
    assert fault in result.stdout
