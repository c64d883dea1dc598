"""Tensors of random weights in each of GGUF's formats, and a writer of files that hold them."""

import bisect
import math
import os
import random
import struct
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ALIGNMENT = 32
CHUNK_BLOCKS = 1 << 16


@dataclass(frozen=True)
class Format:
    type_id: int
    block_weights: int
    block_bytes: int
    spread: float = 1.0  # standard deviation of a block of random bytes whose scale is 1
    scales: tuple[tuple[int, float], ...] = ()  # (offset, multiple of the scale) per field


FORMATS = {
    "F32": Format(0, 1, 4),
    "F16": Format(1, 1, 2),
    "Q4_0": Format(2, 32, 18, 4.64, ((0, 1.0),)),
    "Q8_0": Format(8, 32, 34, 73.9, ((0, 1.0),)),
    "Q4_K": Format(12, 256, 144, 258.0, ((0, 1.0), (2, 7.5))),
    "Q5_K": Format(13, 256, 176, 527.0, ((0, 1.0), (2, 15.5))),
    "Q6_K": Format(14, 256, 210, 1366.0, ((208, 1.0),)),
    "Q2_K": Format(10, 256, 84, 13.8, ((80, 1.0), (82, 1.5))),
    "Q3_K": Format(11, 256, 110, 43.3, ((108, 1.0),)),
    "IQ4_NL": Format(20, 32, 18, 67.2, ((0, 1.0),)),
    "IQ4_XS": Format(23, 256, 136, 1240.0, ((0, 1.0),)),
    "IQ3_S": Format(21, 256, 110, 141.0, ((0, 1.0),)),
    "IQ3_XXS": Format(18, 256, 98, 142.0, ((0, 1.0),)),
    "IQ2_S": Format(22, 256, 82, 56.4, ((0, 1.0),)),
    "IQ2_XS": Format(17, 256, 74, 55.9, ((0, 1.0),)),
    "IQ2_XXS": Format(16, 256, 66, 53.2, ((0, 1.0),)),
    "IQ1_S": Format(19, 256, 50, 7.19, ((0, 1.0),)),
    "IQ1_M": Format(29, 256, 56, 7.2, ((49, 1.0),)),
    "MXFP4": Format(39, 32, 17, 5.84, ((0, 1.0),)),
    "NVFP4": Format(40, 64, 36, 5.84, ((0, 1.0),)),
    "Q1_0": Format(41, 128, 18, 1.0, ((0, 1.0),)),
    "Q2_0": Format(42, 64, 18, 1.22, ((0, 1.0),)),
    "PQ2_0": Format(142, 128, 34, 1.22, ((0, 1.0),)),
    "PTQ1_0": Format(143, 128, 28, 0.82, ((26, 1.0),)),
    "Q5_0": Format(6, 32, 22, 9.25, ((0, 1.0),)),
    "Q5_1": Format(7, 32, 24, 9.23, ((0, 1.0), (2, -15.5))),
}


@dataclass
class Tensor:
    name: str
    dims: tuple[int, ...]  # fastest dimension first
    format: str
    mean: float
    deviation: float
    values: list[float] | None = None  # of floats that are not random

    @property
    def size(self) -> int:
        layout = FORMATS[self.format]
        return math.prod(self.dims) // layout.block_weights * layout.block_bytes


def scale_tables(format: str, at: int, values: list[float]) -> list[tuple[int, bytes]]:
    """For each byte of a block's scale, its offset and what it is for each of the values."""
    if format == "MXFP4":
        return [(at, bytes(128 + round(math.log2(abs(value))) for value in values))]
    if format == "NVFP4":  # Four E4M3 numbers, of twice the values.
        numbers = [c if c < 8 else (8 + c % 8) << (c // 8 - 1) for c in range(127)]  # In 512ths.
        codes = bytes(min(bisect.bisect(numbers, 1024 * abs(value)), 126) for value in values)
        return [(at + group, codes[group:] + codes[:group]) for group in range(4)]
    halves = struct.pack("<256e", *values)
    if format == "IQ1_M":  # The top nibbles of four words. The group scales below stay random.
        rest = random.Random(0).randbytes(1024)
        spread = bytes(
            (halves[i // 2] >> i % 2 * 4 & 15) << 4 | rest[i] & 15 for i in range(len(rest))
        )
        return [(at + 2 * word, spread[word::4]) for word in range(4)]
    return [(at, halves[0::2]), (at + 1, halves[1::2])]


def random_chunks(tensor: Tensor, rng: random.Random) -> Iterator[bytes | bytearray]:
    layout = FORMATS[tensor.format]
    remaining = tensor.size // layout.block_bytes
    if tensor.format == "F32":
        values = tensor.values or [
            rng.gauss(tensor.mean, tensor.deviation) for _ in range(remaining)
        ]
        yield struct.pack(f"<{remaining}f", *values)
        return
    # One random byte per block picks one of 256 values; translate() does that at C speed.
    if tensor.format == "F16":
        fields = [(0, [rng.gauss(0.0, tensor.deviation) for _ in range(256)])]
    else:
        scale = tensor.deviation / layout.spread
        choices = [scale * rng.uniform(0.7, 1.3) * (-1) ** index for index in range(256)]
        fields = [(at, [c * multiple for c in choices]) for at, multiple in layout.scales]
    tables = [table for at, values in fields for table in scale_tables(tensor.format, at, values)]
    while remaining:
        count = min(remaining, CHUNK_BLOCKS)
        chunk = bytearray(rng.randbytes(count * layout.block_bytes))
        picks = bytes(chunk[tables[0][0] :: layout.block_bytes])
        for at, table in tables:
            chunk[at :: layout.block_bytes] = picks.translate(table)
        yield chunk
        remaining -= count


def pack_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def pack_value(value: object) -> bytes:
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + pack_string(value)
    assert isinstance(value, list)
    if isinstance(value[0], str):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(pack_string, value))
    if isinstance(value[0], bool):
        return struct.pack(f"<IIQ{len(value)}?", 9, 7, len(value), *value)
    if isinstance(value[0], float):
        return struct.pack(f"<IIQ{len(value)}f", 9, 6, len(value), *value)
    return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)


def write_tensor(path: Path, offset: int, tensor: Tensor, seed: int) -> None:
    with path.open("r+b") as out:
        out.seek(offset)
        out.writelines(random_chunks(tensor, random.Random(f"{seed} {tensor.name}")))


def write_gguf(path: Path, keys: dict[str, object], tensors: list[Tensor], seed: int) -> None:
    header = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
    for key, value in keys.items():
        header += pack_string(key) + pack_value(value)
    offsets = [0]
    for tensor in tensors:
        rank, type_id = len(tensor.dims), FORMATS[tensor.format].type_id
        header += pack_string(tensor.name)
        header += struct.pack(f"<I{rank}QIQ", rank, *tensor.dims, type_id, offsets[-1])
        offsets.append(offsets[-1] + tensor.size + -tensor.size % ALIGNMENT)
    header += bytes(-len(header) % ALIGNMENT)
    path.write_bytes(header)
    os.truncate(path, len(header) + offsets.pop())
    with ProcessPoolExecutor() as pool:
        jobs = [
            pool.submit(write_tensor, path, len(header) + offset, tensor, seed)
            for offset, tensor in zip(offsets, tensors, strict=True)
        ]
        for job in jobs:
            job.result()
