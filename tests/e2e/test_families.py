"""Every family through `convert`, against `transformers` and llama.cpp.

Errors are relative to the root mean square of the right values. What there is comes from the KV
cache, which rounds to 11 bits.
"""

import functools
import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from commands_support import refusal, rewrite
from families_support import (
    DECODERS,
    MODELS,
    VOCABULARY,
    add_mtp_head,
    long_rope,
    nest,
    save_model,
    scaled,
)
from formats_support import edit_json, read_gguf
from llama_server_support import LlamaServer
from mock_hub import REPOSITORY, MockHub
from safetensors.numpy import load_file, save_file
from scores_support import PROSE, score
from server_support import Server

LIMIT = 1e-3
DEVICES = ["reference", "CPU"]
# Longer than every window, and than two pages of the cache.
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 150)
SENTENCES = [
    "A tuning fork rings at 440 hertz.",
    "Naïve CAFÉ owners don't re-use unaffordable 音叉!",
    "x",
    PROSE.read_text()[:900],
]


@dataclass(frozen=True)
class Converted:
    folder: Path
    path: Path
    oracle: object

    def expected(self, tokens):
        """Each token's logits, or its row of an embedding model."""
        import torch

        with torch.no_grad():
            return self.oracle(torch.tensor(tokens)[None], use_cache=False)[0][0].numpy()


@pytest.fixture(scope="module")
def converted(kamerton, tmp_path_factory):
    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp("family")
        oracle = save_model(folder, name)
        kamerton("convert", folder, folder / "model.gguf", "F32")
        return Converted(folder, folder / "model.gguf", oracle)

    return convert


@pytest.fixture
def run_steps(built):
    """A step maps each of its sequences to that one's next tokens. Returns each one's rows."""

    def run(path, device, steps):
        lines = [
            ",".join(" ".join(map(str, [sequence, *tokens])) for sequence, tokens in step.items())
            for step in steps
        ]
        output = built("models_driver")(path, device, input="\n".join(lines).encode()).stdout
        owners = np.array([s for step in steps for s, tokens in step.items() for _ in tokens])
        rows = np.frombuffer(output, np.float32).reshape(len(owners), -1)
        return [rows[owners == sequence] for sequence in range(owners.max() + 1)]

    return run


def assert_close(label, ours, theirs, limit=LIMIT):
    assert ours.shape == theirs.shape
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f"{label}: {error:.1e}")
    assert error < limit, label


@pytest.mark.parametrize("name", MODELS)
def test_results_match_transformers(converted, run_steps, name):
    model = converted(name)
    expected = model.expected(TOKENS)
    for device in DEVICES:
        assert_close(device, run_steps(model.path, device, [{0: TOKENS}])[0], expected)


def test_opencl_leaves_the_n_grams_to_the_cpu(opencl, kamerton, converted):
    model = converted("qwen4exp")
    flags = ["-m", model.path, "-c", 150, "--chunks", 1, "-dev", "OpenCL0", "-ub", 40]
    scores = score(kamerton, "perplexity", *flags)
    ours, theirs = scores.log_probabilities, model.expected(scores.chunks[0])[75:-1]
    assert_close("OpenCL0", *(it - it.mean(1, keepdims=True) for it in [ours, theirs]))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "qwen4exp"])
def test_opencl_matches_transformers(opencl, converted, run_steps, name):
    model = converted(name)
    steps = [{0: TOKENS[:140]}, {0: TOKENS[140:149]}, {0: TOKENS[149:]}]
    rows = run_steps(model.path, "OpenCL0", steps if name in DECODERS else [{0: TOKENS}])[0]
    assert_close("OpenCL0", rows, model.expected(TOKENS))


PEER_VARIATIONS = ["mixtral", "gemma4 small", "deepseek v2 lite", "deepseek v3", "granite dense"]
PEER_VARIATIONS += ["nemotron with latent experts", "granite with RoPE alone"]
PEER_VARIATIONS += ["granite dense with RoPE alone"]


# The llama.cpp that the tests were written against has no LFM3.
@pytest.mark.parametrize("name", [*sorted(DECODERS.keys() - {"lfm3"}), *PEER_VARIATIONS])
def test_predictions_match_llama_cpp(kamerton, llama_cpp, converted, name):
    assert_agrees_with_llama_cpp(kamerton, llama_cpp, converted(name).path)


