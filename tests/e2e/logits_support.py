"""What the tests that compare a family's logits with an oracle's have in common.

Errors are relative to the root mean square of the right values. What there is comes from the KV
cache, which rounds to 11 bits.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from families_support import VOCABULARY
from scores_support import score

LIMIT = 1e-3
DEVICES = ["reference", "CPU"]
# Longer than every window, and than two pages of the cache.
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 150)


@dataclass(frozen=True)
class Converted:
    folder: Path
    path: Path
    oracle: object

    def expected(self, tokens):
        """Each token's logits, or its row of an embedding model."""
        import torch

        with torch.no_grad():
            return self.oracle(torch.tensor(tokens)[None], use_cache=False)[0][0].numpy()


def assert_close(label, ours, theirs, limit=LIMIT):
    assert ours.shape == theirs.shape
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f"{label}: {error:.1e}")
    assert error < limit, label


def assert_agrees_with_llama_cpp(kamerton, llama_cpp, path):
    def logits(*command):
        scores = score(*command, "-m", path, "-c", 150, "--chunks", 1, "-t", 1)
        return scores.log_probabilities - scores.log_probabilities.mean(1, keepdims=True)

    ours = logits(kamerton, "perplexity", "-dev", "CPU", "-ub", 40)
    exact = ["-b", 150, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    assert_close("llama.cpp", ours, logits(llama_cpp("llama-perplexity"), *exact))
