"""Vulkan as a user meets it, on lavapipe.

Compiling takes most of the time, so all but one test need KAMERTON_TEST_ALL_VULKAN=1.
"""

import json
import os
import re
from pathlib import Path

import pytest
from commands_support import refusal
from conftest import unavailable
from formats_support import write_checkpoint
from gpu_support import (
    GREEDY,
    WHOLE_MODELS,
    assert_compiles_once_and_again_if_damaged,
    assert_has_the_cpus_perplexity,
    assert_scores_match_transformers,
    assert_steps_match_transformers,
)
from logits_support import TOKENS
from server_support import PATIENCE, Server

pytest_plugins = ["families_fixtures"]
pytestmark = pytest.mark.vulkan
slow = pytest.mark.skipif(
    os.environ.get("KAMERTON_TEST_ALL_VULKAN") != "1", reason="set KAMERTON_TEST_ALL_VULKAN=1"
)
FAULTS = {"KAMERTON_TEST_LOST_AT": "the device was lost", "KAMERTON_TEST_SILENT_AT": "not answered"}


@pytest.fixture
def lavapipe(monkeypatch):
    """Gives the programs that a test runs the device Vulkan0. Returns the driver's manifest."""
    prefix = os.environ.get("KAMERTON_TEST_LAVAPIPE")
    if not prefix:
        unavailable("set KAMERTON_TEST_LAVAPIPE to a prefix that has lavapipe and a loader")
    [manifest] = Path(prefix).glob("share/vulkan/icd.d/lvp_icd.*.json")
    # It needs a later libstdc++ than Debian 12's.
    monkeypatch.setenv("LD_PRELOAD", f"{prefix}/lib/libstdc++.so.6 {prefix}/lib/libvulkan.so.1")
    monkeypatch.setenv("VK_DRIVER_FILES", str(manifest))
    return json.loads(manifest.read_text())


@pytest.fixture
def card(lavapipe, build_dir, tmp_path, monkeypatch):
    """Puts tests/backends/gpu/vulkan_driver.cpp in front of it."""
    monkeypatch.setenv("KAMERTON_TEST_VULKAN_DRIVER", lavapipe["ICD"]["library_path"])
    lavapipe["ICD"]["library_path"] = str(build_dir / "lib/stand-ins/libvulkan_driver.so")
    (tmp_path / "card.json").write_text(json.dumps(lavapipe))
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "card.json"))


def generation(path, tokens, device="Vulkan0"):
    return ["run", "-m", path, *GREEDY, "-n", tokens, "--spec-type", "none", "-dev", device]


def counts(result):
    """The recordings and the submissions of a run on the card."""
    return map(int, re.search(r"(\d+) recordings, (\d+) submissions", result.stderr).groups())


def test_a_step_is_recorded_once(card, kamerton, tiny):
    short, long = (kamerton(*generation(tiny, tokens)) for tokens in [8, 40])

    assert long.stdout == kamerton(*generation(tiny, 40, "reference")).stdout
    (recordings, submissions), (more_recordings, more_submissions) = counts(short), counts(long)
    assert more_submissions == submissions + 32
    assert more_recordings == recordings


@slow
@pytest.mark.parametrize("name", WHOLE_MODELS)
def test_families_match_transformers(lavapipe, converted, run_steps, name):
    # At token 59, Mixtral scores two experts within 0.0005, and attention in halves swaps them.
    tokens = TOKENS[::-1].copy() if name == "mixtral" else TOKENS
    assert_steps_match_transformers(converted, run_steps, name, "Vulkan0", tokens)


@slow
def test_the_n_grams_stay_with_the_cpu(lavapipe, kamerton, converted):
    assert_scores_match_transformers(kamerton, converted("qwen4exp"), "Vulkan0", "-ub", 40)


@slow
def test_a_real_model_has_the_cpus_perplexity(lavapipe, kamerton, smollm2):
    assert_has_the_cpus_perplexity(kamerton, smollm2("F16"), "Vulkan0")


@slow
def test_pipelines_are_compiled_once_and_again_if_damaged(lavapipe, kamerton, tiny, tmp_path):
    assert_compiles_once_and_again_if_damaged(kamerton, tiny, "Vulkan0", tmp_path, "vulkan")


