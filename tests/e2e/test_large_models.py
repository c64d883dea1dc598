"""A model whose experts exceed the memory that it may have."""

import numpy as np
import pytest
from commands_support import limited, refusal, run_script
from scores_support import score

pytestmark = pytest.mark.memory

# It counts what a process allocates, and not the files that it maps.
LIMIT = "-d 400000"
FLAGS = ["-c", 64, "-t", 2, "-dev", "CPU", "--no-tune"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its 256 experts take 460 MB."""
    model = tmp_path_factory.mktemp("large") / "model.gguf"
    shape = ["qwen3.5-35b-a3b", "Q4_0", model, "--layers=1", "--vocab=2048"]
    run_script("scripts/synth_gguf.py", *shape)
    yield model
    model.unlink()


def test_experts_that_are_read_as_needed_give_the_same_bits(kamerton, large):
    command = ["perplexity", "-m", large, "--chunks", 4, *FLAGS]
    whole = score(kamerton, *command)
    read = score(*limited(kamerton, LIMIT, *command))
    assert np.array_equal(read.log_probabilities, whole.log_probabilities)


def test_the_plan_says_that_experts_are_read_as_needed(kamerton, large):
    command = ["run", "-m", large, "-p", "a", "-n", 32, "--temp", 0, "-no-cnv", *FLAGS]
    shell, *words = limited(kamerton, LIMIT, *command)
    result = shell(*words)
    assert "its experts are read from the file as needed" in result.stderr
    assert result.stdout == kamerton(*command).stdout
    assert "the model needs" in refusal(shell, *words, "--no-mmap")