def assert_agrees_with_llama_cpp(kamerton, llama_cpp, path):
    def logits(*command):
        scores = score(*command, "-m", path, "-c", 150, "--chunks", 1, "-t", 1)
        return scores.log_probabilities - scores.log_probabilities.mean(1, keepdims=True)

    ours = logits(kamerton, "perplexity", "-dev", "CPU", "-ub", 40)
    exact = ["-b", 150, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    assert_close("llama.cpp", ours, logits(llama_cpp("llama-perplexity"), *exact))


STEPPED = ["qwen35", "qwen35moe", "lfm2", "lfm2moe", "gemma3", "gemma4 small"]
STEPPED += ["deepseek v3", "mamba", "nemotron_h", "qwen4exp"]


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize("device", DEVICES)
def test_steps_and_neighbours_do_not_change_a_result(converted, run_steps, name, device):
    model = converted(name)
    whole = run_steps(model.path, device, [{0: TOKENS}])[0]
    singly = run_steps(model.path, device, [{0: [token]} for token in TOKENS])[0]
    other = TOKENS[::-1].copy()
    batched = run_steps(
        model.path,
        device,
        [
            {1: other[:70], 0: TOKENS[:1]},
            {0: TOKENS[1:3], 2: TOKENS[:5], 1: other[70:71]},
            {2: TOKENS[5:6], 1: other[71:72], 0: TOKENS[3:4]},
            {1: other[72:], 0: TOKENS[4:], 2: TOKENS[6:7]},
        ],
    )
    # The CPU's kernels sum in different orders, which can change how the cache rounds a value.
    limit = 1e-7 if device == "reference" else 1e-4
    assert_close("token by token", singly, whole, limit)
    assert_close("batched", batched[0], whole, limit)
    assert_close("a short neighbour", batched[2], whole[:7], limit)
    assert_close("a long neighbour", batched[1], model.expected(other))


def tensor_bytes(path):
    return {name: tensor.data.tobytes() for name, tensor in read_gguf(path)[1].items()}


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe", "lfm2moe", "nemotron_h_moe", "qwen4exp"])
def test_experts_convert_alike_stacked_or_apart(kamerton, converted, tmp_path, name):
    save_model(tmp_path, name, save_original_format=False)
    assert b"experts.down_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert b"experts.5." in (converted(name).folder / "model.safetensors").read_bytes()
    kamerton("convert", tmp_path, tmp_path / "model.gguf", "F32")
    assert tensor_bytes(tmp_path / "model.gguf") == tensor_bytes(converted(name).path)


@pytest.mark.parametrize(
    ("name", "key", "prefix", "others"),
    [
        ("lfm2", "lfm", "lfm.", ["conformer.pre_encode.out.weight", "depth_linear.weight"]),
        ("qwen35", "text_config", "model.language_model.", ["model.visual.a", "mtp.fc.weight"]),
        ("gemma3", "text_config", "language_model.model.", ["vision_tower.a", "vision_tower.b"]),
    ],
    ids=["LFM2.5-Audio", "Qwen3.5", "Gemma 3"],
)
def test_a_model_that_hears_or_sees_gives_its_text_model(
    kamerton, converted, run_steps, tmp_path, name, key, prefix, others
):
    model = converted(name)
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    nest(folder, key, prefix, others)
    assert (
        "2 tensors play no part" in kamerton("convert", folder, tmp_path / "m.gguf", "F32").stderr
    )
    ours = run_steps(tmp_path / "m.gguf", "CPU", [{0: TOKENS}])[0]
    assert_close(name, ours, model.expected(TOKENS))


NEXTN_NORMS = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}


def block_bytes(path, block):
    tensors, stem = tensor_bytes(path), f"blk.{block}."
    return {name.removeprefix(stem): tensors[name] for name in tensors if name.startswith(stem)}


def assert_llama_cpp_drafts(llama_cpp, path):
    request = {"prompt": "the", "n_predict": 8, "grammar": "root ::= [a-z]{200}"}
    with LlamaServer(llama_cpp("llama-server"), "-m", path, "--spec-type", "draft-mtp") as server:
        assert server.json("/completion", request)["timings"]["draft_n"] > 0


@pytest.mark.parametrize(("name", "nested"), [("qwen35", True), ("qwen35moe", False)])
def test_an_mtp_head_becomes_one_more_block(kamerton, llama_cpp, converted, tmp_path, name, nested):
    model, path = converted(name), tmp_path / "m.gguf"
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    own = add_mtp_head(folder)
    if nested:
        nest(folder, "text_config", "model.language_model.", [])
    assert "left out" not in kamerton("convert", folder, path, "F32").stderr
    keys = read_gguf(path)[0]
    assert (keys[f"{name}.block_count"], keys[f"{name}.nextn_predict_layers"]) == (5, 1)
    assert tensor_bytes(path).items() > tensor_bytes(model.path).items()
    expected = block_bytes(path, 3) | {"nextn.eh_proj.weight": own["mtp.fc.weight"].tobytes()}
    for target, source in NEXTN_NORMS.items():
        expected[f"nextn.{target}.weight"] = (own[f"mtp.{source}.weight"] + 1).tobytes()
    assert block_bytes(path, 4) == expected
    assert_llama_cpp_drafts(llama_cpp, path)
    run = ("run", "-p", "the", "-n", 8, "--temp", 0, "-dev", "CPU", "-m")
    assert kamerton(*run, path).stdout == kamerton(*run, model.path).stdout


