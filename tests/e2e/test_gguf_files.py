"""The GGUF reader and writer against files from the `gguf` package and llama-gguf-split."""

import dataclasses
import math

import gguf
import numpy as np
import pytest
from commands_support import run_script
from conftest import ROOT
from formats_support import finish_gguf, read_gguf, refusal
from llama_server_support import LlamaServer
from scores_support import score

VALUES = {
    "UINT8": 255,
    "INT8": -128,
    "UINT16": 65535,
    "INT16": -32768,
    "UINT32": 2**32 - 1,
    "INT32": -(2**31),
    "UINT64": 2**64 - 1,
    "INT64": -(2**63),
    "FLOAT32": 0.25,
    "FLOAT64": 0.1,
    "BOOL": True,
    "STRING": "камертон",
}
FORMATS = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
LETTERS = "root ::= [a-z]{64}"  # Random bytes would not be text.


@pytest.fixture
def driver(built):
    return built("hub_driver")


def write_sample(path, alignment=None, **options):
    """Every type of value and of array, and tensors of every format and rank."""
    writer = gguf.GGUFWriter(path, "sample", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in VALUES.items():
        kind = gguf.GGUFValueType[name]
        writer.add_key_value(f"one.{name}", value, kind)
        writer.add_key_value(f"many.{name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    rng = np.random.default_rng(5)
    for index, name in enumerate(FORMATS):
        kind = gguf.GGMLQuantizationType[name]
        shape = (*(2, 1, 3)[: index % 4], 3 * gguf.GGML_QUANT_SIZES[kind][1])
        writer.add_tensor(name, rng.integers(0, 256, shape, np.uint8), raw_dtype=kind)
    finish_gguf(writer)
    return path


def tensor_contents(path):
    tensors = read_gguf(path)[1].values()
    return [(t.name, t.tensor_type, list(t.shape), t.data.tobytes()) for t in tensors]


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_reading_and_writing_reproduces_the_packages_file(driver, tmp_path, alignment):
    original = write_sample(tmp_path / "in.gguf", alignment)
    driver("copy", original, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == original.read_bytes()


def test_version_2_is_read_and_becomes_version_3(driver, tmp_path, monkeypatch):
    newest = write_sample(tmp_path / "v3.gguf")
    monkeypatch.setattr(gguf.gguf_writer, "GGUF_VERSION", 2)
    old = write_sample(tmp_path / "v2.gguf")
    assert old.read_bytes()[4] == 2
    driver("copy", old, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == newest.read_bytes()


def test_a_big_endian_file_is_named_as_such(driver, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "sample", endianess=gguf.GGUFEndian.BIG)
    finish_gguf(writer)
    arguments = ("copy", tmp_path / "big.gguf", tmp_path / "out.gguf")
    assert "big-endian" in refusal(driver, "UnsupportedError", *arguments)


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_any_shard_from_llama_cpp_opens_the_whole_model(driver, llama_cpp, tmp_path, flags):
    whole = write_sample(tmp_path / "whole.gguf")
    llama_cpp("llama-gguf-split")("--split-max-tensors", 4, *flags, whole, tmp_path / "part")
    shards = sorted(tmp_path.glob("part-*"))
    assert len(shards) >= 3
    for shard in shards:
        driver("copy", shard, tmp_path / "out.gguf")
        assert tensor_contents(tmp_path / "out.gguf") == tensor_contents(whole)
        assert read_gguf(tmp_path / "out.gguf")[0].items() >= read_gguf(whole)[0].items()


def test_a_missing_renamed_or_foreign_shard_is_named(driver, tmp_path):
    write_sample(tmp_path / "part.gguf", split_max_tensors=4)
    first, second, third = sorted(tmp_path.iterdir())

    def complaint(path):
        return refusal(driver, "FileError", "copy", path, tmp_path / "out.gguf")

    third.write_bytes(second.read_bytes())
    assert f"{third} does not belong" in complaint(first)
    second.unlink()
    assert f"{second} is missing" in complaint(first)
    assert "must end in -00001-of-00003.gguf" in complaint(first.rename(tmp_path / "model.gguf"))


def test_synthetic_models_have_the_published_shapes_and_sane_weights(driver, tmp_path):
    model = tmp_path / "model.gguf"
    options = ["qwen2.5-1.5b", "Q4_K_M", model, "--layers=1", "--vocab=512"]
    run_script("scripts/synth_gguf.py", *options)
    driver("copy", model, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == model.read_bytes()
    keys = read_gguf(model)[1]["blk.0.attn_k.weight"]
    weights = gguf.dequantize(keys.data, keys.tensor_type)
    assert weights.shape == (256, 1536)
    assert weights.std() == pytest.approx(1536**-0.5, rel=0.1)


@pytest.mark.parametrize(
    ("name", "billions"), [("gemma4-26b-a4b", 25.2), ("gemma4-31b", 30.7), ("gpt-oss-20b", 20.9)]
)
def test_a_synthetic_shape_runs_as_in_llama_cpp(
    kamerton, llama_cpp, tmp_path, monkeypatch, name, billions
):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import synth_gguf as synth

    shape = synth.SHAPES[name]
    parameters = sum(math.prod(tensor.dims) for tensor in synth.Model(shape, "Q4_K_M").tensors)
    assert round(parameters / 1e9, 1) == billions
    experts = shape.experts and synth.Experts(2, 2, 96)
    small = dataclasses.replace(shape, layers=2, width=256, ffn=96, vocab=512, experts=experts)
    synth.write(tmp_path / "m.gguf", name, synth.Model(small, "Q4_K_M"), 1)
    flags = ["-m", tmp_path / "m.gguf", "-c", 64, "--chunks", 1, "-t", 1]
    ours = score(kamerton, "perplexity", "-dev", "CPU", *flags).log_probabilities
    theirs = score(llama_cpp("llama-perplexity"), *flags, "-b", 64).log_probabilities
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("experts", [False, True])
def test_llama_cpp_drafts_with_a_synthetic_mtp_head(llama_cpp, tmp_path, monkeypatch, experts):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import synth_gguf as synth

    shape = synth.Shape("qwen35", 4, 256, 256, 2, 1, 256, 512, 256, 1e7, value_heads=16)
    if experts:
        shape.arch, shape.experts = "qwen35moe", synth.Experts(4, 2, 256)
    plain = synth.Model(shape, "Q4_K_M")
    trunk_bytes = plain.bytes_per_token()
    shape.mtp = True
    model = synth.Model(shape, "Q4_K_M")
    assert model.tensors[: len(plain.tensors)] == plain.tensors
    assert model.bytes_per_token() == trunk_bytes
    path = tmp_path / "model.gguf"
    synth.write(path, "small", model, 1)

    flags = ["-m", path, "--spec-type", "draft-mtp", "--spec-draft-p-min", 0]
    with LlamaServer(llama_cpp("llama-server"), *flags) as server:
        reply = server.json("/completion", {"prompt": "the", "n_predict": 8, "grammar": LETTERS})
    assert reply["timings"]["draft_n"] > 0
