"""A checkpoint's tower inside its model's file, under the names of Ollama's converter."""

import json
import re

import numpy as np
from commands_support import rewrite
from formats_support import read_gguf
from safetensors.numpy import load_file

NAMES = {
    r".*vision_tower(\.vision_model)?(\.embeddings)?|.*visual": "v",
    r".*multi_modal_projector": "mm",
    r"encoder\.layers|blocks": "blk",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.out_proj": "attn_output",
    r"attn\.proj": "attn_out",
    r"patch_embed\.proj": "patch_embed",
    r"deepstack_merger_list": "deepstack_merger",
    r"projection_weight": "projection.weight",
}
KEYS = {
    "block_count": ["depth", "num_hidden_layers"],
    "embedding_length": ["hidden_size"],
    "attention.head_count": ["num_heads", "num_attention_heads"],
    "attention.layer_norm_epsilon": ["layer_norm_eps"],
    **{key: [key] for key in ["patch_size", "image_size", "spatial_merge_size"]},
    **{key: [key] for key in ["image_mean", "image_std", "shortest_edge", "longest_edge"]},
}


def read_tower(folder):
    tower = {}
    for name, values in load_file(folder / "model.safetensors").items():
        for pattern, theirs in NAMES.items():
            name = re.sub(pattern, theirs, name)
        if "attn.qkv" in name:
            for part, third in zip("qkv", np.split(values, 3), strict=True):
                tower[name.replace("attn.qkv", f"attn_{part}")] = third
        elif name == "v.patch_embed.weight":
            tower[name] = values.reshape(-1, *values.shape[2:])
        elif name.startswith(("v.", "mm.")):
            tower[name] = values + 1 if name.endswith("soft_emb_norm.weight") else values
    return tower


def save_as_ollama_does(folder, model, target):
    """`model` is the checkpoint's language model as a GGUF file."""
    config = json.loads((folder / "config.json").read_text())
    images = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    settings = config["vision_config"] | images | images["size"]
    keys = {
        f"vision.{key}": settings[name]
        for key, names in KEYS.items()
        for name in names
        if name in settings
    }
    keys["mm.tokens_per_image"] = config.get("mm_tokens_per_image")
    if layers := settings.get("deepstack_visual_indexes"):
        keys |= {"vision.deepstack_visual_indexes": layers, "n_deepstack_layers": None}
        sections = config["text_config"]["rope_parameters"]["mrope_section"]
        keys |= {"mrope_sections": sections, "rope.dimension_sections": None}
    family = read_gguf(model)[0]["general.architecture"]
    keys = {f"{family}.{key}": value for key, value in keys.items()}
    return rewrite(model, target, keys, lambda tensors: tensors.update(read_tower(folder)))
