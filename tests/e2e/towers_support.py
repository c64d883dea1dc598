"""A small random checkpoint of each family that sees, with its processor, and images to show it."""

import base64
import io
import json
from dataclasses import dataclass, field

import numpy as np
import tokenizers
from families_support import COMMON, EXPERTS, GEMMA3, LFM2, QWEN4, QWEN35, randomise, rope
from PIL import Image, ImageDraw
from scores_support import PROSE
from server_support import CHAT

HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
SIGLIP = {
    "hidden_size": 96,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layer_norm_eps": 1e-4,
}
TILES = [(row, column) for row in range(1, 5) for column in range(1, 5)]


@dataclass
class Family:
    model_type: str
    text: dict
    vision: dict
    image_processor: tuple[str, dict]
    processor: tuple[str, dict]
    placeholder: str
    # The tokenizer's names for some markers, and the other markers.
    named_markers: dict[str, str]
    markers: list[str] = field(default_factory=list)
    settings: dict = field(default_factory=dict)


def qwen(model_type, text, **vision):
    # Heads of 72 and a hidden width that is no multiple of 32, as published.
    tower = {"depth": 3, "hidden_size": 144, "num_heads": 2, "intermediate_size": 112}
    tower |= {"out_hidden_size": COMMON["hidden_size"], "num_position_embeddings": 49}
    size = {"shortest_edge": 4 * 32 * 32, "longest_edge": 30 * 32 * 32}
    return Family(
        model_type,
        text,
        tower | vision,
        ("Qwen2VLImageProcessor", HALVES | {"patch_size": 16, "size": size}),
        ("Qwen3VLProcessor", {}),
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "image_token": "<|image_pad|>",
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
    )


def gemma4(kind, text, vision):
    layers = {key: GEMMA3[key] for key in ("num_hidden_layers", "layer_types")}
    layers |= {"head_dim": 32, "global_head_dim": 64, "sliding_window": 96, "pad_token_id": 1}
    layers |= {"hidden_size_per_layer_input": 0}
    return Family(
        "gemma4_unified" if kind else "gemma4",
        layers | text,
        vision,
        (f"Gemma4{kind}ImageProcessor", {"patch_size": 4, "max_soft_tokens": 70}),
        (f"Gemma4{kind}Processor", {}),
        "<|image|>",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    )


