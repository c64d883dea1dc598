"""The prompt cache across processes, `kamerton cache`, and the server's benchmarks."""

import re
import stat

import pytest
from commands_support import run_script
from server_support import Server, wait_until

PROMPT = {"prompt": "x" * 640 + "@count@"}


@pytest.fixture
def env(tmp_path):
    return {"XDG_CACHE_HOME": tmp_path}


def cached_tokens(server):
    reply = server.json("/completion", PROMPT)
    assert reply["content"] == "one two"
    return reply["tokens_cached"]


def entries(kamerton, env):
    row = re.search(r"^\w{16} +(\d+) .* scripted\.gguf ", kamerton("cache", env=env).stdout, re.M)
    return int(row[1]) if row else 0


def test_the_disk_cache_survives_a_kill_until_it_is_cleared(kamerton, scripted, env, tmp_path):
    with Server(kamerton, "-m", scripted, env=env) as server:
        assert cached_tokens(server) == 0
        wait_until(lambda: entries(kamerton, env) == 11)
        server.kill()
    assert stat.S_IMODE((tmp_path / "kamerton" / "prompts").stat().st_mode) == 0o700

    with Server(kamerton, "-m", scripted, env=env) as server:
        assert cached_tokens(server) == 640
        assert "640 cached on disk" in server.log
        server.json("/completion", {"prompt": "x" * 100 + "@count@!", "n_predict": 0})
        assert "diverges from the cache at token 100" in server.log
    assert "no key starts with" in kamerton.error("cache", "clear", "--key", "z", env=env)
    kamerton("cache", "clear", env=env)
    assert entries(kamerton, env) == 0
    with Server(kamerton, "-m", scripted, "--no-disk-cache", env=env) as server:
        assert cached_tokens(server) == 0
    assert entries(kamerton, env) == 0


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    model = tmp_path_factory.mktemp("synthetic") / "model.gguf"
    run_script("scripts/synth_gguf.py", "qwen2.5-1.5b", "Q4_0", model, "--layers=1", "--vocab=2048")
    return model


@pytest.mark.real_model
def test_the_serving_benchmark(kamerton, synthetic):
    sizes = ["--clients", 2, "--prompt", 40, "--generate", 16, "--repetitions", 1]
    rows = run_script("bench/serve.py", kamerton.path, synthetic, *sizes, "--", "-t", 1)[2:]
    assert len(rows) == 4 and rows[-1][:3] == ["2", "clients", "40"]
    assert all(float(row[-4]) > 0 for row in rows)


@pytest.mark.real_model
def test_the_cache_benchmark(kamerton, synthetic):
    def rows(scenario):
        arguments = [scenario, kamerton.path, synthetic, "--prompt", 300, "--", "-t", 1]
        return run_script("bench/prompt_cache.py", *arguments)[1:]

    assert [row[-3] for row in rows("repeat")[:3]] == ["300", "1", "1"]
    assert [row[-1] for row in rows("agent")[1:]] == ["100.0%"] * 5
