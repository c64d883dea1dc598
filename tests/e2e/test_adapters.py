"""LoRA adapters, against `peft` and llama.cpp.

Errors are relative to the root mean square of the right logits, as in logits_support.py.
"""

import copy
import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from commands_support import refusal, rewrite, run_script
from families_support import add_mtp_head, save_model
from formats_support import edit_json, finish_gguf
from logits_support import Converted, assert_close
from safetensors.numpy import load_file, save_file
from scores_support import STORED_RANGE, score
from server_support import Server, wait_until
from test_c_api import run_suite

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DENSE = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
DELTA = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
TABLES = ["embed_tokens", "lm_head"]
# The model's family, and settings of LoraConfig.
ADAPTERS = {
    "llama": ("llama", {"target_modules": DENSE}),
    "llama with patterns": (
        "llama",
        {
            "target_modules": [*ATTENTION, *TABLES],
            "use_rslora": True,
            "lora_alpha": 1,
            "rank_pattern": {"k_proj": 3},
            "alpha_pattern": {r"layers\.1\..*\.[qv]_proj": 2, "^lm_head": 1.5, "proj": 1000},
        },
    ),
    "qwen35": ("qwen35", {"target_modules": [*DENSE, *DELTA, *TABLES]}),
    "qwen35moe": ("qwen35moe", {"target_modules": r".*(shared_expert\.\w+|self_attn\.\w)_proj"}),
    "qwen3next": ("qwen3next", {"target_modules": ["out_proj"]}),
    "lfm2moe": ("lfm2moe", {"target_modules": r".*(_proj|0\.feed_forward\.w\d)"}),
    "gemma3": ("gemma3", {"target_modules": [*DENSE, "embed_tokens"]}),
    "gemma4": ("gemma4", {"target_modules": DENSE}),
    "deepseek2": ("deepseek2", {"target_modules": r".*\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj)"}),
    "mamba2": ("mamba2", {"target_modules": ["in_proj"]}),
    "qwen4exp": ("qwen4exp", {"target_modules": [*ATTENTION, *DELTA, "key_proj", "value_proj"]}),
    "nemotron": (
        "nemotron with latent experts",
        {"target_modules": r".*mixer\.(in|.|fc._latent)_proj"},
    ),
    "granite": ("granite with RoPE alone", {"target_modules": ATTENTION}),
    "bert": ("bert", {"target_modules": r"encoder.*(query|value|dense)"}),
}
PROMPT = list(range(5, 145))


class Adapted(Converted):
    """The folder is the adapter's, and the path is its model's."""

    def write_gguf(self, path):
        """As llama.cpp's converter does. The model's own file shows where each row has gone."""
        reader = gguf.GGUFReader(self.path)
        family = reader.fields["general.architecture"].contents()
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
        names = gguf.get_tensor_name_map(architecture, 8)
        converted = {tensor.name: tensor.data for tensor in reader.tensors}
        writer = gguf.GGUFWriter(path, family)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, self.oracle.active_peft_config.lora_alpha)
        for name, module in self.oracle.base_model.model.named_modules():
            if not hasattr(module, "lora_A"):
                continue
            name = names.get_name(name) + ".weight"
            if module.lora_A:
                down, up = module.lora_A["default"].weight, module.lora_B["default"].weight
                before, after = module.base_layer.weight.numpy(), converted[name]
                columns, rows = (
                    before.sum(axis, float).argsort()[after.sum(axis, float).argsort().argsort()]
                    for axis in (0, 1)
                )
                down, up = down[:, columns], up[rows]
            else:
                down, up = module.lora_embedding_A["default"].T, module.lora_embedding_B["default"]
            writer.add_tensor(f"{name}.lora_a", down.detach().contiguous().numpy())
            writer.add_tensor(f"{name}.lora_b", up.detach().contiguous().numpy())
        finish_gguf(writer)
        return path


