"""An LFM2 whose `attention.causal` is false, as LFM2.5-Embedding's is, against llama.cpp."""

import numpy as np
import pytest
from commands_support import refusal, rewrite
from families_support import VOCABULARY, save_model
from server_support import Server

ENCODER = {"lfm2.attention.causal": False, "lfm2.pooling_type": 1}
# Shorter than the convolution, as long, and longer than a page of the cache.
TEXTS = [np.random.default_rng(n).integers(1, VOCABULARY, n).tolist() for n in (1, 2, 3, 70)]


@pytest.fixture(scope="module")
def decoder(kamerton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2")
    save_model(folder, "lfm2")
    kamerton("convert", folder, folder / "decoder.gguf", "F32")
    return folder / "decoder.gguf"


@pytest.fixture(scope="module")
def encoder(decoder):
    return rewrite(decoder, decoder.with_name("encoder.gguf"), ENCODER)


def embeddings(server, texts):
    return [row["embedding"] for row in server.json("/v1/embeddings", {"input": texts})["data"]]


@pytest.fixture(scope="module")
def expected(llama_cpp, encoder):
    """One text at a time, since llama.cpp would cut a batch's texts to equal lengths."""
    flags = ["-m", encoder, "--embeddings", "-np", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    flags += ["--override-kv", "lfm2.pooling_type=int:1"]  # `rewrite` makes it a signed number.
    with Server(llama_cpp("llama-server"), *flags) as server:
        return np.array([embeddings(server, [text])[0] for text in TEXTS])


def assert_embeds_as_expected(kamerton, encoder, expected, device):
    with Server(kamerton, "-m", encoder, "--embeddings", "-dev", device) as server:
        errors = np.linalg.norm(embeddings(server, TEXTS) - expected, axis=1)
    print(f"{device}: {errors}")
    assert errors.max() < 1e-3


@pytest.mark.parametrize("device", ["reference", "CPU"])
def test_embeddings_match_llama_cpp(kamerton, encoder, expected, device):
    assert_embeds_as_expected(kamerton, encoder, expected, device)


def test_opencl_matches_llama_cpp(opencl, kamerton, encoder, expected):
    assert_embeds_as_expected(kamerton, encoder, expected, "OpenCL0")


def test_an_even_number_of_taps_is_refused(kamerton, decoder, tmp_path):
    def drop_a_tap(tensors):
        for name in tensors:
            if name.endswith("shortconv.conv.weight"):
                tensors[name] = tensors[name][:, 1:].copy()

    path = rewrite(
        decoder, tmp_path / "m.gguf", ENCODER | {"lfm2.shortconv.l_cache": 2}, drop_a_tap
    )
    assert "an odd shortconv.l_cache" in refusal(kamerton, "bench", "-m", path, "-p", 1, "-n", 0)
