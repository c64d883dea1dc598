"""A small checkpoint of each family, with every parameter random, as `transformers` saves it."""

import json

import numpy as np
import tokenizers
from formats_support import edit_json
from safetensors.numpy import load_file, save_file
from scores_support import PROSE

VOCABULARY = 320
COMMON = {
    "vocab_size": VOCABULARY,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-4,
}


def rope(kind="default", base=5000.0, **settings):
    return {"rope_type": kind, "rope_theta": base, **settings}


def scaled(kind, **settings):
    return {"rope_parameters": rope(kind, factor=4.0, **settings)}


ORIGINAL = {"original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "rope_parameters": rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2]),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN35_MOE = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64}
LFM2 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "rope_parameters": rope(),
    "norm_eps": 1e-4,
    "rms_norm_eps": None,
}
LFM2_MOE = LFM2 | EXPERTS | {"num_dense_layers": 1}
GEMMA3 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 24,
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "rope_parameters": {
        "full_attention": rope("linear", factor=8.0),
        "sliding_attention": rope(base=300.0),
    },
}

# The published head counts and widths, of 26B-A4B.
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,  # With 6, two experts tie within the cache's rounding.
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}
GEMMA4_SMALL = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "global_head_dim": 128,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
GPT_OSS = {
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "sliding_window": 24,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
}
MISTRAL3 = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    **scaled("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **ORIGINAL),
}


def long_rope(original, pairs, **settings):
    factors = {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1, 30, pairs).tolist(),
    }
    return {
        "original_max_position_embeddings": original,
        "max_position_embeddings": 1024,
        "rope_parameters": rope("longrope", **factors, **settings),
    }


PHI3 = {"hidden_size": 192, "num_attention_heads": 2}
QWEN3_NEXT = QWEN35_MOE | {
    "num_attention_heads": 16,
    "head_dim": 256,
    "rope_parameters": rope(partial_rotary_factor=0.25),
}
LFM3 = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "sliding_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "sliding_window": 24,
}
GLM4_MOE = {
    "num_hidden_layers": 3,
    "num_attention_heads": 24,
    "head_dim": 128,
    "attention_bias": True,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
}

# By GGUF architecture: the model type and its settings.
DECODERS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"head_dim": 64, "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35_MOE),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5}),
    "lfm2moe": ("lfm2_moe", LFM2_MOE),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS),
    "gpt-oss": ("gpt_oss", GPT_OSS | scaled("yarn", **ORIGINAL)),
    "mistral3": ("ministral3", MISTRAL3),
    "phi3": ("phi3", PHI3 | long_rope(64, 48)),
    "qwen3next": ("qwen3_next", QWEN3_NEXT),
    "lfm3": ("lfm3", LFM3),
    "glm4moe": ("glm4_moe", GLM4_MOE),
}
VARIATIONS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama with linear scaling": ("llama", scaled("linear")),
    "llama 3": ("llama", scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "mistral with a window": ("mistral", {"head_dim": 64, "sliding_window": 70}),
    "mixtral": (
        "mixtral",
        {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 1024},
    ),
    "qwen2 with YaRN": ("qwen2", scaled("yarn", **ORIGINAL)),
    "qwen3 with YaRN": ("qwen3", scaled("yarn", attention_factor=1.3, **ORIGINAL)),
    "qwen3moe with plain weights": ("qwen3_moe", EXPERTS),
    "qwen35 with its own layers and widths": (
        "qwen3_5_text",
        QWEN35
        | {
            "layer_types": ["linear_attention"] * 2 + ["full_attention"] * 2,
            "linear_value_head_dim": 64,
            "linear_conv_kernel_dim": 3,
            "tie_word_embeddings": True,
        },
    ),
    "qwen35 with its own layers": (
        "qwen3_5_text",
        QWEN35 | {"layer_types": ["linear_attention"] * 2 + ["full_attention"] * 2},
    ),
    "lfm2moe with scaled weights": (
        "lfm2_moe",
        LFM2_MOE | {"routed_scaling_factor": 2.5, "norm_topk_prob": False, "conv_L_cache": 4},
    ),
    "gemma3 with a soft cap": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 2.0}),
    "gemma3 with its own layers and scale": (
        "gemma3_text",
        GEMMA3
        | {
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "query_pre_attn_scalar": 100,
        },
    ),
    "gemma4 dense": ("gemma4_unified_text", GEMMA4),
    "gemma4 small": ("gemma4_text", GEMMA4_SMALL),
    "gpt-oss with exact YaRN": ("gpt_oss", GPT_OSS | scaled("yarn", truncate=False, **ORIGINAL)),
    "phi3 with a window": ("phi3", PHI3 | {"sliding_window": 70}),
    "phi3 with partial RoPE": (
        "phi3",
        {"tie_word_embeddings": True} | long_rope(64, 12, partial_rotary_factor=0.75),
    ),
    "lfm3 with no gates or later norms": (
        "lfm3",
        LFM3 | {"use_attention_gate": False, "use_sandwich_norm": False},
    ),
    "glm4moe with head norms": (
        "glm4_moe",
        GLM4_MOE | {"use_qk_norm": True, "n_shared_experts": 2, "routed_scaling_factor": 2.5},
    ),
}
MODELS = DECODERS | VARIATIONS | {"bert": ("bert", {"num_key_value_heads": 4, "pad_token_id": 0})}


