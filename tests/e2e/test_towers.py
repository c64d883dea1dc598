"""Projectors against `transformers`: the prompt, the pixels, the tower's rows and the logits."""

import functools
import io
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest
from formats_support import edit_json, finish_gguf, read_gguf
from logits_support import DEVICES, assert_close
from ollama_towers_support import save_as_ollama_does
from safetensors.numpy import load_file, save_file
from server_support import Server
from stores_support import add_to_ollama
from towers_support import FAMILIES, ask_both, noisy_image, save_checkpoint

# Enlarged, shrunk, and left alone along one axis or both; tiled and not; wide, tall and thin.
SIZES = [(1, 1), (37, 91), (96, 64), (128, 100), (333, 170), (200, 640), (900, 11), (5, 700)]
PAIR = [(333, 170), (37, 91)]


@dataclass
class Piece:
    markup: str
    pixels: np.ndarray
    rows: np.ndarray


@dataclass
class Seeing:
    family: object
    folder: Path
    oracle: object
    processor: object

    @property
    def model(self):
        return self.folder / "model.gguf"

    @property
    def projector(self):
        return self.folder / "mmproj-model.gguf"

    def prepare(self, image, **options):
        text = [self.family.placeholder]
        return self.processor(text=text, images=[[image]], return_tensors="pt", **options)

    def media_rows(self, inputs):
        """What the language model is given for the images' tokens."""
        import torch

        seen = {}
        body = self.oracle.model
        text_model = getattr(body, "text_model", None) or body.language_model
        record = text_model.register_forward_pre_hook(
            lambda _module, _arguments, named: seen.update(named), with_kwargs=True
        )
        with torch.no_grad(), record:
            self.oracle(**inputs)
        first = seen["inputs_embeds"][inputs["input_ids"] == self.oracle.config.image_token_id]
        return torch.cat([first, *(seen.get("deepstack_visual_embeds") or [])], 1).numpy()


@pytest.fixture(scope="module")
def seeing(kamerton, tmp_path_factory):
    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp("tower")
        oracle, processor = save_checkpoint(folder, name)
        kamerton("convert", folder, folder / "model.gguf", "F32")
        return Seeing(FAMILIES[name], folder, oracle, processor)

    return convert


@pytest.fixture
def see(built, tmp_path):
    """Returns each image's pieces, the last of which has only the closing markup."""

    def run(files, images, device="none", least=0, most=0, projector=None):
        paths = [tmp_path / f"{index}.png" for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path, compress_level=0)
        arguments = [files.model, projector or files.projector, device, least, most, *paths]
        stream = io.BytesIO(built("tower_driver")(*arguments, input=b"").stdout)

        def record():
            return stream.read(struct.unpack("I", stream.read(4))[0])

        def read_pieces():
            markup = record().decode()
            piece = Piece(markup, *(np.frombuffer(record(), np.float32) for _ in range(2)))
            return [piece, *read_pieces()] if piece.pixels.size else [piece]

        return [read_pieces() for _ in images]

    return run


