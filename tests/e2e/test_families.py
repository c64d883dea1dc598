"""Every family through `convert`, against `transformers` and llama.cpp."""

import shutil

import numpy as np
import pytest
from families_support import DECODERS, MODELS, long_rope, save_model
from formats_support import edit_json
from gpu_support import (
    WHOLE_MODELS,
    assert_scores_match_transformers,
    assert_steps_match_transformers,
)
from logits_support import DEVICES, TOKENS, assert_agrees_with_llama_cpp, assert_close
from scores_support import score
from server_support import Server

pytest_plugins = ["families_fixtures"]


@pytest.mark.parametrize("name", MODELS)
def test_results_match_transformers(converted, run_steps, name):
    model = converted(name)
    expected = model.expected(TOKENS)
    for device in DEVICES:
        assert_close(device, run_steps(model.path, device, [{0: TOKENS}])[0], expected)


def test_opencl_leaves_the_n_grams_to_the_cpu(opencl, kamerton, converted):
    assert_scores_match_transformers(kamerton, converted("qwen4exp"), "OpenCL0", "-ub", 40)


@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_opencl_matches_transformers(opencl, converted, run_steps, name):
    assert_steps_match_transformers(converted, run_steps, name, "OpenCL0")


PEER_VARIATIONS = ["mixtral", "gemma4 small", "deepseek v2 lite", "deepseek v3", "granite dense"]
PEER_VARIATIONS += ["nemotron with latent experts", "granite with RoPE alone"]
PEER_VARIATIONS += ["granite dense with RoPE alone"]


# The llama.cpp that the tests were written against has no LFM3.
@pytest.mark.parametrize("name", [*sorted(DECODERS.keys() - {"lfm3"}), *PEER_VARIATIONS])
def test_predictions_match_llama_cpp(kamerton, llama_cpp, converted, name):
    assert_agrees_with_llama_cpp(kamerton, llama_cpp, converted(name).path)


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


def test_n_grams_start_afresh_after_the_end_of_a_text(converted, run_steps):
    model, tokens = converted("qwen4exp"), np.array([5, 6, 0, 7, 8, 0, 0, 9, 1, 2])
    ours = run_steps(model.path, "CPU", [{0: tokens[:3]}, {0: tokens[3:]}])[0]
    assert_close("qwen4exp", ours, model.expected(tokens))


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
