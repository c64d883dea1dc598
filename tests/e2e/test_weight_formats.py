"""Every weight format against the `gguf` package's decoders and encoders, or llama.cpp's."""

import importlib

import gguf
import numpy as np
import pytest
from commands_support import refusal as command_refusal
from commands_support import rewrite
from conftest import ROOT
from formats_support import finish_gguf, read_gguf, refusal, repack_gguf
from scores_support import score

ROUNDED = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
SEARCHED = {"Q4_K": 4, "Q5_K": 5, "Q6_K": 6}
CODED = ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
CODED += ["IQ1_S", "IQ1_M", "MXFP4", "NVFP4"]
TYPES = gguf.GGMLQuantizationType
# The package has no decoders for these.
NARROW = {"Q1_0": 41, "Q2_0": 42, "PQ2_0": 142, "PTQ1_0": 143}
ONE_CHUNK = ["-c", 64, "--chunks", 1, "-t", 1]


@pytest.fixture
def synth(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("synth_gguf")


@pytest.fixture
def small_model(synth, tmp_path):
    """Its widths are not whole spans or tiles of 256."""

    def write(file_type, family="qwen3"):
        shape = synth.Shape("qwen3", 2, 384, 640, 4, 2, 64, 512, 256, 1e4)
        if family == "qwen35moe":
            shape = synth.Shape("qwen35moe", 4, 384, 128, 2, 1, 256, 512, 256, 1e4, value_heads=16)
        elif family == "gemma4":
            shape = synth.Shape("gemma4", 6, 384, 128, 2, 1, 256, 512, 256, 1e4, global_kv_heads=1)
        if family != "qwen3":
            shape.experts = synth.Experts(4, 4, 128)
        path = tmp_path / f"small-{file_type}.gguf"
        synth.write(path, "small", synth.Model(shape, file_type), 1)
        return path

    return write


@pytest.fixture
def runs_like(kamerton, llama_cpp, opencl):
    """Holds a file on each device to llama.cpp's scores for its weights as floats."""

    def check(packed, plain, on_opencl=True):
        exact = score(
            llama_cpp("llama-perplexity"), "-m", plain, *ONE_CHUNK, "-b", 64, "-fa", "off"
        )
        runs = [("reference", 64, 1e-5), ("CPU", 64, 2e-3), ("CPU", 1, 2e-3)]
        if on_opencl:
            runs.append(("OpenCL0", 64, 1e-5))
        for device, rows, limit in runs:
            flags = [*ONE_CHUNK, "-dev", device, "-ub", rows]
            ours = score(kamerton, "perplexity", "-m", packed, *flags)
            assert abs(ours.divergence_from(exact)) < limit, (device, rows)
        return exact

    return check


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
    "name", [kind.name for kind in TYPES if kind.name not in [*ROUNDED, *SEARCHED, *CODED, *NARROW]]
)
def test_every_other_format_is_refused_by_name(kamerton, tmp_path, name):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    block = np.zeros((1, gguf.GGML_QUANT_SIZES[TYPES[name]][1]), np.uint8)
    writer.add_tensor("output.weight", block, raw_dtype=TYPES[name])
    finish_gguf(writer)
    assert f'"output.weight" is in {name}' in kamerton.error("run", "-m", writer.path, "-p", "the")


def test_a_file_that_mixes_every_format_runs_each_as_its_own(synth, runs_like, tmp_path):
    shape = synth.Shape("qwen3", 3, 256, 256, 4, 2, 64, 512, 256, 1e4)
    mixed, plain = tmp_path / "mixed.gguf", tmp_path / "plain.gguf"
    synth.write(mixed, "mixed", synth.Model(shape, "mixed"), 1)
    packed = read_gguf(mixed)[1]
    assert {t.tensor_type.name for t in packed.values()} >= {*SEARCHED, *CODED}
    decoded = {name: gguf.dequantize(t.data, t.tensor_type) for name, t in packed.items()}
    rewrite(mixed, plain, edit_tensors=lambda tensors: tensors.update(decoded))
    runs_like(mixed, plain, on_opencl=False)  # Compiling every format's kernels takes a minute.


def expand(quantize, packed):
    plain = packed.with_stem(f"{packed.stem}-plain")
    quantize("--allow-requantize", packed, plain, "F32", 1)
    return plain


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "NVFP4"])
@pytest.mark.parametrize("writer", ["llama-quantize", "any bytes"])
def test_files_decode_as_llama_cpp_decodes_them(
    kamerton, llama_cpp, small_model, runs_like, tmp_path, name, writer
):
    quantize = llama_cpp("llama-quantize")
    if writer == "llama-quantize":
        packed = tmp_path / "packed.gguf"
        quantize("--tensor-type", f"weight={name.lower()}", small_model("F16"), packed, "Q8_0", 1)
        runs_like(packed, expand(quantize, packed))
    else:
        packed = small_model(name)
        assert f" {name}, " in kamerton("inspect", packed).stdout
    assert kamerton("inspect", packed, "--tensors").stdout.split().count(name) >= 16
    kamerton("convert", packed, tmp_path / "ours.gguf", "F32")
    ours, theirs = read_gguf(tmp_path / "ours.gguf")[1], read_gguf(expand(quantize, packed))[1]
    assert ours.keys() == theirs.keys()
    for tensor in theirs.values():
        assert ours[tensor.name].data.tobytes() == tensor.data.tobytes(), tensor.name


