"""The sizes of published language models, and of their drafters."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    ffn: int


@dataclass
class Shape:
    arch: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    rope_base: float
    tied: bool = False
    experts: Experts | None = None
    value_heads: int = 32  # of the delta rule
    global_kv_heads: int = 0  # of Gemma 4's layers with no window
    mtp: bool = False  # a head for multi-token prediction follows the layers
    drafts_for: int = 0  # of a DFlash drafter, its model's layers
    dflash_version: int = 0
    assists_width: int = 0  # of Gemma 4's assistant, its model's width


SHAPES = {
    "qwen2.5-1.5b": Shape("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, 32768, 1e6, tied=True),
    "mistral-7b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 32000, 32768, 1e6),
    "qwen3-14b": Shape("qwen3", 40, 5120, 17408, 40, 8, 128, 151936, 40960, 1e6),
    "qwen3.5-9b": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, 262144, 1e7),
    "qwen3.5-27b": Shape(
        "qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 262144, 1e7, value_heads=48
    ),
    "qwen3.5-35b-a3b": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, experts=Experts(256, 8, 512)
    ),
    "gemma3-12b": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, 131072, 1e6, tied=True),
    "gemma4-26b-a4b": replace(
        Shape("gemma4", 30, 2816, 2112, 16, 8, 256, 262144, 262144, 1e6, True),
        experts=Experts(128, 8, 704),
        global_kv_heads=2,
    ),
    "gemma4-31b": Shape(
        "gemma4", 60, 5376, 21504, 32, 16, 256, 262144, 262144, 1e6, True, global_kv_heads=4
    ),
    "gpt-oss-20b": Shape(
        "gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, experts=Experts(32, 4, 2880)
    ),
    "lfm2-8b-a1b": Shape(
        "lfm2moe", 24, 2048, 7168, 32, 8, 64, 65536, 128000, 1e6, True, Experts(32, 4, 1792)
    ),
    "glm-4.7-flash": replace(
        Shape("deepseek2", 47, 2048, 10240, 20, 1, 256, 154880, 202752, 1e6),
        experts=Experts(64, 4, 1536),
    ),
    "nemotron-3-nano": replace(
        Shape("nemotron_h_moe", 52, 2688, 3712, 32, 2, 128, 131072, 1048576, 1e4),
        experts=Experts(128, 6, 1856),
    ),
}
DFLASH_LAYERS = 5  # As published for the 27B's DFlash2.


def drafter_shape(model: Shape, version: int) -> Shape:
    return replace(
        model,
        arch="dflash",
        layers=min(DFLASH_LAYERS, model.layers),
        ffn=3 * model.width if model.experts else model.ffn,
        heads=32,
        kv_heads=8,
        head_dim=128,
        experts=None,
        drafts_for=model.layers,
        dflash_version=version,
    )


def assistant_shape(model: Shape) -> Shape:
    sizes = replace(model, layers=4, width=1024, ffn=8192, experts=None)
    return replace(sizes, arch="gemma4-assistant", assists_width=model.width)