@pytest.fixture(scope="module")
def adapted(kamerton, tmp_path_factory):
    @functools.cache
    def base(family):
        folder = tmp_path_factory.mktemp("base")
        oracle = save_model(folder, family)
        if family == "qwen35":
            add_mtp_head(folder)
        kamerton("convert", folder, folder / "model.gguf", "F32")
        return folder / "model.gguf", oracle

    @functools.cache
    def make(name):
        import torch
        from peft import LoraConfig, get_peft_model

        family, settings = ADAPTERS[name]
        model, oracle = base(family)
        oracle = get_peft_model(
            copy.deepcopy(oracle), LoraConfig(**{"r": 8, "lora_alpha": 3} | settings)
        )
        torch.manual_seed(1)
        for key, values in oracle.state_dict().items():
            if "lora_" in key:
                values.normal_(0, values.shape[-1] ** -0.5)
        folder = tmp_path_factory.mktemp("adapter")
        oracle.save_pretrained(folder)
        return Adapted(folder, model, oracle.eval())

    return make


def centred(logits):
    return logits - logits.mean(1, keepdims=True)


def predict(command, model, *flags):
    """The text's tokens, and the centred logits for its second half."""
    scores = score(*command, "-m", model, "-c", 150, "--chunks", 1, "-t", 1, *flags)
    return scores.chunks[0], centred(scores.log_probabilities)


@pytest.fixture(scope="module")
def logits(kamerton):
    return lambda *arguments: predict([kamerton, "perplexity"], *arguments)


def assert_matches_peft(adapter, prediction):
    tokens, ours = prediction
    assert np.ptp(ours, axis=1).max() < STORED_RANGE - 1, "the file has clipped the logits"
    assert_close("peft", ours, centred(adapter.expected(tokens)[75:-1]))


@pytest.mark.parametrize("name", [name for name in ADAPTERS if name != "bert"])
def test_logits_match_peft(adapted, logits, name):
    adapter = adapted(name)
    for device in ["reference", "CPU"]:
        flags = ["--lora", adapter.folder, "-dev", device, "-ub", 40]
        assert_matches_peft(adapter, logits(adapter.path, *flags))


@pytest.mark.parametrize("name", ["llama with patterns", "qwen35"])
def test_opencl_matches_peft(opencl, adapted, logits, name):
    adapter = adapted(name)
    assert_matches_peft(adapter, logits(adapter.path, "--lora", adapter.folder, "-dev", "OpenCL0"))


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_gguf_matches_peft_and_llama_cpp(adapted, logits, llama_cpp, tmp_path, name):
    adapter = adapted(name)
    path = adapter.write_gguf(tmp_path / "adapter.gguf")
    assert_matches_peft(adapter, logits(adapter.path, "--lora", path))
    scaled = ["--lora-scaled", f"{path}:-0.6"]
    exact = ["-b", 150, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    _, theirs = predict([llama_cpp("llama-perplexity")], adapter.path, *scaled, *exact)
    assert_close("llama.cpp", logits(adapter.path, *scaled)[1], theirs)


def test_scales_add_up_and_zero_is_the_base_model(adapted, logits):
    adapter = adapted("llama")
    parts = f"{adapter.folder}:0.25,{adapter.folder / 'adapter_model.safetensors'}:0.75"
    assert_matches_peft(adapter, logits(adapter.path, "--lora-scaled", parts))
    _, base = logits(adapter.path)
    assert np.array_equal(logits(adapter.path, "--lora-scaled", f"{adapter.folder}:0")[1], base)
    assert not np.allclose(logits(adapter.path, "--lora", adapter.folder)[1], base, atol=0.1)


def test_a_model_with_merged_matrices_takes_the_same_adapter(adapted, logits, tmp_path):
    def merge(tensors):
        for block in ["blk.0.", "blk.1."]:
            for whole, parts in [
                ("attn_qkv", ["attn_q", "attn_k", "attn_v"]),
                ("ffn_gate_up", ["ffn_gate", "ffn_up"]),
            ]:
                matrices = [tensors.pop(f"{block}{part}.weight") for part in parts]
                tensors[f"{block}{whole}.weight"] = np.concatenate(matrices)

    adapter = adapted("llama")
    merged = rewrite(adapter.path, tmp_path / "merged.gguf", edit_tensors=merge)
    assert_matches_peft(adapter, logits(merged, "--lora", adapter.folder))


def edited(adapter, folder, edit_tensors=None, **settings):
    shutil.copytree(adapter.folder, folder, dirs_exist_ok=True)
    edit_json(folder / "adapter_config.json", **settings)
    if edit_tensors:
        weights = folder / "adapter_model.safetensors"
        save_file(edit_tensors(load_file(weights)), weights)
    return folder


def test_the_text_part_of_a_larger_checkpoint_is_found(adapted, logits, tmp_path):
    def nest(tensors):
        nested = {
            k.replace("model.model.", "model.model.language_model."): v for k, v in tensors.items()
        }
        return nested | {"base_model.model.model.visual.qkv.lora_A.weight": np.ones((8, 4), "f2")}

    adapter = adapted("qwen35")
    assert_matches_peft(adapter, logits(adapter.path, "--lora", edited(adapter, tmp_path, nest)))


def test_a_config_as_editors_save_it_reads_the_same(adapted, logits, tmp_path):
    adapter = adapted("llama")
    config = edited(adapter, tmp_path) / "adapter_config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_matches_peft(adapter, logits(adapter.path, "--lora", tmp_path))


QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): values for name, values in tensors.items()}


