"""Whole models against `transformers` and llama.cpp, and the CPU against the reference device."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from conftest import SMOLLM2

PROSE = Path(__file__).parent / "data" / "prose.txt"
QUANTISED = ["Q8_0", "Q4_0", "Q4_K_M"]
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


@pytest.fixture
def score(tmp_path):
    """Runs `kamerton perplexity` or llama-perplexity, which share their flags and their file."""

    def run(program, *arguments):
        path = tmp_path / "logits"
        result = program(*arguments, "-f", PROSE, "--kl-divergence-base", path)
        perplexity = re.search(r"Final estimate: PPL = (\S+)", result.stdout + result.stderr)[1]
        scores = Scores(*read_logits(path), float(perplexity))
        path.unlink()
        return scores

    return run


def score_with_transformers(folder, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    chunks = torch.tensor(tokens, dtype=torch.long)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    first = chunks.shape[1] // 2
    with torch.no_grad():
        logits = torch.cat([model(chunk[None]).logits[0, first:-1] for chunk in chunks])
    loss = torch.nn.functional.cross_entropy(logits, chunks[:, first + 1 :].flatten())
    return Scores(tokens, logits.log_softmax(1).numpy(), loss.exp().item())


def test_f16_matches_transformers(kamerton, smollm2, smollm2_dir, score):
    ours = score(kamerton, "perplexity", "-m", smollm2("F16"), "-dev", "CPU", "--chunks", 2)
    theirs = score_with_transformers(smollm2_dir, ours.chunks)

    print(f"perplexity {ours.perplexity} against {theirs.perplexity:.4f}")
    print(f"top token {ours.top_token_agreement(theirs):.2%}")
    assert ours.perplexity == pytest.approx(theirs.perplexity, rel=0.002)
    assert ours.top_token_agreement(theirs) >= 0.99


@pytest.mark.parametrize("file_type", QUANTISED)
def test_quantised_perplexity_matches_llama_cpp(kamerton, llama_cpp, smollm2, score, file_type):
    model = smollm2(file_type)
    ours = score(kamerton, "perplexity", "-m", model, "-dev", "CPU")
    theirs = score(llama_cpp("llama-perplexity"), "-m", model, "-c", 512, "-b", 512)

    print(f"perplexity {ours.perplexity} against {theirs.perplexity}")
    assert np.array_equal(ours.chunks, theirs.chunks)
    assert ours.perplexity == pytest.approx(theirs.perplexity, rel=0.01)


@pytest.mark.parametrize(
    ("file_type", "cache"), [("F16", "f16"), ("Q8_0", "q8_0"), ("Q4_0", "f16"), ("Q4_K_M", "f16")]
)
def test_cpu_stays_close_to_the_reference(kamerton, llama_cpp, smollm2, score, file_type, cache):
    """Under 0.002, or at most 1.25 times llama.cpp's divergence: for prompts and for generation."""
    common = ["-m", smollm2(file_type), "-c", 128, "--chunks", 2, "-ctk", cache, "-ctv", cache]
    reference = score(kamerton, "perplexity", *common, "-dev", "reference")
    divergences = [
        score(kamerton, "perplexity", *common, "-dev", "CPU", "-ub", rows).divergence_from(
            reference
        )
        for rows in (128, 1)
    ]

    print(f"divergence {divergences[0]:.5f} for prompts, {divergences[1]:.5f} for generation")
    limit = 0.002
    if max(divergences) >= limit:
        # A build with BLAS would run larger batches in floats, bypassing llama.cpp's own kernels.
        theirs = score(llama_cpp("llama-perplexity"), *common, "-b", 128, "-ub", 16, "-fa", "on")
        print(f"llama.cpp's divergence {theirs.divergence_from(reference):.5f}")
        limit = 1.25 * theirs.divergence_from(reference)
    assert max(divergences) <= limit


def test_a_downloaded_model_names_paris(kamerton, smollm2_dir):
    result = kamerton("run", "-hf", SMOLLM2, "-p", "What is the capital of France?", "--temp", 0)
    assert "Paris" in result.stdout


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 64}
TINY_MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama with linear scaling": ("llama", scaled("linear")),
    "llama 3": ("llama", scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with YaRN": ("qwen2", scaled("yarn", **ORIGINAL)),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3 with YaRN": (
        "qwen3",
        {"head_dim": 64} | scaled("yarn", attention_factor=1.3, **ORIGINAL),
    ),
}


def save_tiny_model(folder, model_type, settings):
    """Random weights, large enough that every one of them moves the logits."""
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train([str(PROSE)], vocab_size=301, special_tokens=["<|end|>"], show_progress=False)
    folder.mkdir()
    trained.save(str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|end|>"
    )
    tokenizer.save_pretrained(folder)

    config = AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        bos_token_id=0,
        eos_token_id=0,
        hidden_size=256,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        rms_norm_eps=1e-4,
        **settings,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weights in model.named_parameters():
        if "norm" in name:
            weights.data.uniform_(0.5, 1.5)
        else:
            weights.data.normal_(0, weights.shape[-1] ** -0.5)
    model.save_pretrained(folder)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_family_matches_transformers(kamerton, score, tmp_path, name):
    folder, model = tmp_path / "model", tmp_path / "model.gguf"
    save_tiny_model(folder, *TINY_MODELS[name])
    kamerton("convert", folder, model, "F32")

    for device in ("reference", "CPU"):
        ours = score(kamerton, "perplexity", "-m", model, "-dev", device, "-c", 200, "--chunks", 1)
        theirs = score_with_transformers(folder, ours.chunks)
        error = np.abs(ours.log_probabilities - theirs.log_probabilities).max()
        print(f"{device}: largest error {error:.5f}")
        # The logits are of size 1, and our cache rounds keys and values to 11 bits.
        assert error < 0.01
