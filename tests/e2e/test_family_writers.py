"""Each family's GGUF files as other programs write them: other keys, names and merged tensors."""

import gguf
import numpy as np
import pytest
from commands_support import refusal, rewrite
from formats_support import read_gguf
from logits_support import DEVICES, TOKENS, assert_agrees_with_llama_cpp, assert_close
from safetensors.numpy import load_file
from server_support import Server

pytest_plugins = ["families_fixtures"]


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