@pytest.mark.parametrize(
    ("edit_tensors", "settings", "message"),
    [
        (None, {"use_dora": True}, '"use_dora" is true'),
        (None, {"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        (None, {"kasa_config": {"beta": 1}}, "kasa_config"),
        (None, {"peft_type": "IA3"}, "IA3"),
        (None, {"alpha_pattern": {"(q": 1}}, "no regular expression"),
        (lambda t: t | {"base_model.model.lm_head.weight": np.ones(4, "f4")}, {}, "lm_head.weight"),
        (lambda t: {k: v for k, v in t.items() if "q_proj.lora_B" not in k}, {}, "only one of"),
        (lambda t: {k: v * np.inf for k, v in t.items()}, {}, "not finite"),
        (
            lambda t: t | {f"{QUERY}.lora_A.weight": np.ones((7, 128), "f4")},
            {},
            "no rank in common",
        ),
        (renamed("layers.1.", "layers.9."), {}, "layers.9.mlp.down_proj"),
        (renamed("mlp.", "mlp.experts.0."), {}, "routed experts"),
    ],
)
def test_what_cannot_be_applied_is_refused(
    kamerton, adapted, tmp_path, edit_tensors, settings, message
):
    adapter = adapted("llama")
    folder = edited(adapter, tmp_path, edit_tensors, **settings)
    assert message in refusal(kamerton, "run", "-m", adapter.path, "--lora", folder, "-p", "a")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("deepseek2", "q_b_proj", "kv_b_proj", 'kv_b_proj", a matrix inside latent attention'),
        ("qwen3next", "out_proj", "in_proj_ba", "runs in several parts"),
        ("qwen4exp", "key_proj", "ple_embedding.ngram_embedding", "stays in the model's file"),
        ("qwen4exp", "ple.key_proj", "mlp_hyper_connection.block_inject_weight", "inject"),
    ],
)
def test_what_no_term_can_change_is_refused(kamerton, adapted, tmp_path, name, old, new, message):
    adapter = adapted(name)
    folder = edited(adapter, tmp_path, renamed(old, new))
    assert message in refusal(kamerton, "run", "-m", adapter.path, "--lora", folder, "-p", "a")


def test_other_files_are_refused(kamerton, adapted, tmp_path):
    llama, qwen = adapted("llama"), adapted("qwen35")
    path = llama.write_gguf(tmp_path / "llama.gguf")

    def refused(model, adapter):
        return refusal(kamerton, "run", "-m", model, "-p", "a", "--lora", adapter)

    message = refused(adapted("gemma3").path, llama.folder)
    assert """k_proj" is 128 x 64, and the model's is 128 x 128""" in message
    assert 'family "llama", and the model is qwen35' in refused(qwen.path, path)
    activated = rewrite(path, tmp_path / "alora.gguf", {"adapter.alora.invocation_tokens": [1]})
    assert "aLoRA" in refused(llama.path, activated)
    assert "is no adapter" in refused(llama.path, llama.path)
    assert "has no adapter_config.json" in refused(llama.path, tmp_path)
    assert "--lora" in refusal(kamerton, "run", "-m", path, "-p", "a")


