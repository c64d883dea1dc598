"""Models with no KV cache, with keys alone, and with a table that stays in the file, as the
commands and the server run them."""

import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from families_support import save_model
from scores_support import PROSE
from server_support import Server
from test_speculation import FORCED

QUANTIZED = ["-ctk", "q8_0", "-ctv", "q8_0"]
REPLY = {"n_predict": 24, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def model(kamerton, tmp_path_factory):
    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp("model")
        save_model(folder, name)
        kamerton("convert", folder, folder / "model.gguf", "F32")
        return folder / "model.gguf"

    return convert


def prompt_of(length, step):
    return [1 + step * position % 300 for position in range(length)]


def test_commands_run_a_model_with_no_attention(kamerton, model):
    flags = ["-m", model("mamba2")]
    summary = kamerton("inspect", *flags, *QUANTIZED).stdout
    assert "tokens, with no KV cache\nState  " in summary
    assert "-ctk and -ctv have no effect" in summary
    tests = ["-p", 70, "-n", 8, "-d", "0,100", "-nd", "0,3", "-npl", 2, "-r", 1, "-o", "json"]
    assert all(row["avg_ts"] > 0 for row in json.loads(kamerton("bench", *flags, *tests).stdout))

    def perplexity(*more):
        result = kamerton("perplexity", *flags, "-f", PROSE, "-c", 128, "--chunks", 3, *more)
        return float(re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr)[1])

    assert perplexity("-ub", 40) == pytest.approx(perplexity(), rel=1e-3)


def test_requests_with_no_attention_each_have_the_context_and_resume_from_disk(kamerton, model):
    prompts = [prompt_of(300, step) for step in (7, 11, 13)]

    def serve(*flags):
        flags = ["-m", model("mamba2"), "-c", 384, "-np", 3, "--metrics", *flags]
        with Server(kamerton, *flags) as server, ThreadPoolExecutor(3) as pool:
            bodies = [REPLY | {"prompt": prompt} for prompt in prompts]
            replies = list(pool.map(functools.partial(server.json, "/completion"), bodies))
            assert "kamerton:preemptions_total 0\n" in server.send("/metrics").body.decode()
            assert server.send("/completion", {"prompt": prompt_of(400, 1)}).status == 400
        return [(reply["content"], reply["timings"]["cache_n"]) for reply in replies]

    cold = serve()
    assert [cached for _, cached in cold] == [0] * 3
    # Formats that change nothing do not change the cache's key either.
    assert serve(*QUANTIZED) == [(text, 299) for text, _ in cold]


def test_the_format_of_values_changes_nothing_where_there_are_none(kamerton, model):
    flags = ["run", "-m", model("deepseek2"), "-p", "It was", "-n", 16, "-s", 1, "-no-cnv"]
    plain, asked = kamerton(*flags), kamerton(*flags, "-ctv", "q4_0")
    assert asked.stdout == plain.stdout
    assert (plain.stderr.count("-ctv"), asked.stderr.count("-ctv has no effect")) == (0, 1)


def test_a_device_runs_behind_the_hosts_n_gram_table(opencl, kamerton, model):
    path = model("qwen4exp")
    summary = kamerton("inspect", "-m", path, "-dev", "OpenCL0").stdout
    scratch = re.search(r"CPU \(n-gram table\): 0 B of weights.* ([\d.]+) KiB of scratch", summary)
    assert float(scratch[1]) < 600, "256 rows of n-grams take 512 KiB"
    assert "stay in the file" in summary and "the CPU runs" not in summary

    # Prompts then run between other requests' drafts and their acceptance.
    prompts = [prompt_of(length, 7) for length in (9, 150, 40, 100)]

    def serve(clients, *flags):
        flags = ["-m", path, "-dev", "OpenCL0", "-np", 2, "-ub", 32, "--no-disk-cache", *flags]
        with Server(kamerton, *flags) as server, ThreadPoolExecutor(clients) as pool:
            bodies = [REPLY | {"prompt": each, "temperature": 0} for each in prompts]
            return list(pool.map(functools.partial(server.json, "/completion"), bodies))

    drafted = serve(2, "-md", path, *FORCED.split())
    assert all(reply["timings"]["draft_n_accepted"] > 0 for reply in drafted)
    plain = serve(1, "--spec-type", "none")
    assert [reply["content"] for reply in drafted] == [reply["content"] for reply in plain]
