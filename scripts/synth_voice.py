#!/usr/bin/env python3
"""Write LFM2.5-Audio-1.5B's four GGUF files, with the published shapes and random weights.

They give real timings, and their sound is noise: label every figure from them "synthetic weights".
The vocabulary has few merges, so a text is more tokens than it would be for the real model.

    synth_voice.py Q4_0 voice.gguf    # also writes mmproj-, vocoder- and tokenizer-voice.gguf

Needs only the Python standard library.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

from synth_gguf import MIXES, vocabulary_keys
from synth_writer import Tensor, write_gguf

WIDTH, VOCABULARY = 2048, 65536
CODEBOOKS, CODES = 8, 2048
ENCODER_LAYERS, ENCODER_WIDTH, ENCODER_HEADS, MEL_BANDS, CHANNELS = 17, 512, 8, 128, 256
DEPTH_LAYERS, DEPTH_WIDTH, DEPTH_HEAD, DEPTH_HIDDEN = 6, 1024, 32, 2816
DETOKENIZER_WIDTH, SPECTRUM = 512, 1282
KV_HEADS = 8


@dataclass
class File:
    """The keys and tensors of one file. Dimensions come fastest first."""

    format: str
    keys: dict[str, object]
    tensors: list[Tensor] = field(default_factory=list)

    def matrix(self, stem: str, columns: int, rows: int, format: str = "") -> None:
        chosen = format or self.format
        self.tensors.append(Tensor(f"{stem}.weight", (columns, rows), chosen, 0, columns**-0.5))

    def floats(self, name: str, *dims: int, mean: float = 0.0, deviation: float = 0.1) -> None:
        self.tensors.append(Tensor(name, dims, "F32", mean, deviation))

    def linear(self, stem: str, columns: int, rows: int, format: str = "") -> None:
        self.matrix(stem, columns, rows, format)
        self.floats(f"{stem}.bias", rows)

    def norm(self, stem: str, length: int, biased: bool = False) -> None:
        self.floats(f"{stem}.weight", length, mean=1.0)
        if biased:
            self.floats(f"{stem}.bias", length)


def lfm2(file_type: str, kinds: str, width: int, heads: int, hidden: int) -> File:
    """Each letter of `kinds` is a layer: c for a convolution, and a for attention."""
    type_id, usual, _, output = MIXES[file_type]
    file = File(usual, {"general.architecture": "lfm2", "general.file_type": type_id})
    settings = {
        "block_count": len(kinds),
        "context_length": 128000,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": [KV_HEADS * (kind == "a") for kind in kinds],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "shortconv.l_cache": 3,
    }
    file.keys |= {f"lfm2.{key}": value for key, value in settings.items()}
    file.matrix("token_embd", width, VOCABULARY, output)
    file.norm("token_embd_norm", width)
    head = width // heads
    for layer, kind in enumerate(kinds):
        shapes = {
            "ffn_gate": (width, hidden),
            "ffn_up": (width, hidden),
            "ffn_down": (hidden, width),
        }
        norms = {"attn_norm": width, "ffn_norm": width}
        if kind == "a":
            shapes |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
            shapes |= dict.fromkeys(["attn_k", "attn_v"], (width, KV_HEADS * head))
            norms |= {"attn_q_norm": head, "attn_k_norm": head}
        else:
            shapes |= {
                "shortconv.in_proj": (width, 3 * width),
                "shortconv.out_proj": (width, width),
            }
            file.matrix(f"blk.{layer}.shortconv.conv", 3, width, "F32")
        for stem, shape in shapes.items():
            file.matrix(f"blk.{layer}.{stem}", *shape)
        for stem, length in norms.items():
            file.norm(f"blk.{layer}.{stem}", length)
    return file


def backbone(file_type: str) -> File:
    file = lfm2(file_type, "ccaccaccacacacac", WIDTH, heads=32, hidden=8192)
    file.keys |= {"general.name": "LFM2.5-Audio-1.5B (synthetic weights)"}
    file.keys |= vocabulary_keys(VOCABULARY)
    return file


def detokenizer(file_type: str) -> File:
    file = lfm2(file_type, "ccacacac", DETOKENIZER_WIDTH, heads=16, hidden=2304)
    file.keys |= {
        "lfm2.attention.sliding_window": 30,
        "lfm2.embedding_length_out": SPECTRUM,
        "tokenizer.ggml.model": "none",
    }
    file.linear("dense_2", DETOKENIZER_WIDTH, SPECTRUM)
    return file


def projector(file_type: str) -> File:
    width = ENCODER_WIDTH
    settings = {
        "projection_dim": WIDTH,
        "embedding_length": width,
        "feed_forward_length": width,
        "block_count": ENCODER_LAYERS,
        "attention.head_count": ENCODER_HEADS,
        "attention.layer_norm_epsilon": 1e-5,
        "num_mel_bins": MEL_BANDS,
    }
    file = File(
        MIXES[file_type][1],
        {"general.architecture": "clip", "clip.has_audio_encoder": True}
        | {"clip.projector_type": "lfm2a"}
        | {f"clip.audio.{key}": value for key, value in settings.items()},
    )
    for index in (0, 2, 3, 5, 6):
        taps = (1, 1, CHANNELS) if index in (3, 6) else (3, 3, 1)
        file.floats(f"a.conv1d.{index}.weight", *taps, CHANNELS)
        file.floats(f"a.conv1d.{index}.bias", 1, 1, CHANNELS)
    file.linear("a.pre_encode.out", CHANNELS * MEL_BANDS // 8, width)
    for layer in range(ENCODER_LAYERS):
        block = f"a.blk.{layer}."
        for stem in ("ffn_norm", "ln1", "norm_conv", "conv_norm", "ffn_norm_1", "ln2"):
            file.norm(block + stem, width, biased=True)
        for suffix in ("", "_1"):
            file.linear(f"{block}ffn_up{suffix}", width, 4 * width)
            file.linear(f"{block}ffn_down{suffix}", 4 * width, width)
        for part in ("q", "k", "v", "out"):
            file.linear(f"{block}attn_{part}", width, width)
        file.matrix(block + "linear_pos", width, width)
        for part in "uv":
            file.floats(f"{block}pos_bias_{part}", width // ENCODER_HEADS, ENCODER_HEADS)
        # llama.cpp's converter leaves every convolution in F32.
        file.linear(block + "conv_pw1", width, 2 * width, "F32")
        file.linear(block + "conv_dw", 9, width, "F32")
        file.linear(block + "conv_pw2", width, width, "F32")
    file.norm("mm.a.mlp.0", width, biased=True)
    file.linear("mm.a.mlp.1", width, WIDTH)
    file.linear("mm.a.mlp.3", WIDTH, WIDTH)
    return file


def vocoder(file_type: str) -> File:
    width = DEPTH_WIDTH
    file = File(
        MIXES[file_type][1],
        {
            "general.architecture": "vocoder",
            "depthformer_n_layer": DEPTH_LAYERS,
            "depthformer_n_embd": width,
        },
    )
    file.linear("depth_linear", WIDTH, CODEBOOKS * width)
    for layer in range(DEPTH_LAYERS):
        block = f"depthformer.layers.{layer}."
        file.norm(block + "operator_norm", width)
        file.matrix(block + "operator.qkv_proj", width, width + 2 * KV_HEADS * DEPTH_HEAD)
        file.norm(block + "operator.attention.q_layernorm", DEPTH_HEAD)
        file.norm(block + "operator.attention.k_layernorm", DEPTH_HEAD)
        file.matrix(block + "operator.out_proj", width, width)
        file.norm(block + "ffn_norm", width)
        file.matrix(block + "feed_forward.w1", width, DEPTH_HIDDEN)
        file.matrix(block + "feed_forward.w3", width, DEPTH_HIDDEN)
        file.matrix(block + "feed_forward.w2", DEPTH_HIDDEN, width)
    tables = {f"depth_embeddings.{book}": (width, CODES + 1) for book in range(CODEBOOKS)}
    for stem, shape in (tables | {"audio_embedding": (WIDTH, CODEBOOKS * (CODES + 1))}).items():
        file.matrix(f"{stem}.embedding", *shape)
        file.norm(f"{stem}.embedding_norm", shape[0])
        file.matrix(f"{stem}.to_logits", *shape)
    file.matrix("emb.emb", DETOKENIZER_WIDTH, CODEBOOKS * CODES)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file_type", choices=["F16", "Q8_0", "Q4_0"])
    parser.add_argument("output", type=Path, help="the backbone's file")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    parts = {"": backbone, "mmproj-": projector, "vocoder-": vocoder, "tokenizer-": detokenizer}
    for prefix, make in parts.items():
        file, path = make(args.file_type), args.output.with_name(prefix + args.output.name)
        write_gguf(path, file.keys, file.tensors, args.seed)
        print(f"{path}: {sum(tensor.size for tensor in file.tensors)} bytes of weights")


if __name__ == "__main__":
    main()
