"""Each kind of bad input gets one message with the cause and a remedy, and a non-zero exit."""

import random
from pathlib import Path

import numpy as np
import pytest
from commands_support import refusal, rewrite
from conftest import Program
from formats_support import TEXT

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
COMMANDS = {
    "run": ["-p", "the fork", "-n", 2],
    "bench": ["-p", 2, "-n", 1, "-r", 1],
    "perplexity": ["-f", "-", "-c", 8, "--chunks", 1],
}
DAMAGE = {
    "cut in the header": (lambda data: data[:100], "truncated"),
    "cut in the weights": (lambda data: data[:-100], "truncated"),
    "empty": (lambda data: b"", "empty"),
    "an LFS pointer": (lambda data: LFS_POINTER, "LFS"),
    "a web page": (lambda data: b"<!DOCTYPE html><html>Sign in</html>", "HTML page"),
    "a huge tensor count": (lambda data: data[:8] + b"\xff" * 7 + data[15:], "bad.gguf"),
    "another format": (lambda data: b"PK\3\4" + data[4:], "GGUF"),
}


def refuse_everywhere(kamerton, path, *words):
    for command, flags in COMMANDS.items():
        message = refusal(kamerton, command, "-m", path, *flags, input=TEXT[:50])
        assert "; " in message, f"no remedy in: {message}"
        for word in words:
            assert word in message


def under_limit(kamerton, limit):
    """The program and the first arguments that run Kamerton under `ulimit`."""
    return Program(Path("/bin/sh")), "-c", f'ulimit {limit}; exec "$@"', "sh", kamerton.path


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file(kamerton, tiny, tmp_path, damage, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(tiny.read_bytes()))
    refuse_everywhere(kamerton, path, "bad.gguf", cause)
    assert cause in refusal(kamerton, "inspect", path)
    assert cause in refusal(kamerton, "convert", path, tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_file_or_a_folder(kamerton, tmp_path):
    refuse_everywhere(kamerton, tmp_path / "absent.gguf", "absent.gguf")
    refuse_everywhere(kamerton, tmp_path, tmp_path.name)


def test_an_unknown_family(kamerton, tiny, tmp_path):
    path = rewrite(tiny, tmp_path / "m.gguf", {"general.architecture": "rwkv7"})
    refuse_everywhere(kamerton, path, "rwkv7", "qwen2, qwen3")


@pytest.mark.parametrize(
    "keys",
    [
        {"general.architecture": "rwkv7"},
        {"tokenizer.ggml.pre": "afmoe"},
        {"tokenizer.ggml.model": "rwkv"},
        {"prism.hadamard.version": 3},
    ],
)
def test_inspect_fails_for_a_file_that_cannot_run(kamerton, tiny, tmp_path, keys):
    result = kamerton("inspect", rewrite(tiny, tmp_path / "m.gguf", keys), check=False)
    assert result.returncode == 1 and next(iter(keys)) in result.stderr
    assert "Cannot run" in result.stdout and "Metadata" in result.stdout
    assert "Fits" not in result.stdout


def test_a_key_that_is_not_known_is_mentioned(kamerton, tiny, tmp_path):
    path = rewrite(tiny, tmp_path / "m.gguf", {"llama.novelty": 3})
    assert "llama.novelty" in kamerton("run", "-m", path, *COMMANDS["run"]).stderr


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("blk.1.ffn_up.weight", None, "lacks the tensor blk.1.ffn_up.weight"),
        ("blk.0.attn_k.weight", np.ones((31, 64), np.float32), "attn_k.weight has the shape"),
        ("blk.0.attn_k.weight", np.ones((32, 64), np.float64), "F64"),
        ("blk.0.attn_k.weight", np.full((32, 64), np.nan, np.float32), "not finite"),
        ("output_norm.weight", np.full(64, np.inf, np.float32), "not finite"),
    ],
)
def test_a_bad_tensor(kamerton, tiny, tmp_path, name, values, cause):
    def edit(tensors):
        del tensors[name]
        if values is not None:
            tensors[name] = values

    refuse_everywhere(kamerton, rewrite(tiny, tmp_path / "m.gguf", edit_tensors=edit), cause)


