"""What the first release stored, which every later one must open.

The chat page's storage is in test_chat_page.py, and the NPU's manifest in
tests/formats/stored_design_test.cpp.
"""

import re

import numpy as np
from scores_support import read_logits


def test_a_converted_model_runs_and_converts(kamerton, shared_data, tmp_path):
    model = shared_data / "stored" / "converted.gguf"
    assert "Fits        yes" in kamerton("inspect", model, "-dev", "CPU").stdout
    kamerton("convert", model, tmp_path / "again.gguf", "F32")
    for path in (model, tmp_path / "again.gguf"):
        result = kamerton("run", "-m", path, "-p", "the", "-n", 4, "--ignore-eos", "-dev", "CPU")
        assert result.stdout.strip() and "warning" not in result.stderr


def test_base_logits_open_and_are_still_that_models(kamerton, shared_data):
    model, base = shared_data / "stored" / "converted.gguf", shared_data / "stored" / "base.kld"
    flags = ["-dev", "CPU", "--kl-divergence-base", base, "--kl-divergence"]
    summary = kamerton("perplexity", "-m", model, *flags).stdout
    chunks, log_probabilities = read_logits(base)
    actual = chunks[0, 65:]
    expected = np.exp(-log_probabilities[np.arange(len(actual)), actual].mean())
    assert np.isclose(float(re.search(r"PPL\(base\): (\S+)", summary)[1]), expected, rtol=1e-4)
    # The accuracy rule's bound, since another CPU may have written the file.
    assert float(re.search(r"Mean +KLD: +(\S+)", summary)[1]) < 0.002