def complete(server, lora=None, **fields):
    body = {"prompt": PROMPT, "n_predict": 12, "temperature": 0, "n_probs": 3, "ignore_eos": True}
    return server.json("/completion", body | fields | ({} if lora is None else {"lora": lora}))


def chances(reply):
    return [
        [(t["id"], t["logprob"]) for t in step["top_logprobs"]]
        for step in reply["completion_probabilities"]
    ]


def test_requests_choose_their_adapters(kamerton, adapted):
    adapter, other = adapted("llama"), adapted("llama with patterns")
    common = ["-m", adapter.path, "--no-disk-cache", "-c", 256]
    with Server(kamerton, *common) as server:
        base = chances(complete(server))
        assert "there is no adapter 0" in server.refusal("/lora-adapters", [{"id": 0, "scale": 1}])
    flags = ["--lora-scaled", f"{other.folder}:2", "--lora", adapter.folder]
    with Server(kamerton, *common[:-1], 1024, *flags, "--lora-init-without-apply") as server:
        assert server.json("/lora-adapters") == [
            {"id": 0, "path": str(other.folder), "scale": 0},
            {"id": 1, "path": str(adapter.folder), "scale": 0},
        ]
        assert "at most 100" in server.refusal("/lora-adapters", [{"id": 0, "scale": 1e30}])
        complete(server, [{"id": 0, "scale": 100}, {"id": 1, "scale": -100}])
        choices = [
            None,
            [{"id": 0, "scale": 1}],
            [{"id": 1, "scale": 1}],
            [{"id": 1, "scale": 0.5}],
        ]
        alone = [complete(server, choice) for choice in choices]
        assert [reply["timings"]["cache_n"] for reply in alone] == [0] * 4
        assert chances(alone[0]) == base
        for reply, oracle in zip(alone[1:3], [other, adapter], strict=True):
            expected = oracle.expected(PROMPT)[-1]
            expected -= np.logaddexp.reduce(expected)
            for token, chance in chances(reply)[0]:
                assert chance == pytest.approx(expected[token], abs=5e-3)

        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(functools.partial(complete, server), choices))
        assert list(map(chances, together)) == list(map(chances, alone))
        assert [reply["timings"]["cache_n"] for reply in together] == [len(PROMPT) - 1] * 4

        assert server.json("/lora-adapters", choices[3]) == {"success": True}
        assert [item["scale"] for item in server.json("/lora-adapters")] == [0, 0.5]
        assert chances(complete(server)) == chances(alone[3])
        assert chances(complete(server, [{"id": 1, "scale": 0}])) == base
        for lora, message in [
            ([{"id": 2, "scale": 1}], "use an id from 0 to 1"),
            ([{"id": 0}], "lora[0].scale"),
            ([{"id": 0, "scale": 1}] * 2, "listed once"),
            ("style", "must be a list"),
        ]:
            assert message in server.refusal("/completion", {"prompt": "a", "lora": lora})
        assert "must be a list" in server.refusal("/lora-adapters", {"id": 0, "scale": 1})


def test_scales_outlast_an_unloading(kamerton, adapted, tmp_path):
    adapter = adapted("llama")
    preset = tmp_path / "models.ini"
    preset.write_text(f"[tuned]\nmodel = {adapter.path}\nlora = {adapter.folder}\n")
    env = {"HF_HOME": tmp_path, "HOME": tmp_path}
    with Server(kamerton, "--models-preset", preset, "--no-disk-cache", env=env) as server:
        server.json("/lora-adapters?model=tuned", [{"id": 0, "scale": 0.5}])
        server.json("/models/unload", {"model": "tuned"})
        wait_until(lambda: server.json("/models")["data"][0]["status"]["value"] == "unloaded")
        assert server.json("/lora-adapters?model=tuned")[0]["scale"] == 0.5
        assert server.log.count("adapter 0 is") == 2


