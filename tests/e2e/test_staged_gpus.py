"""An Adreno or an Arc gets its own kernels at the first start, with no flag or profile.

The drivers are stand-ins over PoCL, which has no halves. So for prompts it shows only which
kernel is tried, and that it gives way. `.ci/opencl` runs those kernels.
"""

import re

import pytest
from commands_support import refusal
from conftest import unavailable

PROMPT = ["-p", "a prompt that is long enough for the tiled product", "--no-warmup"]
GREEDY = [*PROMPT, "-n", 4, "--temp", 0, "--ignore-eos"]


@pytest.fixture
def stand_ins(opencl, build_dir, monkeypatch):
    folder = build_dir / "lib/stand-ins"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("KAMERTON_OPENCL_LIBRARY", str(folder / "libvendor_driver.so"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    return folder


@pytest.fixture
def both_ways(stand_ins, monkeypatch):
    if not (stand_ins / "liblevel_zero_driver.so").exists():
        unavailable("the Level Zero launcher is not built; install libze-dev and spirv-tools")
    monkeypatch.setenv("ZE_ENABLE_ALT_DRIVERS", str(stand_ins / "liblevel_zero_driver.so"))


@pytest.fixture(scope="module")
def quantized(kamerton, tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("staged") / "model.gguf"
    kamerton("convert", tiny, path, "Q8_0")
    return path


def defaults_of(kamerton, device, gpu):
    listing = kamerton("devices", env={"KAMERTON_TEST_GPU": gpu}).stdout
    return re.findall(r"opencl\.\w+_kernel = (\w+)", listing.split(f"\n{device}: ")[1])[:2]


@pytest.mark.parametrize(
    ("device", "gpu", "kernels"),
    [
        ("OpenCL0", "", ["portable", "floats"]),
        ("OpenCL0", "adreno", ["images", "images"]),
        ("OpenCL0", "b60", ["block_reads", "xmx16"]),
        ("LevelZero0", "iris", ["block_reads", "bytes"]),
        ("LevelZero0", "a770", ["block_reads", "xmx8"]),
        ("LevelZero0", "b60", ["block_reads", "xmx16"]),
    ],
)
def test_each_gpu_has_its_own_defaults(both_ways, kamerton, device, gpu, kernels):
    assert defaults_of(kamerton, device, gpu) == kernels


def test_an_adreno_starts_with_its_kernels_in_groups_that_fit(stand_ins, kamerton, quantized):
    env = {"KAMERTON_TEST_GPU": "adreno", "ONEAPI_DEVICE_SELECTOR": "opencl:gpu"}
    result = kamerton("run", "-m", quantized, *GREEDY, "-ngl", 99, "-v", env=env)

    assert result.stdout == kamerton("run", "-m", quantized, *GREEDY, "-dev", "reference").stdout
    assert "has room for at most 192 lanes of matvec_subgroups" in result.stderr
    assert "compiling matmul_images.cl" in result.stderr
    assert "compiling matvec.cl" not in result.stderr


def test_a_card_that_is_reached_in_two_ways_is_used_once(both_ways, kamerton, tiny):
    env = {"KAMERTON_TEST_GPU": "b60"}
    listing = kamerton("devices", env=env).stdout
    assert re.findall(r"(\w+): .*the same card as (\w+)", listing) == [("OpenCL0", "LevelZero0")]
    error = refusal(kamerton, "run", "-m", tiny, *GREEDY, "-dev", "OpenCL0,LevelZero0", env=env)
    assert "OpenCL0 and LevelZero0, which are the same card" in error