def randomise(model):
    """Large enough that every parameter moves the result."""
    for name, values in model.state_dict().items():
        if "norm" in name.lower() and name.endswith("weight"):
            # About its initial value, which is 0 where the family adds the 1 itself.
            values += values.new_empty(values.shape).uniform_(-0.5, 0.5)
        elif name.endswith(("scale", "scalar")):
            values.uniform_(0.5, 1.5)
        elif name.endswith("A_log"):
            values.uniform_(-4, 0)  # Memories of one token to fifty.
        elif values.dim() == 1:
            values.normal_(0, 0.2)
        else:
            values.normal_(0, values.shape[-1] ** -0.5)
    for name, values in model.state_dict().items():
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            values *= len(values) ** -0.5  # The family leaves the scores' scale to this norm.
        elif name.endswith("gate_up_proj_bias"):
            values.normal_(0, 4)  # So that some reach gpt-oss's limit of 7.


def save_tokenizer(folder, word_piece):
    options = {"vocab_size": VOCABULARY, "show_progress": False}
    if word_piece:
        trained = tokenizers.BertWordPieceTokenizer()
        trained.train([str(PROSE)], **options)
        # Only one that starts with a vocabulary frames its texts.
        trained = tokenizers.BertWordPieceTokenizer(trained.get_vocab())
        names = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "mask")}
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train([str(PROSE)], special_tokens=["<|end|>"], **options)
        names = {"eos_token": "<|end|>"}
    trained.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **names)


def save_model(folder, name, changes=None, **options):
    """Returns the model, with those `changes` to its settings. `options` are for saving it."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    model_type, settings = MODELS[name]
    settings = json.loads(json.dumps(COMMON | settings | (changes or {})))
    config = AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    kind = AutoModel if name == "bert" else AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.float32).eval()
    randomise(model)
    model.save_pretrained(folder, **options)
    save_tokenizer(folder, word_piece=name == "bert")
    return model


def add_mtp_head(folder):
    """Gives a Qwen3.5 a head whose layer repeats layer 3. Returns the head's other tensors."""
    weights = folder / "model.safetensors"
    tensors = load_file(weights)
    layer = {
        name.replace("model.layers.3.", "mtp.layers.0."): values
        for name, values in tensors.items()
        if name.startswith("model.layers.3.")
    }
    width = COMMON["hidden_size"]
    shapes = dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], (width,))
    rng = np.random.default_rng(0)
    own = {
        f"mtp.{name}.weight": rng.normal(0, 0.1, shape).astype(np.float32)
        for name, shape in (shapes | {"fc": (width, 2 * width)}).items()
    }
    save_file(tensors | layer | own, weights)
    return own


def nest(folder, key, prefix, others):
    """Makes a text model one part of a checkpoint, whose `others` tensors see or hear."""
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps({key: json.loads(config.read_text())}))
    tensors = {name.replace("model.", prefix, 1): v for name, v in load_file(weights).items()}
    filler = next(iter(tensors.values()))
    save_file(tensors | dict.fromkeys(others, filler), weights)