def test_an_mtp_head_follows_the_layers_that_are_kept(kamerton, llama_cpp, tmp_path):
    whole, cut = tmp_path / "whole.gguf", tmp_path / "cut.gguf"
    save_model(tmp_path, "qwen35 with its own layers")
    add_mtp_head(tmp_path)
    kamerton("convert", tmp_path, whole, "F32")
    kamerton("convert", whole, cut, "F32", "--layers", 3)
    for path, layers in [(whole, 4), (cut, 3)]:
        keys = read_gguf(path)[0]
        assert (keys["qwen35.block_count"], keys["qwen35.nextn_predict_layers"]) == (layers + 1, 1)
        assert keys["qwen35.attention.recurrent_layers"] == [True] * 2 + [False] * (layers - 1)
        assert_llama_cpp_drafts(llama_cpp, path)
        kamerton("run", "-m", path, "-p", "the", "-n", 1, "-dev", "CPU")
    assert block_bytes(cut, 3) == block_bytes(whole, 4) and not block_bytes(cut, 4)
    assert "from 1 to 4" in refusal(kamerton, "convert", whole, cut, "F32", "--layers", 5)


@pytest.mark.parametrize("flaw", ["absent", "incomplete", "misshapen"])
def test_a_checkpoint_without_a_sound_mtp_head_converts_without_one(
    kamerton, converted, tmp_path, flaw
):
    model = converted("qwen35moe")
    folder = shutil.copytree(model.folder, tmp_path / model.folder.name)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    if flaw != "absent":
        add_mtp_head(folder)
        tensors = load_file(folder / "model.safetensors")
        norm = tensors.pop("mtp.norm.weight")
        tensors |= {"mtp.norm.weight": norm[:32]} if flaw == "misshapen" else {}
        save_file(tensors, folder / "model.safetensors")
    messages = kamerton("convert", folder, tmp_path / "m.gguf", "F32").stderr
    assert ("mtp.norm.weight" in messages) == (flaw != "absent")
    assert (tmp_path / "m.gguf").read_bytes() == model.path.read_bytes()


def as_ollama_saves_it(tensors):
    for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
        tensors[name.removesuffix(".bias")] = tensors.pop(name)
    tensors["v.blk.0.attn_q.weight"] = tensors["mtp.fc.weight"] = np.ones((4, 32), np.float32)


def with_prediction_block(tensors):
    for name in [name for name in tensors if name.startswith("blk.3.")]:
        tensors[name.replace("3", "4", 1)] = tensors[name]
    tensors["blk.4.nextn.enorm.weight"] = tensors["output_norm.weight"]


OLLAMA = {"rope.dimension_sections": [3, 3, 2], "attention.head_count_kv": [0, 0, 0, 2]}
DECLARED = {"block_count": 5, "nextn_predict_layers": 1}
OTHER_WRITERS = {
    "Ollama": (OLLAMA, as_ollama_saves_it),
    "a prediction block": (DECLARED, with_prediction_block),
    "an undeclared prediction block": ({"block_count": 5}, with_prediction_block),
    "a missing prediction block": (DECLARED, None),
    "a missing undeclared prediction block": ({"block_count": 5}, None),
}


def test_unordered_value_heads_call_for_a_conversion(kamerton, converted, tmp_path):
    model = converted("qwen35")
    path = rewrite(model.path, tmp_path / "m.gguf", {"qwen35.ssm.v_head_reordered": False})
    run = ("run", "-m", path, "-p", "the", "-n", 1, "-dev", "CPU")
    assert refusal(kamerton, *run).endswith("run `kamerton convert` on the checkpoint")
    kamerton("convert", model.folder, path)
    kamerton(*run)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
@pytest.mark.parametrize(("keys", "edit"), OTHER_WRITERS.values(), ids=OTHER_WRITERS)
def test_qwen35_from_other_writers(kamerton, converted, run_steps, tmp_path, name, keys, edit):
    model = converted(name)
    keys = {f"{name}.{key}": value for key, value in keys.items()}
    path = rewrite(model.path, tmp_path / "m.gguf", keys, edit)
    assert_close(name, run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))

    needed = "blk.3.attn_output.weight"
    path = rewrite(path, tmp_path / "bad.gguf", edit_tensors=lambda tensors: tensors.pop(needed))
    assert f"lacks the tensor {needed}" in refusal(kamerton, "run", "-m", path, "-p", "the")