def in_token_order(patches, columns, merge):
    """From patches that come row by row."""
    blocks = patches.reshape(-1, merge, columns // merge, merge, patches.shape[-1])
    return blocks.transpose(0, 2, 1, 3, 4).ravel()


def expected_pixels(family, inputs):
    """Each patch's values as [row][column][channel], with the patches of a token together."""
    values = inputs["pixel_values"].numpy()
    if "image_grid_thw" in inputs:
        return values.reshape(-1, 3, 2, 16, 16)[:, :, 0].transpose(0, 2, 3, 1).ravel()
    if "image_position_ids" in inputs:
        columns = inputs["image_position_ids"][0, :, 0].numpy()
        patches = values[0][columns >= 0]
        if family.model_type == "gemma4_unified":
            return patches.ravel()
        return in_token_order(2 * patches - 1, columns.max() + 1, 3)
    if "spatial_shapes" in inputs:
        views = zip(values, inputs["spatial_shapes"].tolist(), strict=True)
        return np.concatenate([in_token_order(v[: h * w], w, 2) for v, (h, w) in views])
    side = family.vision["patch_size"]
    count = values.shape[-1] // side
    seen = values[..., : count * side, : count * side].reshape(-1, 3, count, side, count, side)
    return in_token_order(seen.transpose(0, 2, 4, 3, 5, 1).reshape(-1, 3 * side**2), count, 2)


def count_tokens(files, piece):
    parts = 1 + len(files.family.vision.get("deepstack_visual_indexes", []))
    return piece.rows.size // parts // files.oracle.config.text_config.hidden_size


def assert_prepared_alike(files, pieces, inputs):
    token = files.family.named_markers["image_token"]
    prompt = "".join(piece.markup + token * count_tokens(files, piece) for piece in pieces)
    assert prompt == files.processor.decode(inputs["input_ids"][0])
    # One step of one byte would be 4e-3 or more.
    ours = np.concatenate([piece.pixels for piece in pieces])
    np.testing.assert_allclose(ours, expected_pixels(files.family, inputs), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["smolvlm", "qwen3.5", "gemma3", "gemma4", "gemma4 unified", "lfm2-vl"]
)
def test_prompts_and_pixels_are_the_processors(seeing, see, name):
    files = seeing(name)
    # Thinner images would exceed these models' limits on tokens.
    sizes = SIZES[:-2] if name in ("qwen3.5", "lfm2-vl") else SIZES
    images = [noisy_image(*size) for size in sizes]
    for image, pieces in zip(images, see(files, images), strict=True):
        assert_prepared_alike(files, pieces, files.prepare(image))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_towers_rows_match(seeing, see, name):
    files = seeing(name)
    images = [noisy_image(*size) for size in PAIR]
    expected = [files.media_rows(files.prepare(image)) for image in images]
    for device in DEVICES:
        for pieces, theirs in zip(see(files, images, device), expected, strict=True):
            ours = np.concatenate([piece.rows for piece in pieces])
            assert_close(f"{name} on {device}", ours, theirs.ravel())


def assert_logits_match_after_two_images(name, server, files, **fields):
    first, second = (noisy_image(*size) for size in PAIR)
    turns = [["Look at ", first, " and say what it is."], ["A shape."], [second, "And this?"]]
    fields |= {"logprobs": True, "top_logprobs": 20}
    reply, theirs = ask_both(server, files.oracle, files.processor, turns, 4, **fields)
    ours, expected = [], []
    for token, logits in zip(reply["logprobs"]["content"], theirs.logits, strict=True):
        scores = logits[0].log_softmax(0).numpy()
        ours += [best["logprob"] - scores.mean() for best in token["top_logprobs"]]
        expected += [scores[best["id"]] - scores.mean() for best in token["top_logprobs"]]
    assert_close(name, np.array(ours), np.array(expected))


SMALL_STEPS = ["-dev", "CPU", "-c", 512, "-ub", 100]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_after_two_images(kamerton, seeing, name):
    files = seeing(name)
    with Server(kamerton, "-m", files.model, "--mmproj", files.projector, *SMALL_STEPS) as server:
        assert_logits_match_after_two_images(name, server, files)


def test_an_indexers_span_may_start_in_an_earlier_step(kamerton, seeing):
    files = seeing("qwen4")
    options = ["--mmproj", files.projector, "-dev", "CPU", "-c", 512, "-ub", 7]
    with Server(kamerton, "-m", files.model, *options) as server:
        assert_logits_match_after_two_images("qwen4", server, files)


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "qwen3-vl"])
def test_the_tower_in_ollamas_file_is_the_checkpoints(kamerton, seeing, tmp_path, name):
    files = seeing(name)
    path = save_as_ollama_does(files.folder, files.model, tmp_path / "whole.gguf")
    add_to_ollama(
        tmp_path / "store", "registry.ollama.ai/library/whole/1b", model=path.read_bytes()
    )
    with Server(kamerton, *SMALL_STEPS, env={"OLLAMA_MODELS": tmp_path / "store"}) as server:
        assert "image" in server.json("/v1/models/whole:1b")["architecture"]["input_modalities"]
        assert_logits_match_after_two_images(name, server, files, model="whole:1b")
    noisy_image(40, 30).save(tmp_path / "image.png")
    kamerton("run", "-m", path, "--image", tmp_path / "image.png", "-p", "Hi", "-n", 1, "-t", 1)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5", "gemma3", "gemma4", "lfm2-vl"])
def test_the_thinnest_images_are_seen(seeing, see, name):
    files = seeing(name)
    for pieces in see(files, [noisy_image(1, 10000), noisy_image(10000, 1)], "CPU"):
        assert all(piece.rows.size and np.isfinite(piece.rows).all() for piece in pieces[:-1])


@pytest.mark.parametrize(
    ("name", "least", "most", "theirs"),
    [
        ("qwen3.5", 40, 50, {"size": {"shortest_edge": 40 * 1024, "longest_edge": 50 * 1024}}),
        ("qwen3.5", 0, 3, {"size": {"shortest_edge": 3 * 1024, "longest_edge": 3 * 1024}}),
        ("gemma4 unified", 0, 70, {}),
        ("lfm2-vl", 1, 20, {"min_image_tokens": 1, "max_image_tokens": 20}),
        ("smolvlm", 0, 12, {"size": {"longest_edge": 120}}),
        ("smolvlm", 0, 4, {"size": {"longest_edge": 60}}),
    ],
)
def test_limits_on_tokens_act_as_the_processors(seeing, see, name, least, most, theirs):
    files = seeing(name)
    image = noisy_image(333, 160)
    (pieces,) = see(files, [image], least=least, most=most)
    assert_prepared_alike(files, pieces, files.prepare(image, **theirs))


def rewrite(source, target, keys=None, rename=lambda name: name, more_tensors=()):
    """Copies a GGUF file. A key that becomes None is dropped."""
    reader = gguf.GGUFReader(source)
    fields = {name: f for name, f in reader.fields.items() if not name.startswith("GGUF.")}
    values = {name: field.contents() for name, field in fields.items()} | (keys or {})
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"))
    for name, value in values.items():
        if value is not None:
            kinds = fields[name].types if name in fields else [gguf.GGUFValueType.get_type(value)]
            writer.add_key_value(name, value, *kinds)
    for tensor in reader.tensors:
        writer.add_tensor(rename(tensor.name), tensor.data)
    for name in more_tensors:
        writer.add_tensor(name, np.ones(4, np.float32))
    finish_gguf(writer)
    return target


