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
DEEPSEEK = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-6,  # `transformers` has this in the low ranks' norms, whatever is set.
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
}
# The published head count, and with the defaults the published widths.
GLM_FLASH = DEEPSEEK | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK_V2_LITE = DEEPSEEK | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    **scaled("yarn", mscale=0.707, mscale_all_dim=0.707, **ORIGINAL),
}
MAMBA = {"intermediate_size": 256, "rms_norm_eps": None, "layer_norm_epsilon": 1e-4}
MAMBA1 = MAMBA | {"time_step_rank": 32}
MAMBA2 = MAMBA | {"num_heads": 4, "n_groups": 2}
NEMOTRON = MAMBA | {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-M*-",
    "mamba_num_heads": 4,
    "mamba_head_dim": 80,
    "n_groups": 2,
}
# The published head counts and widths, of Nemotron 3 Nano.
NEMOTRON_MOE = NEMOTRON | {
    "hybrid_override_pattern": "MEM*E",
    "num_attention_heads": 32,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "n_routed_experts": 6,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 160,
    "routed_scaling_factor": 2.5,
}
# The published multipliers, of Granite 4.0 H Tiny. The larger epsilon shows where it is scaled.
GRANITE = {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 4,
    "mamba_d_state": 128,
    "num_local_experts": 6,
    "shared_intermediate_size": 96,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0078125,
    "logits_scaling": 6,
    "rms_norm_eps": 0.05,
    "tie_word_embeddings": True,
}
GRANITE_ROPE = {
    "layer_types": ["attention"] * 3,
    "position_embedding_type": "rope",
    "attention_multiplier": 0.125,
}
# The indexer's budget is well under the tests' 150 tokens.
QWEN4 = QWEN35_MOE | {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "ple_layer_ids": [2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 5,
    "indexer_n_heads": 16,  # With few, spans tie at 0, and PyTorch breaks ties in no set order.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 96,
    "indexer_compress_ratio": 4,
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
    "deepseek2": ("glm4_moe_lite", GLM_FLASH),
    "mamba": ("mamba", MAMBA1),
    "mamba2": ("mamba2", MAMBA2),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON_MOE),
    "granitehybrid": ("granitemoehybrid", GRANITE),
    "qwen4exp": ("qwen4_exp_text", QWEN4),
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
    "glm4moe with groups": ("glm4_moe", GLM4_MOE | GROUPS),
    "deepseek v2 lite": ("deepseek_v2", DEEPSEEK_V2_LITE),
    "deepseek v2": (
        "deepseek_v2",
        DEEPSEEK
        | GROUPS
        | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}
        | scaled("yarn", **ORIGINAL),
    ),
    "deepseek v3": (
        "deepseek_v3",
        DEEPSEEK | GROUPS | scaled("yarn", mscale=1.0, mscale_all_dim=1.0, **ORIGINAL),
    ),
    "mamba with biases": ("mamba", MAMBA1 | {"use_bias": True, "use_conv_bias": False}),
    "falcon mamba": ("falcon_mamba", MAMBA1 | {"mixer_rms_eps": 0.01}),
    "mamba2 with one group": ("mamba2", MAMBA2 | {"n_groups": 1, "use_bias": True}),
    "nemotron with latent experts": (
        "nemotron_h",
        NEMOTRON_MOE | {"moe_latent_size": 64, "mamba_num_heads": 8},
    ),
    "granite dense": ("granitemoehybrid", GRANITE | {"num_local_experts": 0}),
    "granite with RoPE alone": ("granitemoehybrid", GRANITE | GRANITE_ROPE),
    "granite dense with RoPE alone": (
        "granitemoehybrid",
        GRANITE | GRANITE_ROPE | {"num_local_experts": 0},
    ),
    "qwen4exp with published heads": (
        "qwen4_exp_text",
        QWEN4
        | {"num_attention_heads": 24, "head_dim": 256, "hc_lowrank": 320, "ple_layer_ids": []}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "indexer_n_heads": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "indexer_budget": 64},
    ),
}
MODELS = DECODERS | VARIATIONS | {"bert": ("bert", {"num_key_value_heads": 4, "pad_token_id": 0})}


def randomise(model):
    """Large enough that every parameter moves the result."""
    for name, values in model.state_dict().items():
        if not values.is_floating_point():
            continue  # The constants of Qwen 4's hash.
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