QWEN3_VL = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": rope(mrope_section=[8, 5, 3], mrope_interleaved=True),
}
GEMMA4_TOWER = {
    "hidden_size": 96,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 256,
}
FAMILIES = {
    "smolvlm": Family(
        "idefics3",
        {"model_type": "llama"},
        # As in the largest model, a tile has a few pixels past its last patch.
        SIGLIP | {"image_size": 60, "patch_size": 14},
        (
            "Idefics3ImageProcessor",
            HALVES | {"size": {"longest_edge": 180}, "max_image_size": {"longest_edge": 60}},
        ),
        ("Idefics3Processor", {"image_seq_len": 4}),
        "<image>",
        {"image_token": "<image>"},
        # llama.cpp needs an empty line to be one token.
        ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "\n\n"]
        + [f"<row_{row}_col_{column}>" for row, column in TILES],
    ),
    "qwen3.5": qwen("qwen3_5", QWEN35),
    "qwen3-vl": qwen("qwen3_vl", QWEN3_VL, deepstack_visual_indexes=[0, 1]),
    "qwen3-vl-moe": qwen("qwen3_vl_moe", QWEN3_VL | EXPERTS, deepstack_visual_indexes=[1]),
    # Its indexer chooses few enough spans that their places decide what a token sees.
    "qwen4": qwen("qwen4_exp", QWEN4 | {"indexer_budget": 16}),
    "gemma3": Family(
        "gemma3",
        GEMMA3,
        SIGLIP | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
        ("Gemma3ImageProcessor", HALVES | {"size": {"height": 112, "width": 112}}),
        ("Gemma3Processor", {"image_seq_length": 16}),
        "<start_of_image>",
        {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        settings={"mm_tokens_per_image": 16},
    ),
    "gemma4": gemma4(
        "", {"use_bidirectional_attention": "vision"}, GEMMA4_TOWER | {"standardize": True}
    ),
    "gemma4 clamped": gemma4(
        "",
        {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": COMMON["vocab_size"]},
        GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4 unified": gemma4(
        "Unified",
        {},
        {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80},
    ),
    "lfm2-vl": Family(
        "lfm2_vl",
        LFM2 | {"model_type": "lfm2"},
        SIGLIP | {"num_patches": 64, "vision_use_head": False},
        (
            "Lfm2VlImageProcessor",
            HALVES
            | {"tile_size": 96, "max_tiles": 4, "min_image_tokens": 4, "max_image_tokens": 12},
        ),
        ("Lfm2VlProcessor", {}),
        "<image>",
        {"image_token": "<image>"},
        ["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
        + [f"<|img_row_{row}_col_{column}|>" for row, column in TILES],
        {"projector_hidden_size": 160},
    ),
}


def make_tokenizer(family):
    from transformers import PreTrainedTokenizerFast

    markers = ["<|end|>", "<pad>", "<|video|>", *family.named_markers.values(), *family.markers]
    trained = tokenizers.ByteLevelBPETokenizer()
    size = COMMON["vocab_size"]
    trained.train([str(PROSE)], special_tokens=markers, vocab_size=size, show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        eos_token="<|end|>",
        pad_token="<pad>",
        extra_special_tokens=family.named_markers,
    )


def make_processor(family):
    import transformers

    name, settings = family.image_processor
    parts = {
        "image_processor": getattr(transformers, name)(**settings),
        "tokenizer": make_tokenizer(family),
        "chat_template": (
            "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}"
            "{% else %}{% for part in m.content %}"
            f"{{{{ '{family.placeholder}' if part.type == 'image' else part.text }}}}"
            "{% endfor %}{% endif %}<|end|>{% endfor %}assistant:"
        ),
    }
    name, settings = family.processor
    if name.startswith(("Gemma4", "Qwen")):
        parts["video_processor"] = getattr(transformers, name.replace("Proc", "VideoProc"))()
    if name.startswith("Gemma4"):
        extractor = name.replace("Processor", "AudioFeatureExtractor")
        parts["feature_extractor"] = getattr(transformers, extractor)()
    return getattr(transformers, name)(**parts, **settings)


def clamps_of(model):
    return [item for item in model.named_buffers() if item[0].endswith(("put_min", "put_max"))]


def set_clamps(model):
    """They all bite. The first layer's matrices share their inputs' bounds, as published."""
    for index, (name, bound) in enumerate(clamps_of(model)):
        size = 1.5 if ".layers.0." in name and ".input_" in name else 1 + index % 7 / 7
        bound.squeeze_().fill_(-size if name.endswith("min") else size)


def save_checkpoint(folder, name):
    """Returns the model and its processor."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    family = FAMILIES[name]
    processor = make_processor(family)
    suffix = "_index" if family.model_type == "gemma3" else "_id"
    token_id = processor.tokenizer.convert_tokens_to_ids
    settings = {role + suffix: token_id(text) for role, text in family.named_markers.items()}
    settings |= {"text_config": COMMON | {"max_position_embeddings": 1024} | family.text}
    settings |= {"vision_config": family.vision} | family.settings
    config = AutoConfig.for_model(family.model_type, **json.loads(json.dumps(settings)))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for _, bound in clamps_of(model):
        bound.unsqueeze_(0)
    randomise(model)
    for tensor, values in model.state_dict().items():
        if values.dim() > 3:  # A convolution.
            values.normal_(0, values[0].numel() ** -0.5)
        elif "pos_embed" in tensor or "position_embed" in tensor:
            values.normal_(0, 0.5)
    set_clamps(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def noisy_image(width, height):
    """Sharp edges over noise, so that any fault in resizing shows."""
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    draw.ellipse((width // 5, height // 4, width // 2, height * 3 // 4), "yellow", "black")
    draw.rectangle((width * 2 // 3, 0, width, height // 3), "blue", "white")
    return image


def data_url(image):
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def ask_both(server, oracle, processor, turns, tokens, **fields):
    """Each turn is a list of texts and images. Returns our greedy reply, and the oracle's."""
    import torch

    def conversation(image_part):
        def part(item):
            return {"type": "text", "text": item} if isinstance(item, str) else image_part(item)

        return [
            {"role": "assistant" if index % 2 else "user", "content": list(map(part, turn))}
            for index, turn in enumerate(turns)
        ]

    inputs = processor.apply_chat_template(
        conversation(lambda image: {"type": "image", "image": image}),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.no_grad():
        theirs = oracle.generate(**inputs, max_new_tokens=tokens, **options)
    messages = conversation(lambda i: {"type": "image_url", "image_url": {"url": data_url(i)}})
    ours = server.json(
        CHAT, {"messages": messages, "temperature": 0, "max_tokens": tokens} | fields
    )
    assert ours["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    return ours["choices"][0], theirs
