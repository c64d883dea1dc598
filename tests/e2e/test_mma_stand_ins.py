"""The functions that replace `mma` on throttled cards, run lane by lane as PTX defines them."""

import re

import numpy as np
import pytest
from conftest import unavailable

pytestmark = pytest.mark.cuda

LANES = np.arange(32)


def halves(words):
    return words.view(np.float16).reshape(32, 2).astype(np.float64)


def pack(values, kind):
    return np.ascontiguousarray(values, kind).view(np.uint32).reshape(32)


def signed_bytes(words):
    return words.view(np.int8).reshape(32, 4).astype(np.int32)


OPERATIONS = {
    "mov.u32": lambda a: a,
    "and.b32": np.bitwise_and,
    "add.s32": np.add,
    "mul.lo.s32": np.multiply,
    "shfl.sync.idx.b32": lambda value, source, *_: value[source],
    "mul.f16x2": lambda a, b: pack(halves(a) * halves(b), np.float16),
    "fma.rn.f16x2": lambda a, b, c: pack(halves(a) * halves(b) + halves(c), np.float16),
    "cvt.f32.f16": lambda a: pack(halves(a)[:, 0], np.float32),
    "add.rn.f32": lambda a, b: pack(a.view(np.float32) + b.view(np.float32), np.float32),
    "dp4a.s32.s32": lambda a, b, c: pack((signed_bytes(a) * signed_bytes(b)).sum(1), np.int32) + c,
}


def call(module, name, sources):
    body = re.search(rf"\) {name}\([^\n]*\n(.*?)ret;", module, re.DOTALL)[1]
    registers = {"%laneid": LANES.astype(np.uint32)} | {f"in{i}": s for i, s in enumerate(sources)}
    for line in body.splitlines():
        opcode, *operands = re.findall(r"[^\s,;{}]+", line)
        if opcode == "mov.b32":  # It parts a word into its halves.
            low, high, word = operands
            registers[low], registers[high] = registers[word] & 0xFFFF, registers[word] >> 16
        elif opcode not in (".reg", "ld.param.b32", "st.param.b32"):
            values = [registers[o] if o in registers else int(o) for o in operands[1:]]
            registers[operands[0]] = OPERATIONS[opcode](*values)
    return [registers[key] for key in sorted(registers) if key.startswith("out")]


def fragment(rows):
    """Lane 4g + t holds quarter t of row g."""
    return pack(rows, rows.dtype)


def gather(results, kind):
    """Lane 4g + t owns columns 2t and 2t + 1 of rows g, and then g + 8."""
    pairs = np.stack(results).view(kind).reshape(-1, 2, 32)
    return pairs.transpose(0, 2, 1).reshape(-1, 8)


@pytest.fixture(scope="module")
def module(build_dir, built, tmp_path_factory):
    if not (build_dir / "lib/kamerton/libkamerton-cuda.so").exists():
        unavailable("this build has no CUDA module")
    folder = tmp_path_factory.mktemp("stand_ins")
    built("ptx_driver")(folder, "no_int8_mma", "no_f16_mma")
    text = (folder / "0.ptx").read_text()
    for path in folder.iterdir():
        path.unlink()
    return text


def test_bytes_are_multiplied_exactly(module):
    a, b = np.random.default_rng(1).integers(-128, 128, (2, 8, 16), dtype=np.int8)
    fives = np.full(32, 5, np.uint32)
    results = call(module, "multiply_s32", [fragment(a), fragment(b), fives, fives])
    assert np.array_equal(gather(results, np.int32), a.astype(int) @ b.T + 5)


def test_a_sum_of_halves_does_not_depend_on_its_column(module):
    """The rows of one expert come in any order, so a run would not repeat otherwise."""
    random = np.random.default_rng(2)
    a, b = (random.normal(size=(rows, 8)).astype(np.float16) for rows in (16, 8))
    ones = pack(np.ones(32), np.float32)

    def multiply(columns):
        sources = [fragment(a[:8]), fragment(a[8:]), fragment(columns), *[ones] * 4]
        return gather(call(module, "multiply_f16", sources), np.float32)

    assert multiply(b) == pytest.approx(a.astype(float) @ b.T + 1, abs=1e-2)
    order = random.permutation(8)
    assert np.array_equal(multiply(b[order]), multiply(b)[:, order])