def exchange_up_and_down(name):
    return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")


WITH_SOUND = {
    "keys": {
        "clip.projector_type": None,
        "clip.vision.projector_type": "gemma4v",
        "clip.audio.projector_type": "gemma4a",
        "clip.has_audio_encoder": True,
    },
    "more_tensors": ["a.blk.0.attn_q.weight", "mm.a.input_projection.weight"],
}


@pytest.mark.parametrize(
    ("name", "changes"), [("gemma4", WITH_SOUND), ("smolvlm", {"rename": exchange_up_and_down})]
)
def test_other_published_layouts_give_the_same_rows(seeing, see, tmp_path, name, changes):
    files, images = seeing(name), [noisy_image(40, 30)]
    other = rewrite(files.projector, tmp_path / "other.gguf", **changes)
    ours, theirs = (see(files, images, "CPU", projector=p)[0][0] for p in (None, other))
    assert np.array_equal(ours.rows, theirs.rows)


@pytest.mark.parametrize(
    ("model", "projector", "keys", "limits", "message"),
    [
        (
            "gemma3",
            "gemma3",
            {"clip.vision.projection_dim": 96},
            (0, 0),
            "96 wide, and .* 128 wide",
        ),
        ("gemma3", "smolvlm", {}, (0, 0), "needs the token <image>"),
        ("gemma3", "qwen3.5", {}, (0, 0), "needs gemma3.rope.dimension_sections"),
        ("qwen3.5", "qwen3-vl", {}, (0, 0), "2 deepstack layers, and that model has 0"),
        ("gemma3", "gemma3", {"clip.projector_type": "pixtral"}, (0, 0), "pixtral.*one of: gemma3"),
        ("gemma3", "gemma3", {"clip.projector_type": None}, (0, 0), "is no projector"),
        ("gemma3", "gemma3", {"clip.use_gelu": False}, (0, 0), "clip.use_gelu"),
        ("gemma3", "gemma3", {"clip.vision.block_count": 1}, (0, 0), "v.blk.1"),
        ("gemma3", "gemma3", {}, (0, 8), "makes 16 tokens of each view"),
        ("gemma4", "gemma4", {}, (0, 280), "up to 85 tokens"),
        ("qwen3.5", "qwen3.5", {}, (9, 8), "at least 9 tokens and at most 8"),
    ],
)
def test_refusals_name_their_cause(
    built, seeing, tmp_path, model, projector, keys, limits, message
):
    path = rewrite(seeing(projector).projector, tmp_path / "mmproj.gguf", keys)
    error = built("tower_driver").error(seeing(model).model, path, "none", *limits)
    assert re.search(message, error), error


def copy_checkpoint(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.gguf"))
    return target


def test_transposed_experts_convert_alike(kamerton, seeing, tmp_path):
    """As the published Qwen3-VL has them."""
    files = seeing("qwen3-vl-moe")
    folder = copy_checkpoint(files.folder, tmp_path / files.folder.name)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].transpose(0, 2, 1).copy()
    save_file(tensors, folder / "model.safetensors")
    kamerton("convert", folder, tmp_path / "model.gguf", "F32", "--no-mmproj")
    assert (tmp_path / "model.gguf").read_bytes() == files.model.read_bytes()
    assert not (tmp_path / "mmproj-model.gguf").exists()


def test_a_tower_that_cannot_be_converted_leaves_the_text_model(kamerton, seeing, tmp_path):
    folder = copy_checkpoint(seeing("gemma3").folder, tmp_path / "checkpoint")
    settings = seeing("gemma3").processor.image_processor.to_dict() | {"do_pan_and_scan": True}
    edit_json(folder / "processor_config.json", image_processor=settings)
    assert "do_pan_and_scan" in kamerton("convert", folder, tmp_path / "model.gguf").stderr
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["model.gguf"]
    assert "do_pan_and_scan" in kamerton.error("convert", folder, tmp_path / "p.gguf", "--mmproj")


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3", "gemma4 clamped", "lfm2-vl"])
def test_llama_cpp_sees_through_our_files(kamerton, llama_cpp, seeing, see, tmp_path, name):
    files, image = seeing(name), noisy_image(96, 64)
    projector = tmp_path / "mmproj.gguf"
    kamerton("convert", files.folder, projector, "Q4_0", "--mmproj")
    assert read_gguf(projector)[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0
    ours, exact = (see(files, [image], "CPU", projector=p)[0][0] for p in (projector, None))
    assert_close(f"{name} in Q8_0", ours.rows, exact.rows, 0.03)
    options = ["--image", tmp_path / "0.png", "-p", "Hi", "-n", 1, "-t", 1, "-c", 512, "--jinja"]
    llama_cpp("llama-mtmd-cli")("-m", files.model, "--mmproj", projector, "--no-warmup", *options)
