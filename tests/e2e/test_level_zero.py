"""Level Zero, and the choice of a GPU, as a user meets them. Both ways to the GPU are stand-ins
that run on the CPU, so any of them may win a race. `.ci/opencl` runs the conformance suite."""

import json

import pytest
from commands_support import refusal, run_script
from conftest import unavailable
from server_support import Server

GREEDY = ["-p", "abc", "-n", 8, "--temp", 0, "--ignore-eos"]


@pytest.fixture(autouse=True)
def no_cuda(monkeypatch):
    """A real card would be chosen before any of these."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def arc(opencl, build_dir, monkeypatch):
    """Gives the programs that a test runs one GPU, as both OpenCL0 and LevelZero0."""
    stand_ins = build_dir / "lib/stand-ins"
    if not (stand_ins / "liblevel_zero_driver.so").exists():
        unavailable("the Level Zero launcher is not built; install libze-dev and spirv-tools")
    monkeypatch.setenv("ZE_ENABLE_ALT_DRIVERS", str(stand_ins / "liblevel_zero_driver.so"))
    monkeypatch.setenv("ZE_ENABLE_VALIDATION_LAYER", "1")
    monkeypatch.setenv("ZE_ENABLE_PARAMETER_VALIDATION", "1")
    monkeypatch.setenv("KAMERTON_OPENCL_LIBRARY", str(stand_ins / "libvendor_driver.so"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_ins))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Just large enough to be raced."""
    path = tmp_path_factory.mktemp("race") / "model.gguf"
    arguments = ["qwen2.5-1.5b", "Q8_0", path, "--layers", "2", "--vocab", "512"]
    run_script("scripts/synth_gguf.py", *arguments)
    yield path
    path.unlink()


def test_a_model_answers_as_the_reference_does_and_compiles_once(arc, kamerton, tiny):
    expected = kamerton("run", "-m", tiny, *GREEDY, "-dev", "reference").stdout
    # Debian 12's validation layer is older than in-order lists, and would refuse their flag.
    for env in [{}, {"KAMERTON_TEST_IN_ORDER": 1, "ZE_ENABLE_PARAMETER_VALIDATION": 0}]:
        result = kamerton("run", "-m", tiny, *GREEDY, "-dev", "LevelZero0", "-v", env=env)
        assert result.stdout == expected
    assert "compiling" not in result.stderr


@pytest.mark.parametrize(
    ("selector", "left"),
    [
        ("", ["LevelZero0", "OpenCL0"]),
        ("level_zero:gpu", ["LevelZero0"]),
        ("opencl:gpu", ["OpenCL0"]),
        ("*:gpu;!level_zero:0", ["OpenCL0"]),
        ("*:cpu", []),
    ],
)
def test_the_selector_hides_devices(arc, kamerton, tiny, selector, left):
    env = {"ONEAPI_DEVICE_SELECTOR": selector}
    listing = kamerton("devices", env=env).stdout
    assert [name for name in ["LevelZero0", "OpenCL0"] if f"\n{name}: " in listing] == left
    assert listing.count(f"ONEAPI_DEVICE_SELECTOR is '{selector}'") == 2 - len(left)
    plan = kamerton("inspect", "-m", tiny, "-ngl", 99, env=env).stdout
    assert [name for name in ["LevelZero0", "OpenCL0"] if name in plan] == left[:1]


def test_a_bad_selector_is_refused(arc, kamerton, tiny):
    env = {"ONEAPI_DEVICE_SELECTOR": "levelzero:gpu"}
    assert "'levelzero:gpu' is not an API" in refusal(
        kamerton, "run", "-m", tiny, *GREEDY, "-ngl", 99, env=env
    )


def test_a_missing_gpu_is_explained(arc, kamerton, tiny):
    env = {"KAMERTON_TEST_OPENCL": "libabsent.so"}
    error = refusal(kamerton, "run", "-m", tiny, *GREEDY, "-dev", "LevelZero0", env=env)
    assert "finds no GPU" in error and "install libze1" in error


