"""What `convert` makes of each family's checkpoints, in their published layouts and variants."""

import hashlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
from commands_support import refusal
from families_support import DECODERS, add_mtp_head, nest, save_model, scaled
from formats_support import edit_json, read_gguf
from llama_server_support import LlamaServer
from logits_support import TOKENS, assert_close
from mock_hub import REPOSITORY, MockHub
from safetensors.numpy import load_file, save_file

pytest_plugins = ["families_fixtures"]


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


def test_gemma4s_published_settings_convert_alike(kamerton, converted, tmp_path):
    """They name the global heads once, and nest the text model."""
    model = converted("gemma4")
    folder = shutil.copytree(model.folder, tmp_path / "whole")
    settings = {"global_head_dim": 512, "num_global_key_value_heads": 2, "per_layer_config": None}
    edit_json(folder / "config.json", **settings)
    nest(folder, "text_config", "model.language_model.", ["model.vision_tower.a"])
    kamerton("convert", folder, tmp_path / "m.gguf", "F32")
    assert tensor_bytes(tmp_path / "m.gguf") == tensor_bytes(model.path)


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


@pytest.mark.memory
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
    assert (keys["kamerton.converter_version"], digest) == (6, "65997a97ea8c2ee5")
