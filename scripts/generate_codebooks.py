#!/usr/bin/env python3
"""Print src/formats/quant/codebooks.h, from the tables of the `gguf` package."""

import textwrap

import gguf.quants

FORMATS = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")
PREAMBLE = """\
#pragma once

#include <array>
#include <cstdint>

/// Written by scripts/generate_codebooks.py. These constants define the IQ formats, and come from
/// the `gguf` Python package: MIT licence, copyright (c) 2023 Georgi Gerganov.
///
/// An entry is the codes of four or eight consecutive weights, the first in the lowest bits.
namespace kamerton::quant::codebooks {
// clang-format off
"""


def entries(name: str) -> list[int]:
    source = getattr(gguf.quants, name)
    source.init_grid()
    rows = source.grid.reshape(source.grid_shape).tolist()
    width = 16 // len(rows[0])
    return [
        sum(source.grid_map.index(level) << width * column for column, level in enumerate(row))
        for row in rows
    ]


def main() -> None:
    print(PREAMBLE)
    for name in FORMATS:
        words = [f"0x{entry:04X}," for entry in entries(name)]
        print(f"inline constexpr std::array<std::uint16_t, {len(words)}> {name.lower()}{{")
        print(textwrap.indent(textwrap.fill(" ".join(words), 96), "    "))
        print("};\n")
    print("// clang-format on\n}  // namespace kamerton::quant::codebooks")


if __name__ == "__main__":
    main()