def test_the_disk_cache_goes_by_content_and_scale(kamerton, adapted, tmp_path):
    adapter = adapted("llama")
    env = {"XDG_CACHE_HOME": tmp_path, "XDG_STATE_HOME": tmp_path / "state"}
    folder = edited(adapter, tmp_path / "adapter")
    prompt = PROMPT * 4

    def cached(server, *lora):
        return complete(server, *lora, prompt=prompt, n_predict=1)["timings"]["cache_n"] > 0

    def serve(*flags):
        return Server(kamerton, "-m", adapter.path, "-c", 2048, *flags, env=env)

    with serve("--lora", folder) as server:
        assert not cached(server)
    # The same path now holds another adapter, and the first has a new path, form and id.
    edited(adapter, folder, lora_alpha=5)
    with serve("--lora", folder, "--lora", adapter.write_gguf(tmp_path / "same.gguf")) as server:
        assert not cached(server, [{"id": 0, "scale": 1}])
        assert not cached(server, [{"id": 1, "scale": 0.5}])
        assert cached(server, [{"id": 1, "scale": 1}])


def test_drafts_do_not_change_an_adapted_reply(kamerton, adapted):
    adapter = adapted("qwen35")
    flags = ["-m", adapter.path, "--lora", adapter.folder, "--no-disk-cache", "-c", 256]
    with Server(kamerton, *flags, "--spec-type", "none") as server:
        plain = complete(server)
    forced = ["--spec-draft-n-max", 3, "--spec-draft-n-min", 3]
    with Server(kamerton, *flags, *forced) as server:
        drafted = complete(server)
    assert drafted["timings"]["draft_n"] > 0
    assert chances(drafted) == chances(plain)
    assert chances(plain)[0][0][0] == adapter.expected(PROMPT)[-1].argmax()


def test_embeddings_match_peft(kamerton, adapted):
    adapter = adapted("bert")
    with Server(kamerton, "-m", adapter.path, "--lora-scaled", f"{adapter.folder}:0") as server:
        tokens = server.json("/tokenize", {"content": "A fork", "add_special": True})["tokens"]
        body = {"input": "A fork", "lora": [{"id": 0, "scale": 1}]}
        ours = np.array(server.json("/v1/embeddings", body)["data"][0]["embedding"])
    expected = adapter.expected(tokens).mean(0)
    assert_close("bert", ours, expected / np.linalg.norm(expected))


def test_run_applies_an_adapter(kamerton, adapted):
    adapter = adapted("llama")

    def reply(*flags):
        words = ["-p", "The fork", "-n", 16, "--temp", 0, "--ignore-eos", "-no-cnv"]
        return kamerton("run", "-m", adapter.path, *words, *flags).stdout

    assert reply("--lora", adapter.folder) != reply()
    assert reply("--lora-scaled", f"{adapter.folder}:0") == reply()


def test_bench_takes_a_synthetic_adapter(kamerton, tmp_path):
    model = tmp_path / "model.gguf"
    sizes = ["--layers", 1, "--vocab", 512, "--lora", 16]
    run_script("scripts/synth_gguf.py", "qwen2.5-1.5b", "Q4_0", model, *sizes)
    flags = ["-p", 8, "-n", 2, "-r", 1, "--lora", tmp_path / "model-lora.gguf"]
    assert "for 7 matrices" in kamerton("bench", "-m", model, *flags).stderr


def test_the_c_api_sets_scales(built, kamerton, adapted, tmp_path):
    adapter = adapted("llama")
    template = {"tokenizer.chat_template": "{{ messages[0]['content'] }}"}
    model = rewrite(adapter.path, tmp_path / "chat.gguf", template)
    run_suite(built, "Adapters", model=model, adapter=adapter.folder)
