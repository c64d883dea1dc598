"""Small models written by outside libraries, and GGUF files read back by the `gguf` package."""

import functools
import json

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import save_file

WORDS = ["the", "fork", "rings", "at", "440", "hertz,", "and", "it's", "tuned;", "naïve", "音叉"]
TEXT = " ".join(np.random.default_rng(0).choice(WORDS, 600))
TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def read_gguf(path):
    """The keys' values and the tensors, each by name."""
    reader = gguf.GGUFReader(path)
    keys = {k: field.contents() for k, field in reader.fields.items() if not k.startswith("GGUF.")}
    return keys, {tensor.name: tensor for tensor in reader.tensors}


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def repack_gguf(source, target, pack, more_keys=None):
    """Copies a model, with the tensors that `pack(matrix)` returns by name for each matrix.

    Each is an array of floats, or a type's id and the bytes of a tensor of the matrix's shape.
    """
    keys, tensors = read_gguf(source)
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"))
    for name, value in (keys | (more_keys or {})).items():
        if type(value) is int:
            writer.add_uint32(name, value)
        else:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    contents = {name: (tensor.tensor_type, tensor.data) for name, tensor in tensors.items()}
    for tensor in tensors.values():
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            contents |= pack(tensor)
    for name, content in contents.items():
        if isinstance(content, tuple):
            # The package would look up the block size of a type whose bytes are unsigned.
            kind, data = content[0], content[1].view(np.int8)
            writer.add_tensor(name, data, tensors[name].shape[::-1].tolist(), kind)
        else:
            writer.add_tensor(name, content)
    finish_gguf(writer)
    return target


def refusal(driver, kind, *arguments, **options):
    """The message of a refusal, which must be one line and of that type of error."""
    lines = driver.error(*arguments, **options).splitlines()
    errors = [line for line in lines if not line.startswith(("info: ", "warning: "))]
    assert len(errors) == 1 and errors[0].startswith(f"{kind}: "), lines
    return errors[0]


def edit_json(path, **changes):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | changes))


@functools.cache
def byte_level_tokenizer():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|im_end|>"]
    tokenizer.train_from_iterator([TEXT], 280, special_tokens=specials, show_progress=False)
    return tokenizer.to_str()


def random_weights(config):
    """Large enough that attention is sharp, so that a wrong position or pairing shows."""
    width, hidden = config["hidden_size"], config["intermediate_size"]
    head = config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    attention_bias = config.get("attention_bias", False)
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    mlp_bias = config.get("mlp_bias", False)
    linears = {
        "self_attn.q_proj": (queries, width, qkv_bias),
        "self_attn.k_proj": (keys, width, qkv_bias),
        "self_attn.v_proj": (keys, width, qkv_bias),
        "self_attn.o_proj": (width, queries, attention_bias),
        "mlp.gate_proj": (hidden, width, mlp_bias),
        "mlp.up_proj": (hidden, width, mlp_bias),
        "mlp.down_proj": (width, hidden, mlp_bias),
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if config["model_type"] == "qwen3":
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}

    normal = np.random.default_rng(1).normal
    weights = {"model.norm.weight": normal(1, 0.2, width)}
    for name in ["model.embed_tokens"] + ([] if config["tie_word_embeddings"] else ["lm_head"]):
        weights[f"{name}.weight"] = normal(0, 2 * width**-0.5, (config["vocab_size"], width))
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        for name, length in norms.items():
            weights[f"{prefix}{name}.weight"] = normal(1, 0.2, length)
        for name, (rows, columns, has_bias) in linears.items():
            weights[f"{prefix}{name}.weight"] = normal(0, 1.5 * columns**-0.5, (rows, columns))
            if has_bias:
                weights[f"{prefix}{name}.bias"] = normal(0, 0.5, rows)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_checkpoint(folder, shards=1, edit_weights=None, **changes):
    """A folder as `transformers` saves it. `changes` go into config.json."""
    config = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 288,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | changes
    folder.mkdir(parents=True, exist_ok=True)
    edit_json(folder / "config.json", **config)
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>", chat_template=TEMPLATE)
    (folder / "tokenizer.json").write_text(byte_level_tokenizer())
    weights = random_weights(config)
    if edit_weights:
        edit_weights(weights)
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({n: w for n, w in weights.items() if files[n] == file}, folder / file)
    edit_json(folder / "model.safetensors.index.json", weight_map=files)
    return folder
