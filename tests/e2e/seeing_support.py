"""The scripted model with a small random projector, and images to show it."""

import base64
import io

import gguf
import numpy as np
import pytest
from commands_support import rewrite
from formats_support import finish_gguf
from PIL import Image
from server_support import token

# An image is one span of this many tokens, between this markup, which is a token for each byte.
SPAN_TOKENS = 64
IMAGE_TOKENS = SPAN_TOKENS + len("<global-img>") + 2 * len("<fake_token_around_image>")


def write_projector(path, text_width=320, kind="idefics3"):
    width, patch, across = 32, 4, 16
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(text_width)
    writer.add_vision_image_size(patch * across)
    writer.add_vision_patch_size(patch)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(2 * width)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_use_gelu(True)
    layer = {f"attn_{part}": (width, width) for part in ["q", "k", "v", "out"]}
    layer |= {"ffn_up": (2 * width, width), "ffn_down": (width, 2 * width)}
    layer |= {"ln1": (width,), "ln2": (width,)}
    biased = {f"v.blk.0.{name}": shape for name, shape in layer.items()}
    biased |= {"v.patch_embd": (width, 3, patch, patch), "v.post_ln": (width,)}
    shapes = {f"{name}.weight": shape for name, shape in biased.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    shapes["v.position_embd.weight"] = (across * across, width)
    shapes["mm.model.fc.weight"] = (text_width, 4 * width)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.3, shape).astype(np.float32))
    finish_gguf(writer)
    return path


@pytest.fixture(scope="session")
def seeing(scripted, tmp_path_factory):
    """A model and its projector. It keeps to its script, with scores that depend on the prompt."""

    def attend(tensors):
        random = np.random.default_rng(0)
        for name, scale in [("attn_v", 0.1), ("attn_output", 0.0005)]:
            matrix = tensors[f"blk.0.{name}.weight"]
            matrix += random.normal(0, scale, matrix.shape)
        tensors["output.weight"] *= 0.5

    folder = tmp_path_factory.mktemp("seeing")
    tokens = gguf.GGUFReader(scripted).fields["tokenizer.ggml.tokens"].contents()
    tokens[token("<|fim_prefix|>")] = "<image>"
    model = rewrite(scripted, folder / "seeing.gguf", {"tokenizer.ggml.tokens": tokens}, attend)
    return model, write_projector(folder / "mmproj-F32.gguf")


def picture(color, kind="PNG", size=(40, 30)):
    file = io.BytesIO()
    Image.new("RGB", size, color).save(file, kind)
    return file.getvalue()


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{in_base64(file)}"


def image_part(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def text_part(text):
    return {"type": "text", "text": text}