def merging(merged, *parts):
    """Joins the rows of those tensors, within each expert, in every block that has them."""

    def edit(tensors):
        firsts = [name for name in tensors if name.split(".")[2:3] == [parts[0]]]
        assert firsts
        for first in firsts:
            values = [tensors.pop(first.replace(parts[0], part)) for part in parts]
            tensors[first.replace(parts[0], merged)] = np.concatenate(values, values[0].ndim // 3)

    return edit


GATE_UP = merging("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
MERGES = [
    ("qwen35", merging("attn_qkv_gate", "attn_qkv", "attn_gate")),
    ("qwen35", merging("ssm_beta_alpha", "ssm_beta", "ssm_alpha")),
    ("qwen35", merging("attn_qkv", "attn_q", "attn_k", "attn_v")),
    ("qwen2", merging("attn_qkv", "attn_q", "attn_k", "attn_v")),
    ("llama with biases", merging("ffn_gate_up", "ffn_gate", "ffn_up")),
    *((name, GATE_UP) for name in ["qwen3moe", "qwen35moe", "lfm2moe"]),
]


@pytest.fixture
def assert_twins(kamerton, run_steps, tmp_path):
    def check(paths, devices):
        for file_type in ["F32", "Q8_0"]:
            twins = [tmp_path / f"twin-{index}.gguf" for index in range(2)]
            for path, twin in zip(paths, twins, strict=True):
                kamerton("convert", path, twin, file_type)
            for device in devices:
                steps = [{0: TOKENS[:40]}, {0: TOKENS[40:41]}]
                assert np.array_equal(*(run_steps(twin, device, steps)[0] for twin in twins))

    return check


@pytest.mark.parametrize(("name", "merge"), MERGES)
def test_merged_tensors_give_their_twins_logits(converted, assert_twins, tmp_path, name, merge):
    plain = converted(name).path
    assert_twins([plain, rewrite(plain, tmp_path / "merged.gguf", None, merge)], DEVICES)


def test_opencl_runs_merged_experts(opencl, converted, assert_twins, tmp_path):
    plain = converted("qwen3moe").path
    assert_twins([plain, rewrite(plain, tmp_path / "merged.gguf", None, GATE_UP)], ["OpenCL0"])


def test_merged_experts_of_any_width_run(converted, assert_twins, tmp_path):
    def narrow(tensors):
        for name in [name for name in tensors if name.endswith("_exps.weight")]:
            tensors[name] = tensors[name].take(range(40), 2 if "down" in name else 1)

    keys = {"qwen3moe.expert_feed_forward_length": 40}
    plain = rewrite(converted("qwen3moe").path, tmp_path / "plain.gguf", keys, narrow)
    assert_twins([plain, rewrite(plain, tmp_path / "merged.gguf", None, GATE_UP)], DEVICES)


def test_ollamas_gemma3_is_the_checkpoints_model(kamerton, converted, run_steps, tmp_path):
    model = converted("gemma3 with a soft cap")
    own = read_gguf(model.path)[0]
    keys = {
        "gemma3.rope.freq_base": None,
        "gemma3.rope.freq_base_swa": None,
        "gemma3.rope.global.freq_base": 5000.0,
        "gemma3.rope.local.freq_base": 300.0,
        "gemma3.rope.scaling.type": None,
        "gemma3.rope.scaling.factor": None,
        "gemma3.context_length": 131072,
        "gemma3.mm.tokens_per_image": 256,
        "gemma3.vision.block_count": 1,
        "tokenizer.ggml.tokens": [*own["tokenizer.ggml.tokens"], "<image_soft_token>"],
        "tokenizer.ggml.token_type": [*own["tokenizer.ggml.token_type"], 4],
    }
    tower = dict.fromkeys(
        ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"], np.eye(32, dtype="f4")
    )
    path = rewrite(model.path, tmp_path / "m.gguf", keys, lambda tensors: tensors.update(tower))
    assert_close("gemma3", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))

    with Server(kamerton, "-m", path, "-c", 256, "--no-disk-cache") as server:
        server.json("/completion", {"prompt": "<image_soft_token>", "n_predict": 1})
        messages = [{"role": role, "content": role.title()} for role in ["system", "user"]]
        prompt = server.json("/apply-template", {"messages": messages})["prompt"]
        assert prompt.endswith(
            "<start_of_turn>user\nSystem\n\nUser<end_of_turn>\n<start_of_turn>model\n"
        )
        assert "does not know" not in server.log


def test_ollamas_lfm2_is_the_checkpoints_model(converted, run_steps, tmp_path):
    def rename(tensors):
        tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")

    model = converted("lfm2")
    keys = {"lfm2.feed_forward_length": 240, "tokenizer.ggml.pre": "default"}
    path = rewrite(model.path, tmp_path / "m.gguf", keys, rename)
    assert_close("lfm2", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))