@slow
def test_prompts_stream_the_cpus_weights(card, kamerton, converted):
    model = converted("qwen35moe")
    plan = kamerton("inspect", "-m", model.path, "-dev", "Vulkan0", "-ngl", 0).stdout
    assert "of the CPU's weights to Vulkan0" in plan
    assert_scores_match_transformers(kamerton, model, "Vulkan0", "-ngl", 0)


@slow
def test_a_cache_of_experts_hits_more_as_it_grows_and_changes_no_reply(card, kamerton, converted):
    path = converted("qwen35moe").path

    def run(mebibytes):
        result = kamerton(*generation(path, 40), "-cmoe", "--moe-cache-mib", mebibytes)
        slots = re.search(r"caches (\d+) of 6 experts", result.stderr)[1]
        hits = re.search(r"has hit ([\d.]+)% in generation", result.stderr)[1]
        return result.stdout, int(slots), float(hits)

    replies, slots, hits = zip(*map(run, [1, 2, 4]), strict=True)
    assert set(replies) == {kamerton(*generation(path, 40)).stdout}
    assert slots == (1, 3, 6)
    # With every slot, each of the 6 experts is missed at most once in 39 steps that use 2.
    assert 0 < hits[0] < hits[1] < 100 * (1 - 6 / 78) < hits[2]


@slow
@pytest.mark.parametrize("flags", [["-ngl", 2], ["-cmoe", "--moe-cache-mib", 2]])
def test_the_cpu_multiplies_what_cannot_be_pinned(card, kamerton, converted, flags):
    words = [*generation(converted("qwen35moe").path, 8), *flags]
    result = kamerton(*words, env={"KAMERTON_TEST_MOST_PINNED": 3})
    assert "The CPU will multiply the weights that do not fit" in result.stderr
    assert result.stdout == kamerton(*words, "-nopo").stdout


@slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("when", ["loading", "generating"])
def test_a_failing_card_is_a_clear_error(card, kamerton, tiny, fault, when):
    _, submissions = counts(kamerton(*generation(tiny, 8)))
    env = {fault: 3 if when == "loading" else submissions - 3}
    assert FAULTS[fault] in refusal(kamerton, *generation(tiny, 8), env=env)


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_server_on_a_failing_card_answers_and_stops(card, kamerton, tiny, fault):
    _, submissions = counts(kamerton(*generation(tiny, 8)))
    flags = ["-m", tiny, "-dev", "Vulkan0", "--no-disk-cache", "--spec-type", "none"]
    with Server(kamerton, *flags, env={fault: submissions + 50}, status=1) as server:
        request = {"prompt": "abc", "n_predict": 200, "ignore_eos": True}
        assert FAULTS[fault] in server.refusal("/completion", request, 500)
        server.process.wait(PATIENCE)
        assert re.search(f"^error: .*{FAULTS[fault]}", server.log, re.MULTILINE)


@slow
def test_a_variant_that_does_not_build_gives_way(card, kamerton, tmp_path):
    path = tmp_path / "m.gguf"
    kamerton("convert", write_checkpoint(tmp_path), path, "Q8_0")
    result = kamerton(*generation(path, 8), env={"KAMERTON_TEST_UNBUILDABLE": "matmul_matrices"})

    assert result.stdout == kamerton(*generation(path, 8, "reference")).stdout
    warnings = [line for line in result.stderr.splitlines() if "falls back to the portable" in line]
    assert warnings and all("cannot compile matmul_matrices" in line for line in warnings)
    assert "another -dev" not in result.stderr


@slow
def test_a_kernel_with_no_other_that_does_not_build_is_named(card, kamerton, tiny):
    env = {"KAMERTON_TEST_UNBUILDABLE": "select_parts"}
    assert "cannot compile select.cl" in refusal(kamerton, *generation(tiny, 8), env=env)


@slow
def test_a_missing_driver_is_explained(lavapipe, kamerton, tiny, tmp_path):
    env = {"VK_DRIVER_FILES": tmp_path / "absent.json"}
    assert "no Vulkan driver starts" in refusal(kamerton, *generation(tiny, 8), env=env)