def test_random_damage_to_the_header_runs_or_gives_one_line(kamerton, tiny, tmp_path):
    original = tiny.read_bytes()
    header_bytes = original.rindex(b".weight") + 40
    generator = random.Random(0)
    refused = 0
    for _ in range(100):
        data = bytearray(original)
        data[generator.randrange(header_bytes)] = generator.choice([0, 1, 0x7F, 0x80, 0xFF])
        (tmp_path / "m.gguf").write_bytes(data)
        result = kamerton("run", "-m", tmp_path / "m.gguf", *COMMANDS["run"], check=False)
        if result.returncode != 0:
            refused += 1
            assert result.stderr.splitlines()[-1].startswith("error: ")
            assert "out of memory" not in result.stderr and "internal" not in result.stderr
    assert refused > 10


def test_a_prompt_longer_than_the_context(kamerton, tiny):
    for flags, text in ([], TEXT), (["-no-cnv"], TEXT), (["-c", 16], TEXT[:100]):
        result = kamerton("run", "-m", tiny, *flags, input=text, check=False)
        assert (result.returncode, result.stdout) == (1, "")
        assert "exceeds the available context size" in result.stderr
        # A larger context is offered only where the model has one.
        assert ("raise -c" in result.stderr) == ("-c" in flags)


def test_too_little_memory(kamerton, tiny):
    message = refusal(kamerton, "bench", "-m", tiny, "-p", 2_000_000, "-npl", 1000, "-dev", "CPU")
    # 2,000,128 tokens for each sequence, of 2 layers x 2 heads x 16 x 2 x 2 bytes.
    assert "476.87 GiB of cache" in message and "is free" in message
    assert "it would fit with a context of" in message and "(-p, -n and -d)" in message


def test_too_little_disk_leaves_no_file(kamerton, tiny, tmp_path):
    limited = under_limit(kamerton, "-f 20")
    assert "out.gguf" in refusal(*limited, "convert", tiny, tmp_path / "out.gguf", "F32")
    flags = ["-f", "-", "-c", 128, "--kl-divergence-base", tmp_path / "base"]
    assert "base" in refusal(*limited, "perplexity", "-m", tiny, *flags, input=TEXT)
    assert not list(tmp_path.iterdir())


def test_output_that_cannot_be_written_is_an_error(kamerton, tiny, tmp_path):
    shell = Program(Path("/bin/sh"))
    script = f'ulimit -f 0; exec "$@" > "{tmp_path}/out"'
    message = refusal(shell, "-c", script, "sh", kamerton.path, "inspect", tiny)
    assert "cannot write the output" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--temp", "0,7"], '--temp "0,7"'),
        (["--top-p", 2], "from 0 to 1"),
        (["-c", -5], '-c "-5"'),
        (["-ctk", "q3_k"], "f16, q8_0, q4_0"),
        (["-ctk", "q8_0"], "multiple of 32"),
        (["-dev", "Abacus0"], "choose one of: CPU, reference"),
        (["-sm", "column"], "none, layer"),
        (["--set", "cpu.colour=red"], "kamerton devices"),
        (["--mirostat", 3], '--mirostat "3": it must be'),
        (["--frobnicate"], "--help"),
        (["-f", "absent.txt"], "absent.txt"),
        (["-no-cnv", "-sys", "Be brief"], "needs a chat"),
        (["--chat-template-kwargs", "{"], "JSON"),
        (["-l", "999+1"], "vocabulary"),
        (["-hf", "owner/model"], "more than one model"),
        (["-n"], "needs a value"),
    ],
)
def test_a_bad_flag(kamerton, tiny, flags, cause):
    assert cause in refusal(kamerton, "run", "-m", tiny, "-p", "the", *flags)


def test_something_is_missing(kamerton, tiny):
    assert "-m FILE" in refusal(kamerton, "run", "-p", "the")
    assert "no prompt" in refusal(kamerton, "run", "-m", tiny)
    assert "less than a chunk" in refusal(kamerton, "perplexity", "-m", tiny, "-f", "-", input="a")
    assert "nothing to measure" in refusal(kamerton, "bench", "-m", tiny, "-p", 0, "-n", 0)
    assert "kamerton --help" in refusal(kamerton, "walk")
