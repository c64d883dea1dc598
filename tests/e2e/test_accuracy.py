"""A real model against `transformers` and llama.cpp, and the CPU against the reference device."""

import numpy as np
import pytest
from conftest import SMOLLM2
from scores_support import Scores, score

QUANTISED = ["Q8_0", "Q4_0", "Q4_K_M"]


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


def test_f16_matches_transformers(kamerton, smollm2, smollm2_dir):
    ours = score(kamerton, "perplexity", "-m", smollm2("F16"), "-dev", "CPU", "--chunks", 2)
    theirs = score_with_transformers(smollm2_dir, ours.chunks)

    print(f"perplexity {ours.perplexity} against {theirs.perplexity:.4f}")
    print(f"top token {ours.top_token_agreement(theirs):.2%}")
    assert ours.perplexity == pytest.approx(theirs.perplexity, rel=0.002)
    assert ours.top_token_agreement(theirs) >= 0.99


@pytest.mark.parametrize("file_type", QUANTISED)
def test_quantised_perplexity_matches_llama_cpp(kamerton, llama_cpp, smollm2, file_type):
    model = smollm2(file_type)
    ours = score(kamerton, "perplexity", "-m", model, "-dev", "CPU")
    theirs = score(llama_cpp("llama-perplexity"), "-m", model, "-c", 512, "-b", 512)

    print(f"perplexity {ours.perplexity} against {theirs.perplexity}")
    assert np.array_equal(ours.chunks, theirs.chunks)
    assert ours.perplexity == pytest.approx(theirs.perplexity, rel=0.01)


@pytest.mark.parametrize(
    ("file_type", "cache"), [("F16", "f16"), ("Q8_0", "q8_0"), ("Q4_0", "f16"), ("Q4_K_M", "f16")]
)
def test_cpu_stays_close_to_the_reference(kamerton, llama_cpp, smollm2, file_type, cache):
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