def test_layers_that_share_a_cache_may_be_split_between_devices(kamerton, converted):
    def predictions(*flags):
        model = ["-m", converted("gemma4 small").path, "-c", 150, "--chunks", 1]
        return score(kamerton, "perplexity", *model, *flags).log_probabilities

    assert_close("split", predictions("-dev", "reference", "-ngl", 2), predictions("-dev", "CPU"))


def test_long_rope_goes_by_the_context(kamerton, tmp_path):
    import torch

    oracle = save_model(tmp_path, "phi3", long_rope(256, 48))
    kamerton("convert", tmp_path, tmp_path / "m.gguf", "F32")
    with torch.no_grad():
        expected = oracle(torch.tensor(TOKENS)[None]).logits[0, -1].log_softmax(0).max().item()

    def best(context):
        request = {"prompt": TOKENS.tolist(), "n_predict": 1, "n_probs": 1, "temperature": 0}
        with Server(kamerton, "-m", tmp_path / "m.gguf", "-c", context, "--no-disk-cache") as it:
            return it.json("/completion", request)["completion_probabilities"][0]["logprob"]

    assert best(256) == pytest.approx(expected, abs=5e-3)
    assert best(257) != pytest.approx(expected, abs=5e-2)


def test_qwen3_next_with_one_input_matrix(converted, run_steps, tmp_path):
    """The first files kept the checkpoint's matrix, whose rows go key head by key head."""
    model = converted("qwen3next")
    stored = load_file(model.folder / "model.safetensors")

    def merge(tensors):
        for layer in range(3):
            del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
            name = f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
            tensors[f"blk.{layer}.ssm_in.weight"] = stored[name]

    path = rewrite(model.path, tmp_path / "m.gguf", None, merge)
    assert_close("ssm_in", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))


def test_mistrals_weight_for_yarn_divides_its_magnitude(converted, run_steps, tmp_path):
    """llama.cpp's converter writes that weight, and ours the magnitude."""
    model = converted("mistral3")
    keys = {
        "mistral3.rope.scaling.attn_factor": None,
        "mistral3.rope.scaling.yarn_log_multiplier": 1.0,
    }
    path = rewrite(model.path, tmp_path / "m.gguf", keys)
    assert_close("mistral3", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))


