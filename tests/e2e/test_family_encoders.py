"""BERT, small and real, against `transformers` and llama.cpp."""

import json

import numpy as np
import pytest
import tokenizers
from commands_support import refusal
from logits_support import Converted, assert_close
from scores_support import PROSE
from server_support import Server

pytest_plugins = ["families_fixtures"]
SENTENCES = [
    "A tuning fork rings at 440 hertz.",
    "Naïve CAFÉ owners don't re-use unaffordable 音叉!",
    "x",
    PROSE.read_text()[:900],
]


def served_embeddings(kamerton, path, texts):
    with Server(kamerton, "-m", path, "-dev", "CPU", "--embeddings") as server:
        rows = server.json("/v1/embeddings", {"input": texts})["data"]
    return np.array([row["embedding"] for row in rows])


def peer_embeddings(llama_cpp, path, texts):
    flags = ["-p", "<#>".join(texts), "--embd-separator", "<#>", "--embd-output-format", "array"]
    flags += ["-t", 1, "-fa", "off"]
    return np.array(json.loads(llama_cpp("llama-embedding")("-m", path, *flags).stdout))


def test_bert_matches_llama_cpp(kamerton, llama_cpp, converted):
    path, texts = converted("bert").path, SENTENCES[:3]
    ours = served_embeddings(kamerton, path, texts)
    assert_close("bert", ours, peer_embeddings(llama_cpp, path, texts))


def test_bert_takes_no_more_tokens_than_it_has_positions(kamerton, converted):
    path = converted("bert").path

    def framed(length):
        first, last = server.json("/tokenize", {"content": "", "add_special": True})["tokens"]
        return [first, *[7] * (length - 2), last]

    with Server(kamerton, "-m", path, "-c", 1024, "-ub", 1024) as server:
        assert server.json("/v1/embeddings", {"input": framed(256)})["usage"]["total_tokens"] == 256
        assert "256" in server.refusal("/v1/embeddings", {"input": framed(257)})
    message = refusal(kamerton, "bench", "-m", path, "-p", 257, "-n", 0)
    assert "has positions for 256 tokens" in message


def test_commands_do_not_expect_an_embedding_model_to_generate(kamerton, converted):
    path = converted("bert").path
    for command in (["run", "-p", "the"], ["perplexity", "-f", PROSE], ["bench", "-p", 8]):
        assert "makes embeddings" in refusal(kamerton, *command, "-m", path)
    assert "makes embeddings" in kamerton("inspect", path).stdout
    (result,) = json.loads(kamerton("bench", "-m", path, "-p", 8, "-n", 0, "-o", "json").stdout)
    assert result["embeddings"] and result["avg_ts"] > 0


@pytest.mark.parametrize("file_type", ["F32", "Q8_0"])
def test_minilm_embeds_as_transformers_does(kamerton, minilm_dir, tmp_path, file_type):
    from transformers import AutoModel

    model = Converted(minilm_dir, tmp_path / "m.gguf", AutoModel.from_pretrained(minilm_dir))
    kamerton("convert", model.folder, model.path, file_type)
    tokenizer = tokenizers.Tokenizer.from_file(str(minilm_dir / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ours = served_embeddings(kamerton, model.path, SENTENCES)
    for text, embedding in zip(SENTENCES, ours, strict=True):
        mean = model.expected(tokenizer.encode(text).ids).mean(0)
        expected = mean / np.linalg.norm(mean)
        print(f"cosine {embedding @ expected:.6f}")
        assert embedding @ expected > 0.999
        assert np.linalg.norm(embedding) == pytest.approx(1, abs=1e-5)
