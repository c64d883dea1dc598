"""What the tests of OpenCL and of Vulkan have in common."""

import pytest
from families_support import DECODERS, MODELS
from logits_support import TOKENS, assert_close
from scores_support import score

GREEDY = ["-p", "abc", "-n", 8, "--temp", 0, "--ignore-eos"]
# The other leaves its table of n-grams to the CPU.
WHOLE_MODELS = [name for name in MODELS if name != "qwen4exp"]


def assert_has_the_cpus_perplexity(kamerton, path, device):
    common = ["perplexity", "-m", path, "-c", 256, "--chunks", 1, "-dev"]
    ours, cpus = score(kamerton, *common, device), score(kamerton, *common, "CPU")

    print(f"perplexity {ours.perplexity} against {cpus.perplexity}")
    assert ours.perplexity == pytest.approx(cpus.perplexity, rel=0.005)
    assert ours.divergence_from(cpus) < 0.002


def assert_compiles_once_and_again_if_damaged(kamerton, path, device, caches, folder):
    def compiles():
        env = {"XDG_CACHE_HOME": caches}
        result = kamerton("run", "-m", path, *GREEDY, "-dev", device, "-v", env=env)
        assert result.stdout == expected
        return result.stderr.count("compiling ")

    expected = kamerton("run", "-m", path, *GREEDY, "-dev", "reference").stdout
    first = compiles()
    emptied, cut, *_ = stored = list((caches / "kamerton" / folder).iterdir())
    assert len(stored) == first
    assert compiles() == 0
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-100])
    assert compiles() == 2
    assert compiles() == 0


def assert_steps_match_transformers(converted, run_steps, name, device, tokens=TOKENS):
    model = converted(name)
    steps = [{0: tokens[:140]}, {0: tokens[140:149]}, {0: tokens[149:]}]
    rows = run_steps(model.path, device, steps if name in DECODERS else [{0: tokens}])[0]
    assert_close(device, rows, model.expected(tokens))


def assert_scores_match_transformers(kamerton, model, device, *flags):
    flags = ["-m", model.path, "-c", 150, "--chunks", 1, "-dev", device, *flags]
    scores = score(kamerton, "perplexity", *flags)
    ours, theirs = scores.log_probabilities, model.expected(scores.chunks[0])[75:-1]
    assert_close(device, *(it - it.mean(1, keepdims=True) for it in [ours, theirs]))
