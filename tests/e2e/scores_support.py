"""The predictions that `kamerton perplexity` and llama-perplexity write, in their one format."""

import math
import re
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PROSE = Path(__file__).parent / "data" / "prose.txt"
# llama-perplexity's file of logits clips what lies this far below the best token.
STORED_RANGE = 16


@dataclass(frozen=True)
class Scores:
    """Predictions for the second half of each chunk of a text, as llama-perplexity takes them."""

    chunks: np.ndarray  # [chunk, position]
    log_probabilities: np.ndarray  # [scored position, token]
    perplexity: float

    def top_token_agreement(self, other):
        return np.mean(self.log_probabilities.argmax(1) == other.log_probabilities.argmax(1))

    def divergence_from(self, base):
        assert np.array_equal(self.chunks, base.chunks)
        p, q = base.log_probabilities, self.log_probabilities
        return np.sum(np.exp(p) * (p - q), axis=1, where=p > -STORED_RANGE, dtype=float).mean()


def read_logits(path):
    with path.open("rb") as file:
        magic, context, vocabulary, count = struct.unpack("<8s3i", file.read(20))
        assert magic == b"_logits_"
        chunks = np.fromfile(file, "<i4", count * context).reshape(count, context)
        row = [("step", "<f4", (1,)), ("floor", "<f4", (1,))]
        rows = np.fromfile(file, [*row, ("levels", "<u2", (vocabulary + vocabulary % 2,))])
    return chunks, rows["floor"] + rows["step"] * rows["levels"][:, :vocabulary]


def score(program, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logits"
        result = program(*arguments, "-f", PROSE, "--kl-divergence-base", path)
        # On a busy machine, llama-perplexity may exit before its log's last lines are written.
        stated = re.search(r"Final estimate: PPL = (\S+)", result.stdout + result.stderr)
        return Scores(*read_logits(path), float(stated[1]) if stated else math.nan)