def test_gpt_oss_has_exact_yarn_unless_its_file_says_otherwise(converted, run_steps, tmp_path):
    model = converted("gpt-oss with exact YaRN")
    path = rewrite(model.path, tmp_path / "m.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert_close("gpt-oss", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))


def test_gemma4s_published_settings_convert_alike(kamerton, converted, tmp_path):
    """They name the global heads once, and nest the text model."""
    model = converted("gemma4")
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    settings = {"global_head_dim": 512, "num_global_key_value_heads": 2, "per_layer_config": None}
    edit_json(folder / "config.json", **settings)
    nest(folder, "text_config", "model.language_model.", ["model.vision_tower.a"])
    kamerton("convert", folder, tmp_path / "m.gguf", "F32")
    assert tensor_bytes(tmp_path / "m.gguf") == tensor_bytes(model.path)


def test_a_reply_never_holds_a_suppressed_token(kamerton, converted, tmp_path):
    model = converted("llama")
    request = {"prompt": TOKENS.tolist(), "n_predict": 1, "temperature": 0, "return_tokens": True}
    first, second = model.expected(TOKENS)[-1].argsort()[::-1][:2].tolist()
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    edit_json(folder / "generation_config.json", suppress_tokens=[first])
    kamerton("convert", folder, tmp_path / "m.gguf", "F32")
    with Server(kamerton, "-m", tmp_path / "m.gguf", "-c", 256, "--no-disk-cache") as server:
        assert server.json("/completion", request)["tokens"] == [second]
    kamerton("run", "-m", tmp_path / "m.gguf", "-p", "the", "-n", 2, "-dev", "CPU")


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gpt-oss", "swiglu_limit", 5.0),
        ("deepseek2", "rope_interleave", False),
        ("deepseek2", "mlp_layer_types", ["sparse", "dense", "sparse"]),
        ("deepseek v2", "norm_topk_prob", True),
        (
            "deepseek v3",
            "rope_parameters",
            scaled("yarn", mscale=2.0, mscale_all_dim=1.0)["rope_parameters"],
        ),
        ("mamba2", "time_step_limit", [0.0, 0.1]),
        ("nemotron_h", "mlp_hidden_act", "gelu"),
        ("qwen4exp", "output_gate_type", "silu"),
        ("qwen4exp", "ple_layer_ids", [1, 2]),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("qwen3next", "mlp_only_layers", [1]),
        ("lfm3", "conv_bias", True),
    ],
)
def test_a_variant_that_gguf_cannot_hold_is_refused(
    kamerton, converted, tmp_path, name, setting, value
):
    folder = shutil.copytree(converted(name).folder, tmp_path / "variant")
    edit_json(folder / "config.json", **{setting: value})
    assert setting in refusal(kamerton, "convert", folder, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma4 small", "gemma4.attention.shared_kv_layers", 4),
        ("gemma4 small", "gemma4.attention.value_length_swa", 32),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", 100.0),
        ("glm4moe", "glm4moe.expert_gating_func", 1),
        ("deepseek v3", "deepseek2.expert_group_count", 3),
        ("deepseek v3", "deepseek2.expert_group_used_count", 5),
        ("deepseek2", "deepseek2.attention.sliding_window", 32),
        ("mamba2", "mamba2.ssm.dt_b_c_rms", True),
        ("mamba2", "mamba2.ssm.time_step_rank", 3),
        ("qwen4exp", "qwen4exp.attention.compress_ratios", [0, 0, 0, 3]),
        ("qwen4exp", "qwen4exp.ple.head_vocab_sizes", [1 << 20] * 4),
        ("qwen4exp", "qwen4exp.ple.layers", [0, 1]),
        ("lfm3", "lfm3.attention.causal", False),
        ("llama", "llama.attention.temperature_scale", 0.1),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused(
    kamerton, converted, tmp_path, name, key, value
):
    path = rewrite(converted(name).path, tmp_path / "m.gguf", {key: value})
    assert key in refusal(kamerton, "run", "-m", path, "-p", "the")


def test_deepseeks_older_files_have_one_matrix_for_keys_and_values(
    kamerton, converted, run_steps, tmp_path
):
    model = converted("deepseek v3")
    stored = load_file(model.folder / "model.safetensors")

    def merge(tensors):
        for layer in range(3):
            del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
            name = f"model.layers.{layer}.self_attn.kv_b_proj.weight"
            tensors[f"blk.{layer}.attn_kv_b.weight"] = stored[name]

    lengths = {"key_length": 192, "value_length": 128, "head_count_kv": 4}
    lengths |= {"key_length_mla": None, "value_length_mla": None}
    keys = {f"deepseek2.attention.{key}": value for key, value in lengths.items()}
    path = rewrite(
        model.path, tmp_path / "m.gguf", keys | {"deepseek2.expert_gating_func": None}, merge
    )
    assert_close("F32", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))

    # Its keys' part then becomes F16. The twin has what the `gguf` package decodes.
    kamerton("convert", path, tmp_path / "q.gguf", "F32", "--tensor-type", "attn_kv_b=q8_0")
    quantised = read_gguf(tmp_path / "q.gguf")[1]
    decoded = {name: gguf.dequantize(it.data, it.tensor_type) for name, it in quantised.items()}
    twin = rewrite(path, tmp_path / "twin.gguf", None, lambda tensors: tensors.update(decoded))
    ours, theirs = (
        run_steps(it, "reference", [{0: TOKENS[:40]}])[0] for it in [tmp_path / "q.gguf", twin]
    )
    assert_close("Q8_0", ours, theirs)


def test_mistral_larges_queries_grow_as_in_llama_cpp(kamerton, llama_cpp, converted, tmp_path):
    keys = {
        "deepseek2.attention.temperature_scale": 0.5,
        "deepseek2.attention.temperature_length": 32,
    }
    path = rewrite(converted("deepseek v2 lite").path, tmp_path / "m.gguf", keys)
    assert_agrees_with_llama_cpp(kamerton, llama_cpp, path)


def test_a_config_may_hold_pythons_infinity(kamerton, converted, tmp_path):
    model = converted("mamba2")
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    edit_json(folder / "config.json", time_step_limit=[0.0, float("inf")])
    assert "[0.0, Infinity]" in (folder / "config.json").read_text()
    kamerton("convert", folder, tmp_path / "m.gguf", "F32")
    assert tensor_bytes(tmp_path / "m.gguf") == tensor_bytes(model.path)


