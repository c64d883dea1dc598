#!/usr/bin/env python3
"""Write an F16 mmproj file with a published projector's exact shapes and random weights.

It belongs to the model of the same name from synth_gguf.py. llama.cpp loads it too, so both can
be timed on it. It sees nothing: label every figure from it "synthetic weights".

    synth_projector.py qwen3.5-27b mmproj.gguf [--layers 2] [--seed 1]

Needs only the Python standard library.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

from synth_shapes import SHAPES
from synth_writer import Tensor, write_gguf

# The two models have the same tower.
MODELS = ["qwen3.5-27b", "qwen3.5-35b-a3b"]
LAYERS, WIDTH, HIDDEN, HEADS, PATCH, MERGE, POSITION_SIDE = 27, 1152, 4304, 16, 16, 2, 48


def linear(stem: str, inputs: int, outputs: int) -> Iterator[Tensor]:
    yield Tensor(f"{stem}.weight", (inputs, outputs), "F16", 0, 0.5 / math.sqrt(inputs))
    yield Tensor(f"{stem}.bias", (outputs,), "F32", 0, 0.02)


def norm(stem: str) -> Iterator[Tensor]:
    yield Tensor(f"{stem}.weight", (WIDTH,), "F32", 1, 0.02)
    yield Tensor(f"{stem}.bias", (WIDTH,), "F32", 0, 0.02)


def tensors_of(layers: int, text_width: int) -> Iterator[Tensor]:
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        yield Tensor(name, (PATCH, PATCH, 3, WIDTH), "F16", 0, 0.02)
    yield Tensor("v.patch_embd.bias", (WIDTH,), "F32", 0, 0.02)
    yield Tensor("v.position_embd.weight", (WIDTH, POSITION_SIDE**2), "F32", 0, 0.1)
    for layer in range(layers):
        block = f"v.blk.{layer}."
        yield from norm(block + "ln1")
        yield from linear(block + "attn_qkv", WIDTH, 3 * WIDTH)
        yield from linear(block + "attn_out", WIDTH, WIDTH)
        yield from norm(block + "ln2")
        yield from linear(block + "ffn_up", WIDTH, HIDDEN)
        yield from linear(block + "ffn_down", HIDDEN, WIDTH)
    yield from norm("v.post_ln")
    merged = WIDTH * MERGE**2
    yield from linear("mm.0", merged, merged)
    yield from linear("mm.2", merged, text_width)


def keys_of(name: str, layers: int, text_width: int) -> dict[str, object]:
    vision = {
        "projection_dim": text_width,
        "image_size": POSITION_SIDE * PATCH,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": layers,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "spatial_merge_size": MERGE,
        "is_deepstack_layers": [False] * layers,
    }
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": f"{name} (synthetic weights)",
        "general.file_type": 1,
        "clip.has_vision_encoder": True,
        "clip.projector_type": "qwen3vl_merger",
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=MODELS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=LAYERS, help="keep only this many layers")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    text_width = SHAPES[args.shape].width
    tensors = list(tensors_of(args.layers, text_width))
    write_gguf(args.output, keys_of(args.shape, args.layers, text_width), tensors, args.seed)
    parameters = sum(math.prod(tensor.dims) for tensor in tensors)
    print(f"{args.output}: {parameters / 1e6:.0f} M parameters")


if __name__ == "__main__":
    main()
