"""Every weight format against the `gguf` package's decoders and encoders."""

import gguf
import numpy as np
import pytest
from commands_support import rewrite
from conftest import ROOT
from formats_support import finish_gguf, read_gguf, refusal
from scores_support import score

ROUNDED = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
SEARCHED = {"Q4_K": 4, "Q5_K": 5, "Q6_K": 6}
CODED = ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
CODED += ["IQ1_S", "IQ1_M", "MXFP4"]
TYPES = gguf.GGMLQuantizationType


@pytest.fixture
def recode(built, tmp_path):
    def run(direction, name, array):
        array.tofile(tmp_path / "in")
        built("hub_driver")(direction, name, tmp_path / "in", tmp_path / "out")
        return np.fromfile(tmp_path / "out", np.uint8)

    return run


def awkward_blocks():
    """Rows of 256 weights, each with a different way to upset an encoder."""
    rng = np.random.default_rng(2)
    normal = rng.normal(size=256)
    rows = [normal * scale for scale in (1e-2, 1, 3e3)]
    rows += [np.full(256, value) for value in (0, 0.37, -0.37)]
    rows += [abs(normal), -abs(normal), 1 + normal / 100, rng.standard_t(2, 256)]
    rows += [np.where(np.arange(256) == 77, value, normal / 100) for value in (9, -9)]
    rows += [np.where(np.arange(256) < 96, 0, normal), np.arange(256) / 2 - 64]
    return np.array(rows, np.float32)


@pytest.mark.parametrize("name", [*ROUNDED, *SEARCHED, *CODED])
def test_any_bytes_decode_as_the_package_decodes_them(recode, name):
    size = gguf.GGML_QUANT_SIZES[TYPES[name]][1]
    packed = np.random.default_rng(3).integers(0, 256, 2000 * size, np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = gguf.dequantize(packed, TYPES[name])
    np.testing.assert_array_equal(recode("decode", name, packed).view(np.float32), expected)


@pytest.mark.parametrize(
    "name", [kind.name for kind in TYPES if kind.name not in [*ROUNDED, *SEARCHED, *CODED]]
)
def test_every_other_format_is_refused_by_name(kamerton, tmp_path, name):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    block = np.zeros((1, gguf.GGML_QUANT_SIZES[TYPES[name]][1]), np.uint8)
    writer.add_tensor("output.weight", block, raw_dtype=TYPES[name])
    finish_gguf(writer)
    assert f'"output.weight" is in {name}' in kamerton.error("run", "-m", writer.path, "-p", "the")


def test_a_file_that_mixes_every_format_runs_each_as_its_own(
    kamerton, llama_cpp, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import synth_gguf as synth

    shape = synth.Shape("qwen3", 3, 256, 256, 4, 2, 64, 512, 256, 1e4)
    mixed, plain = tmp_path / "mixed.gguf", tmp_path / "plain.gguf"
    synth.write(mixed, "mixed", synth.Model(shape, "mixed"), 1)
    packed = read_gguf(mixed)[1]
    assert {t.tensor_type.name for t in packed.values()} >= {*SEARCHED, *CODED}
    decoded = {name: gguf.dequantize(t.data, t.tensor_type) for name, t in packed.items()}
    rewrite(mixed, plain, edit_tensors=lambda tensors: tensors.update(decoded))

    flags = ["-c", 64, "--chunks", 1, "-t", 1]
    exact = score(llama_cpp("llama-perplexity"), "-m", plain, *flags, "-b", 64, "-fa", "off")
    for device, rows, limit in [("reference", 64, 1e-5), ("CPU", 64, 2e-3), ("CPU", 1, 2e-3)]:
        ours = score(kamerton, "perplexity", "-m", mixed, *flags, "-dev", device, "-ub", rows)
        assert abs(ours.divergence_from(exact)) < limit, (device, rows)


@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_encoders_give_the_packages_bytes(recode, name):
    ordinary = np.random.default_rng(4).normal(0, 0.05, (500, 256)).astype(np.float32)
    weights = np.concatenate([ordinary, awkward_blocks()])
    expected = gguf.quantize(weights, TYPES[name]).view(np.uint8).ravel()
    np.testing.assert_array_equal(recode("encode", name, weights), expected)


@pytest.mark.parametrize(("name", "bits"), SEARCHED.items())
def test_searching_encoders_beat_an_even_grid_on_awkward_blocks(recode, name, bits):
    weights = awkward_blocks()
    decoded = gguf.dequantize(recode("encode", name, weights), TYPES[name]).reshape(weights.shape)
    errors = np.sqrt(np.mean((decoded - weights) ** 2, axis=1))
    # What one even grid from the lowest weight to the highest would give, on average. Q6_K has no
    # offset, so its grid is centred; the others' must take in zero.
    spans = np.maximum(weights.max(axis=1), 0) - np.minimum(weights.min(axis=1), 0)
    if name == "Q6_K":
        spans = 2 * abs(weights).max(axis=1)
    assert (errors <= spans / (2**bits - 1) / np.sqrt(12)).all(), errors


@pytest.mark.parametrize("name", [*ROUNDED[3:], *SEARCHED])
def test_tiny_weights_stay_tiny_and_huge_ones_are_refused(recode, built, tmp_path, name):
    pattern = np.linspace(-1, 0.9, 256)
    tiny = np.array([pattern * scale for scale in (1e-44, 1e-38, 1e-20, 1e-9)], np.float32)
    assert abs(gguf.dequantize(recode("encode", name, tiny), TYPES[name])).max() < 1e-6
    for scale in (np.nan, np.inf, 3e38, 1e9):
        (pattern * scale).astype(np.float32).tofile(tmp_path / "bad")
        arguments = ("encode", name, tmp_path / "bad", tmp_path / "none")
        assert "cannot hold" in refusal(built("hub_driver"), "ArgumentError", *arguments)