def pack_ternary(name, weights):
    """Rows of blocks, by the published layouts: no program that writes the last two is at hand."""
    blocks = weights.reshape(-1, 128)
    scales = abs(blocks).mean(axis=1, keepdims=True).astype("<f2")
    codes = (np.clip(np.rint(blocks / scales), -1, 1) + 1).astype(int)
    scales = scales.view(np.uint8)
    pairs = codes.reshape(-1, 32, 4) @ 4 ** np.arange(4)

    def fractions(first, digits, count):
        run = codes[:, first : first + digits * count].reshape(-1, digits, count)
        return np.ceil(3.0 ** -np.arange(1, digits + 1) @ run * 256 - 1e-6)

    fields = {
        "Q2_0": [scales, pairs[:, :16], scales, pairs[:, 16:]],
        "PQ2_0": [scales, pairs],
        "PTQ1_0": [fractions(0, 5, 16), fractions(80, 5, 8), fractions(120, 4, 2), scales],
    }
    return np.hstack(fields[name]).astype(np.uint8)


def ternary_file(source, name, label=None):
    def pack(tensor):
        return {tensor.name: (NARROW[label or name], pack_ternary(name, tensor.data))}

    return repack_gguf(source, source.with_stem(f"{name}-as-{label}"), pack)


@pytest.mark.parametrize(
    ("name", "label"), [("PQ2_0", "PQ2_0"), ("PTQ1_0", "PTQ1_0"), ("PQ2_0", "Q2_0")]
)
def test_ternary_formats_run_as_the_same_weights_do_in_q2_0(
    llama_cpp, small_model, runs_like, name, label
):
    source = small_model("F16")
    plain = expand(llama_cpp("llama-quantize"), ternary_file(source, "Q2_0"))
    runs_like(ternary_file(source, name, label), plain)


def test_any_byte_of_ptq1_0_has_the_digits_that_it_has_in_tq1_0(recode):
    def blocks(size):
        same_bytes = np.arange(256, dtype=np.uint8).repeat(size).reshape(256, size)
        return np.hstack([same_bytes, np.ones((256, 1), "<f2").view(np.uint8)])

    digits = gguf.dequantize(blocks(52), TYPES.TQ1_0)[:, :160:32]
    expected = np.hstack([digits.repeat(16, 1), digits.repeat(8, 1), digits[:, :4].repeat(2, 1)])
    ours = recode("decode", "PTQ1_0", blocks(26)).view(np.float32)
    np.testing.assert_array_equal(ours, expected.ravel())


def with_scales(source, scales_of):
    """As llama.cpp's converter writes NVFP4, and the same weights as floats."""
    decoded = {}

    def pack(tensor):
        stem, values = tensor.name.removesuffix(".weight"), tensor.data
        decoded[tensor.name] = gguf.dequantize(values, tensor.tensor_type)
        # llama.cpp takes no scale for merged experts.
        if not stem.startswith("blk.") or stem.endswith("gate_up_exps"):
            return {}
        packed = values.copy()
        packed.reshape(-1, 36)[:, :4] += 88  # Near the top of E4M3's range.
        scales = scales_of(len(values) if values.ndim == 3 else 1).astype(np.float32)
        factors = scales.reshape(-1, *[1] * (values.ndim - 1))
        decoded[tensor.name] = gguf.dequantize(packed, tensor.tensor_type) * factors
        return {
            tensor.name: (tensor.tensor_type, packed),
            f"{stem}.scale": scales,
            f"{stem}.input_scale": scales * 7,
        }

    def unpack(tensors):
        for name, values in decoded.items():
            tensors[name] = values
            tensors.pop(name.replace(".weight", ".scale"), None)  # Gemma 4 has some of its own.

    scaled = repack_gguf(source, source.with_stem("scaled"), pack)
    return scaled, rewrite(source, source.with_stem("plain"), edit_tensors=unpack)


@pytest.mark.parametrize("family", ["qwen3", "qwen35moe", "gemma4"])
def test_nvfp4_takes_the_scale_of_each_matrix_and_expert(llama_cpp, small_model, runs_like, family):
    uniform = np.random.default_rng(5).uniform
    scaled, plain = with_scales(small_model("NVFP4", family), lambda n: uniform(2e-4, 8e-4, n))
    exact = runs_like(scaled, plain)
    theirs = score(llama_cpp("llama-perplexity"), "-m", scaled, *ONE_CHUNK, "-b", 64)
    assert abs(theirs.divergence_from(exact)) < 2e-3


def test_a_scale_that_cannot_be_applied_is_refused_by_name(kamerton, small_model, tmp_path):
    def run(path):
        return command_refusal(kamerton, "run", "-m", path, "-p", "a")

    source = small_model("NVFP4")
    assert ".scale is not finite" in run(with_scales(source, lambda n: np.full(n, np.nan))[0])

    def beside(scales):
        return lambda tensor: {"blk.0.ffn_up.scale": np.array(scales, np.float32)}

    two = repack_gguf(source, tmp_path / "two.gguf", beside([1, 2]))
    assert "blk.0.ffn_up.scale has the shape 2" in run(two)
    other = repack_gguf(small_model("Q8_0"), tmp_path / "other.gguf", beside([2]))
    assert "blk.0.ffn_up.scale" in run(other)

    scaled = repack_gguf(source, tmp_path / "one.gguf", beside([2]))
    arguments = ["convert", scaled, tmp_path / "out.gguf", "Q8_0"]
    assert "blk.0.ffn_up.scale" in command_refusal(kamerton, *arguments)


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