def test_bench_compares_each_test_with_the_first_device(arc, kamerton, tiny):
    flags = ["bench", "-m", tiny, "-dev", "OpenCL0,LevelZero0", "-p", 4, "-n", 2, "-r", 2]
    rows = json.loads(kamerton(*flags, "-o", "json").stdout)
    assert [row["devices"] for row in rows] == ["OpenCL0"] * 2 + ["LevelZero0"] * 2
    for row, first in zip(rows, rows[:2] * 2, strict=True):
        gain = 100 * (row["avg_ts"] / first["avg_ts"] - 1)
        assert row["percent_over_first_device"] == pytest.approx(gain, abs=0.001)

    head, _, *lines = kamerton(*flags).stdout.splitlines()
    titles = [title.strip() for title in head.split("|")]
    table = [dict(zip(titles, line.split("|"), strict=True)) for line in lines]
    rates = [float(row["t/s"].split("±")[0]) for row in table]
    gain = float(table[3]["vs first"].strip(" %"))
    assert gain == pytest.approx(100 * (rates[3] / rates[1] - 1), abs=0.1, rel=0.01)
    assert "vs first" not in kamerton("bench", "-m", tiny, "-p", 4, "-n", 0).stdout


def test_the_first_start_races_every_way_and_later_ones_open_only_the_winner(arc, kamerton, model):
    def start(**more):
        env = {"KAMERTON_NO_TUNE": "", "LD_DEBUG": "files"} | more
        result = kamerton("bench", "-m", model, "-p", 0, "-n", 1, "-r", 1, "-o", "jsonl", env=env)
        return result.stderr, json.loads(result.stdout)["devices"]

    log, winner = start()
    [speeds] = [line for line in log.splitlines() if "raced the devices: " in line]
    assert all(name in speeds for name in ["CPU", "LevelZero0", "OpenCL0", f"{winner} 1.00x"])
    log, again = start()
    assert again == winner and "racing" not in log
    for module, device in [("opencl", "OpenCL0"), ("levelzero", "LevelZero0")]:
        assert (f"libkamerton-{module}" in log) == (winner == device)

    log, _ = start(ONEAPI_DEVICE_SELECTOR="*:cpu")
    assert "libkamerton-opencl" in log and "racing" not in log


def test_a_later_model_reaches_a_card_as_a_named_one_did(arc, kamerton, tiny, tmp_path):
    """Level Zero is listed first, and so would be taken."""
    presets = tmp_path / "presets.ini"
    presets.write_text(f"[a]\nmodel = {tiny}\ndevice = OpenCL0\n[b]\nmodel = {tiny}\nngl = 99\n")
    env = {"KAMERTON_TEST_GPU": "b60"}
    with Server(kamerton, "--models-preset", presets, "-c", 64, env=env) as server:
        server.json("/tokenize", {"model": "a", "content": "a"})
        server.json("/tokenize", {"model": "b", "content": "a"})
        later = server.log.split("loading b")[1]
    assert "OpenCL0" in later and "LevelZero0" not in later


def test_a_gpu_that_fails_leaves_the_model_to_the_cpu(arc, kamerton, model):
    env = {"KAMERTON_NO_TUNE": "", "KAMERTON_TEST_BUSY": 1, "ONEAPI_DEVICE_SELECTOR": "opencl:gpu"}
    flags = ["bench", "-m", model, "-p", 0, "-n", 1, "-r", 1, "-o", "jsonl"]
    result = kamerton(*flags, env=env)
    assert json.loads(result.stdout)["devices"] == "CPU"
    assert "dropped OpenCL0: OpenCL failed to open a device" in result.stderr
    assert "no GPU beat the CPU" in kamerton(*flags, env=env).stderr


def test_a_runtime_for_the_cpu_is_never_taken_unasked(opencl, kamerton, model):
    flags = ["bench", "-m", model, "-p", 0, "-n", 1, "-r", 1, "-o", "jsonl"]
    result = kamerton(*flags, "-ngl", 99, env={"ONEAPI_DEVICE_SELECTOR": "opencl:*"})
    assert json.loads(result.stdout)["devices"] == "CPU" and "none is usable" in result.stderr


def test_a_machine_without_a_gpu_opens_no_driver(opencl, kamerton, build_dir, model):
    def opened(**env):
        env |= {
            "LD_DEBUG": "files",
            "LD_PRELOAD": build_dir / "lib/stand-ins/libno_device_nodes.so",
        }
        log = kamerton("inspect", "-m", model, env=env).stderr
        return [module for module in ["opencl", "levelzero"] if f"libkamerton-{module}" in log]

    assert "opencl" in opened()  # The fixture names a driver, which is a sign of a GPU.
    assert not opened(KAMERTON_OPENCL_LIBRARY="")
