#!/usr/bin/env python3
"""Write a whisper.cpp model file with a published Whisper's exact shapes and random weights.

whisper.cpp loads it too, so both can be timed on it. It transcribes nothing: label every
figure from it "synthetic weights".

    synth_whisper.py large-v3-turbo F16 model.bin [--layers 2] [--seed 1]

Needs only the Python standard library.
"""

import argparse
import random
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from synth_writer import FORMATS, Tensor, random_chunks

MAGIC = 0x67676D6C
AUDIO_CONTEXT, TEXT_CONTEXT, TEXT_TOKENS, SPECTRUM_BINS, HEAD_WIDTH = 1500, 448, 50257, 201, 64
# The thousands are the revision of the quantised layouts.
FILE_TYPES = {"F16": 1, "Q4_0": 2002, "Q8_0": 2007}


@dataclass(frozen=True)
class Shape:
    width: int
    encoder_layers: int
    decoder_layers: int
    mel_bands: int = 80
    vocab: int = 51865


SHAPES = {
    "tiny": Shape(384, 4, 4),
    "tiny.en": Shape(384, 4, 4, vocab=51864),
    "base": Shape(512, 6, 6),
    "small": Shape(768, 12, 12),
    "medium": Shape(1024, 24, 24),
    "large-v3": Shape(1280, 32, 32, 128, 51866),
    "large-v3-turbo": Shape(1280, 32, 4, 128, 51866),
}


def tensors_of(shape: Shape, file_type: str) -> Iterator[Tensor]:
    width = shape.width

    def bias(stem: str, *dims: int) -> Tensor:
        return Tensor(f"{stem}.bias", dims, "F32", 0.0, 0.02)

    def norm(stem: str) -> Iterator[Tensor]:
        yield Tensor(f"{stem}.weight", (width,), "F32", 1.0, 0.02)
        yield bias(stem, width)

    def linear(stem: str, columns: int, rows: int) -> Iterator[Tensor]:
        yield Tensor(f"{stem}.weight", (columns, rows), file_type, 0.0, columns**-0.5)
        if not stem.endswith(".key"):
            yield bias(stem, rows)

    def block(stem: str, attentions: Sequence[str]) -> Iterator[Tensor]:
        for attention in attentions:
            yield from norm(f"{stem}.{attention}_ln")
            for part in ("query", "key", "value", "out"):
                yield from linear(f"{stem}.{attention}.{part}", width, width)
        yield from norm(f"{stem}.mlp_ln")
        yield from linear(f"{stem}.mlp.0", width, 4 * width)
        yield from linear(f"{stem}.mlp.2", 4 * width, width)

    for stem, channels in (("encoder.conv1", shape.mel_bands), ("encoder.conv2", width)):
        yield Tensor(f"{stem}.weight", (3, channels, width), "F16", 0.0, channels**-0.5)
        yield bias(stem, 1, width)
    yield Tensor("encoder.positional_embedding", (width, AUDIO_CONTEXT), "F32", 0.0, 0.5)
    for layer in range(shape.encoder_layers):
        yield from block(f"encoder.blocks.{layer}", ["attn"])
    yield from norm("encoder.ln_post")
    yield Tensor("decoder.token_embedding.weight", (width, shape.vocab), file_type, 0.0, 0.05)
    yield Tensor("decoder.positional_embedding", (width, TEXT_CONTEXT), "F32", 0.0, 0.05)
    for layer in range(shape.decoder_layers):
        yield from block(f"decoder.blocks.{layer}", ["attn", "cross_attn"])
    yield from norm("decoder.ln")


def pack(*integers: int) -> bytes:
    return struct.pack(f"<{len(integers)}i", *integers)


def write_header(
    out: BinaryIO, shape: Shape, file_type: str, filters: bytes, tokens: Sequence[bytes]
) -> None:
    heads = shape.width // HEAD_WIDTH
    out.write(pack(MAGIC, shape.vocab, AUDIO_CONTEXT, shape.width, heads, shape.encoder_layers))
    out.write(pack(TEXT_CONTEXT, shape.width, heads, shape.decoder_layers, shape.mel_bands))
    out.write(pack(FILE_TYPES[file_type], shape.mel_bands, SPECTRUM_BINS) + filters)
    out.write(pack(len(tokens)))
    out.writelines(pack(len(token)) + token for token in tokens)


def write_tensor(out: BinaryIO, tensor: Tensor, chunks: Iterable[bytes | bytearray]) -> None:
    name = tensor.name.encode()
    out.write(pack(len(tensor.dims), len(name), FORMATS[tensor.format].type_id, *tensor.dims))
    out.write(name)
    out.writelines(chunks)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file_type", choices=FILE_TYPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="give the encoder and the decoder this many")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    shape = SHAPES[args.shape]
    if args.layers:
        shape = replace(shape, encoder_layers=args.layers, decoder_layers=args.layers)
    # Each mel band is one bin of the spectrum.
    weights = [band == at for band in range(shape.mel_bands) for at in range(SPECTRUM_BINS)]
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [f" w{index}".encode() for index in range(len(tokens), TEXT_TOKENS)]
    rng = random.Random(args.seed)
    with args.output.open("wb") as out:
        write_header(out, shape, args.file_type, struct.pack(f"<{len(weights)}f", *weights), tokens)
        for tensor in tensors_of(shape, args.file_type):
            write_tensor(out, tensor, random_chunks(tensor, rng))


if __name__ == "__main__":
    main()