def test_nemotrons_published_settings_convert_alike(kamerton, converted, tmp_path):
    """They give the layers as a string."""
    model = converted("nemotron_h_moe")
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    layers = {"layers_block_type": None, "hybrid_override_pattern": "MEM*E", "num_hidden_layers": 5}
    edit_json(folder / "config.json", **layers)
    kamerton("convert", folder, tmp_path / "m.gguf", "F32")
    assert tensor_bytes(tmp_path / "m.gguf") == tensor_bytes(model.path)
    assert read_gguf(tmp_path / "m.gguf")[0]["general.architecture"] == "nemotron_h_moe"


def test_nemotrons_files_may_name_epsilon_as_a_layer_norms(converted, run_steps, tmp_path):
    model, keys = converted("nemotron_h"), {"nemotron_h.attention.layer_norm_rms_epsilon": None}
    path = rewrite(model.path, tmp_path / "m.gguf", keys)
    assert_close("nemotron_h", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))


def test_the_matrices_that_read_qwen4s_streams_may_be_merged(converted, run_steps, tmp_path):
    model, merge = (
        converted("qwen4exp"),
        merging("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"),
    )
    path = rewrite(model.path, tmp_path / "m.gguf", None, merge)
    assert_close("qwen4exp", run_steps(path, "CPU", [{0: TOKENS}])[0], model.expected(TOKENS))


def test_n_grams_start_afresh_after_the_end_of_a_text(converted, run_steps):
    model, tokens = converted("qwen4exp"), np.array([5, 6, 0, 7, 8, 0, 0, 9, 1, 2])
    ours = run_steps(model.path, "CPU", [{0: tokens[:3]}, {0: tokens[3:]}])[0]
    assert_close("qwen4exp", ours, model.expected(tokens))


def test_a_table_of_n_grams_converts_in_less_memory_than_it_fills(kamerton, converted, tmp_path):
    folder = shutil.copytree(converted("qwen4exp").folder, tmp_path / "whole")
    tensors = load_file(folder / "model.safetensors")
    shards = [name for name in tensors if ".shard_" in name]
    tensors |= dict.fromkeys(shards, np.ones((1 << 19, 32), np.float16))
    save_file(tensors, folder / "model.safetensors")
    table_bytes = sum(tensors[name].nbytes for name in shards)
    # From a new process, since a child's peak starts at its parent's size.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [kamerton.path, "convert", folder, tmp_path / "m.gguf", "F16", "2"]
    peak = subprocess.check_output([sys.executable, "-c", measure, *command]).split()[-1]
    assert 1024 * int(peak) < table_bytes * 0.6
    assert read_gguf(tmp_path / "m.gguf")[1]["per_layer_token_embd.weight"].n_bytes == table_bytes


@pytest.mark.parametrize("name", ["deepseek v3", "nemotron_h_moe", "granitehybrid", "qwen4exp"])
@pytest.mark.parametrize("shard_size", ["1GB", "1MB"])
def test_a_checkpoint_passes_the_checks_before_its_download(
    kamerton, converted, monkeypatch, tmp_path, name, shard_size
):
    save_model(tmp_path / "model", name, max_shard_size=shard_size)
    with MockHub() as hub:
        hub.become_the_hub(monkeypatch, tmp_path)
        hub.files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
        path = kamerton("pull", f"{REPOSITORY}:F32").stdout.strip()
    assert tensor_bytes(path) == tensor_bytes(converted(name).path)


def test_the_layer_of_n_grams_keeps_its_number(kamerton, converted, tmp_path):
    cut = ("convert", converted("qwen4exp").path, tmp_path / "m.gguf", "F32", "--layers")
    assert "takes its n-grams" in refusal(kamerton, *cut, 1)
    kamerton(*cut, 3)
    kamerton("run", "-m", tmp_path / "m.gguf", "-p", "the", "-n", 2, "-dev", "CPU")


SERVED = ["mamba", "mamba2", "nemotron_h_moe", "granitehybrid", "deepseek v3", "qwen4exp"]


@pytest.mark.parametrize("name", SERVED)
def test_the_prompt_cache_and_drafts_change_no_reply(kamerton, converted, name):
    path = converted(name).path
    request = {"n_predict": 24, "temperature": 0, "ignore_eos": True, "return_tokens": True}

    def replies(*flags, **fields):
        with Server(
            kamerton, "-m", path, "-c", 256, "--no-disk-cache", "-dev", "CPU", *flags
        ) as it:
            prompts = [TOKENS[:140], TOKENS[:140], TOKENS]
            return [
                it.json("/completion", request | fields | {"prompt": p.tolist()}) for p in prompts
            ]

    plain = replies("--spec-type", "none", cache_prompt=False)
    drafted = replies("-md", path, "--spec-draft-n-max", 3, "--spec-draft-n-min", 3)
    assert plain[2]["tokens"][0] == converted(name).expected(TOKENS)[-1].argmax()
    assert [reply["tokens"] for reply in drafted] == [reply["tokens"] for reply in plain]
    assert all(reply["timings"]["cache_n"] >= 128 for reply in drafted[1:])
    assert all(reply["timings"]["draft_n_accepted"] > 8 for reply in drafted)


def test_the_first_berts_names_convert(kamerton, converted, tmp_path):
    """bert-base-cased has `gamma` and `beta`, and no special tokens in its settings."""
    model = converted("bert")
    folder = shutil.copytree(model.folder, tmp_path / "old")
    tensors = {
        "bert."
        + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "tokenizer_config.json").write_text("{}")
    kamerton("convert", folder, tmp_path / "m.gguf", "F32")
    assert tensor_bytes(tmp_path / "m.gguf") == tensor_bytes(model.path)
    ours, named = read_gguf(tmp_path / "m.gguf")[0], read_gguf(model.path)[0]
    for role in ["bos", "seperator", "unknown"]:
        assert ours[f"tokenizer.ggml.{role}_token_id"] == named[f"tokenizer.ggml.{role}_token_id"]


def test_the_converters_version_rises_with_its_output(converted):
    """If the digest changes, raise `converter_version`, so that cached conversions are renewed."""
    layout = []
    for name in [*DECODERS, "bert"]:
        keys, tensors = read_gguf(converted(name).path)
        layout += [*keys, *((name, tensor.shape.tolist()) for name, tensor in tensors.items())]
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
    assert (keys["kamerton.converter_version"], digest) == (5, "e2baf27df907c96c")


def served_embeddings(kamerton, path, texts):
    with Server(kamerton, "-m", path, "-dev", "CPU", "--embeddings") as server:
        rows = server.json("/v1/embeddings", {"input": texts})["data"]
    return np.array([row["embedding"] for row in rows])


def peer_embeddings(llama_cpp, path, texts):
    flags = ["-p", "<#>".join(texts), "--embd-separator", "<#>", "--embd-output-format", "array"]
    flags += ["-t", 1, "-fa", "off"]
    return np.array(json.loads(llama_cpp("llama-embedding")("-m", path, *flags).stdout))


def test_bert_matches_llama_cpp(kamerton, llama_cpp, converted):
    path, texts = converted("bert").path, SENTENCES[:3]
    ours = served_embeddings(kamerton, path, texts)
    assert_close("bert", ours, peer_embeddings(llama_cpp, path, texts))


def test_bert_takes_no_more_tokens_than_it_has_positions(kamerton, converted):
    path = converted("bert").path

    def framed(length):
        first, last = server.json("/tokenize", {"content": "", "add_special": True})["tokens"]
        return [first, *[7] * (length - 2), last]

    with Server(kamerton, "-m", path, "-c", 1024, "-ub", 1024) as server:
        assert server.json("/v1/embeddings", {"input": framed(256)})["usage"]["total_tokens"] == 256
        assert "256" in server.refusal("/v1/embeddings", {"input": framed(257)})
    message = refusal(kamerton, "bench", "-m", path, "-p", 257, "-n", 0)
    assert "has positions for 256 tokens" in message


def test_commands_do_not_expect_an_embedding_model_to_generate(kamerton, converted):
    path = converted("bert").path
    for command in (["run", "-p", "the"], ["perplexity", "-f", PROSE], ["bench", "-p", 8]):
        assert "makes embeddings" in refusal(kamerton, *command, "-m", path)
    assert "makes embeddings" in kamerton("inspect", path).stdout
    (result,) = json.loads(kamerton("bench", "-m", path, "-p", 8, "-n", 0, "-o", "json").stdout)
    assert result["embeddings"] and result["avg_ts"] > 0


@pytest.mark.parametrize("file_type", ["F32", "Q8_0"])
def test_minilm_embeds_as_transformers_does(kamerton, minilm_dir, tmp_path, file_type):
    from transformers import AutoModel

    model = Converted(minilm_dir, tmp_path / "m.gguf", AutoModel.from_pretrained(minilm_dir))
    kamerton("convert", model.folder, model.path, file_type)
    tokenizer = tokenizers.Tokenizer.from_file(str(minilm_dir / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ours = served_embeddings(kamerton, model.path, SENTENCES)
    for text, embedding in zip(SENTENCES, ours, strict=True):
        mean = model.expected(tokenizer.encode(text).ids).mean(0)
        expected = mean / np.linalg.norm(mean)
        print(f"cosine {embedding @ expected:.6f}")
        assert embedding @ expected > 0.999
        assert np.linalg.norm(embedding) == pytest.approx(1, abs=1e-5)
