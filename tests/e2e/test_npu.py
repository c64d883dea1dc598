"""The NPU module as it ships, over the double of XRT in tests/backends/xdna/double."""

import functools
import itertools
import json
import os
import re
import struct

import pytest
from commands_support import refusal
from conftest import Program, unavailable
from formats_support import TEXT, edit_json
from scores_support import score

ALL = ["-dev", "CPU", "--xdna-offload-layers", "all"]
# The tiny model's prompt goes to the NPU in three steps, and its reply does not.
GREEDY = ["-p", TEXT[:250], "-ub", 64, "-n", 12, "--temp", 0, "--ignore-eos"]
GREEDY += ["--xdna-min-tokens", 2]
# Each pair takes ten seconds, and a format is decoded in the same way for either design.
PAIRS = [("Q8_0", "bf16"), ("F16", "i8"), ("Q6_K", "bf16"), ("Q4_K_M", "bf16"), ("Q4_K_M", "i8")]
if os.environ.get("KAMERTON_TEST_ALL_KERNELS") == "1":
    PAIRS = list(itertools.product(["Q8_0", "F16", "Q6_K", "Q4_K_M"], ["bf16", "i8"]))


@pytest.fixture
def xrt_double(build_dir, monkeypatch, tmp_path):
    """Puts the double in XRT's place. Call it for the runs, the syncs that overlapped one, and the
    most that were queued."""
    folder = build_dir / "lib" / "xrt-double"
    if not (folder / "libxrt_coreutil.so.2").exists():
        unavailable("the NPU module is not built; install XRT, or use scripts/test --preset ci")
    report = tmp_path / "report"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
    monkeypatch.setenv("XRT_DOUBLE_REPORT", str(report))
    return lambda: [int(count) for count in report.read_text().split()]


@pytest.fixture
def design(xrt_double, monkeypatch, tmp_path):
    """`design()` writes one for the double where Kamerton looks, and returns its manifest."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("KAMERTON_XDNA_DESIGN", raising=False)
    folder = tmp_path / "kamerton"
    folder.mkdir()

    def write(dtype="bf16", shape=(128, 32, 64), b_col_maj=1, kernel="MLIR_AIE", **changes):
        m, k, n = shape
        (folder / "final.xclbin").write_text(f"xclbin2 {kernel} {dtype} {m} {k} {n} {b_col_maj}")
        (folder / "insts.bin").write_bytes(struct.pack("<3I", *shape))
        keys = {"xclbin": "final.xclbin", "instructions": "insts.bin", "M": m, "K": k, "N": n}
        keys |= {"dtype_in": dtype, "dtype_out": "i32" if dtype == "i8" else "f32"}
        (folder / "xdna.json").write_text(json.dumps(keys | changes))
        return folder / "xdna.json"

    return write


def npu_line(result):
    """What a run says of the NPU, which must be one line."""
    [line] = [line for line in result.stderr.splitlines() if "xdna2" in line]
    return line


@pytest.fixture(scope="module")
def cpus_reply(kamerton, tiny):
    return kamerton("run", "-m", tiny, "-dev", "CPU", *GREEDY[:-2]).stdout


@pytest.fixture
def run(kamerton, tiny, cpus_reply):
    """Runs the tiny model, whose reply must be the CPU's."""

    def reply(*flags, fault="", **environment):
        environment["XRT_DOUBLE_FAULT"] = fault
        result = kamerton("run", "-m", tiny, *ALL, *GREEDY, *flags, env=environment)
        assert result.stdout == cpus_reply
        return result

    return reply


@pytest.fixture(scope="module")
def real_scores(kamerton, smollm2):
    """SmolLM2's scores, and the log. Those of the CPU are computed once."""

    # Most of a quantised file's gap is the CPU's own rounding, which its kernels decide.
    same_kernels = ["--set", "cpu.isa=avx2"] if "avx2" in kamerton("devices").stdout else []

    def compute(file_type, *flags):
        results = []

        def program(*arguments):
            results.append(kamerton(*arguments))
            return results[0]

        common = ["-m", smollm2(file_type), "-dev", "CPU", *same_kernels]
        return score(program, "perplexity", *common, *flags), results[0]

    return compute, functools.cache(lambda file_type: compute(file_type)[0])


@pytest.mark.parametrize(("file_type", "dtype"), PAIRS)
def test_perplexity_is_the_cpus(design, xrt_double, real_scores, file_type, dtype):
    design(dtype, (512, 512, 512))
    compute, on_cpu = real_scores
    ours, result = compute(file_type, "--xdna-offload-layers", 30)
    cpus = on_cpu(file_type)

    print(f"perplexity {ours.perplexity} against {cpus.perplexity}")
    print(f"divergence {ours.divergence_from(cpus):.5f}")
    assert "xdna2: offloaded 30 layers to NPU, for batches of 256 tokens" in npu_line(result)
    # A layer is 26 tiles, of which 4 come before the last layer drops rows.
    assert xrt_double()[0] >= len(ours.chunks) * (29 * 26 + 4)
    assert ours.perplexity == pytest.approx(cpus.perplexity, rel=0.01)


def test_llama_clis_flags_offload_the_first_layers(design, xrt_double, kamerton, smollm2, tmp_path):
    design("i8", (128, 192, 192))
    (tmp_path / "llama-cli").symlink_to(kamerton.path)
    question = "Answer in one word, and do not explain. " * 8 + "What is the capital of France?"
    flags = ["--xdna-offload-layers", 10, "--threads", 8, "-p", question, "--temp", 0, "-n", 12]
    result = Program(tmp_path / "llama-cli")("-m", smollm2("Q4_K_M"), "-dev", "CPU", *flags)
    assert "Paris" in result.stdout
    assert "xdna2: offloaded 10 layers to NPU, for batches of 64 tokens or more" in npu_line(result)

    # The four products of a layer have these tiles of columns and of rows.
    tiles = [(3, 5), (3, 3), (3, 16), (8, 3)]
    runs, overlapped_sends, overlapped_fetches, most_queued = xrt_double()
    assert runs == 1 + 10 * sum(columns * rows for columns, rows in tiles)
    # Only a product's first packing and its last sums have no run to hide behind.
    assert overlapped_sends == 10 * sum(columns - 1 for columns, _ in tiles)
    assert overlapped_fetches == 10 * sum(columns * rows - 1 for columns, rows in tiles)
    assert most_queued == 4


@pytest.mark.parametrize("dtype", ["bf16", "i8"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no_driver", "its driver may be missing (XRT: No such device"),
        ("busy", "the NPU is busy"),
        ("memory 0", "`ulimit -l` may be too low"),
        ("flip 0", "a wrong answer to a known product"),
        ("stale 0", "a wrong answer to a known product"),
        ("timeout 0", "timed out after 2000 ms"),
        ("error 0", "failed in a product, with state 5"),
    ],
)
def test_the_cpu_takes_over_at_the_start(design, run, dtype, fault, reason):
    design(dtype)
    line = npu_line(run(fault=fault))
    assert line.startswith("warning: xdna2: the CPU takes over: ") and reason in line


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("error", "failed in a product"),
        ("timeout", "timed out"),
        ("refusal", "refused a product (XRT: "),
        ("stale", "a wrong answer in a layer"),
    ],
)
def test_the_cpu_takes_over_in_mid_request(design, xrt_double, run, fault, reason):
    design()
    assert npu_line(run("--no-warmup")).startswith("info: xdna2: offloaded 2 layers to NPU")
    runs = xrt_double()[0]
    # The stride brings the fault to every kind of product, at its start, middle and end.
    for number in [*range(1, runs, runs // 12), runs - 1]:
        log = run("--no-warmup", fault=f"{fault} {number}").stderr
        [warning] = [line for line in log.splitlines() if line.startswith("warning: ")]
        assert "xdna2: the CPU takes over" in warning and reason in warning
        assert xrt_double()[0] <= number + 4  # Three more may be queued behind it.


def test_memory_limits_the_layers(design, kamerton, smollm2):
    def line(fault=""):
        flags = ["-m", smollm2("Q8_0"), *ALL, "-p", "The capital of France is", "-no-cnv", "-n", 2]
        flags += ["--temp", 0, "--xdna-min-tokens", 2]
        result = kamerton("run", *flags, env={"XRT_DOUBLE_FAULT": fault})
        assert "Paris" in result.stdout
        return npu_line(result)

    # A layer is 3,538,944 weights and 18,432 scales, which makes 6.82 MiB.
    manifest = design(shape=(128, 192, 192), memory_mib=21)
    assert re.search(r"offloaded 3 layers .* 20\.46 MiB of a 21\.00 MiB .*memory_mib", line())
    edit_json(manifest, memory_mib=1000)
    assert re.search(r"offloaded 2 layers .*ulimit -l", line("memory 16"))


def test_small_batches_stay_on_the_cpu(design, xrt_double, run):
    design()
    assert "offloaded 0 layers to NPU: no batch will" in npu_line(run("--xdna-min-tokens", 65))
    assert xrt_double()[0] == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"b_col_maj": 0}, "built with b_col_maj=1"),
        ({"kernel": "DPU"}, "has no kernel named MLIR_AIE"),
        ({"shape": (32, 32, 32)}, "final.xclbin cannot be read (XRT: "),
        (
            {"dtype_in": "i16"},
            '"dtype_in" is "i16" where "i8" or "bf16" is needed; docs/guide/devices.md',
        ),
        ({"dtype_out": "bf16"}, 'a design built for "f32"'),
        ({"K": 100}, '"K" is 100 where a multiple of 32'),
        ({"M": None}, '"M" is missing'),
        ({"timeout_ms": 0}, '"timeout_ms" is 0'),
        ({"memory": 1}, '"memory" is 1, but the only keys are'),
        ({"xclbin": "insts.bin"}, "insts.bin is not an xclbin"),
        ({"instructions": "absent.bin"}, "absent.bin"),
    ],
)
def test_a_bad_design_is_explained(design, run, changes, reason):
    design(**changes)
    assert reason in npu_line(run())


def test_instructions_may_be_text_and_the_manifest_elsewhere(design, run, tmp_path):
    manifest = design(instructions="insts.txt").rename(tmp_path / "kamerton" / "other.json")
    assert "there is no NPU design at" in npu_line(run())
    for content, expected in [
        (b"00000080\n00000020\n00000040\n", "offloaded 2 layers"),
        (b"00000080\n1234567890\n", "not a list of 32-bit instructions"),
        (b"\x80\0\0\0\x20", "not a list of 32-bit instructions"),
        (b"", "insts.txt"),
    ]:
        manifest.with_name("insts.txt").write_bytes(content)
        assert expected in npu_line(run(KAMERTON_XDNA_DESIGN=manifest))


def test_the_cpu_takes_over_without_the_module_or_xrt(design, run, tmp_path):
    design()
    assert "module is not installed" in npu_line(run(KAMERTON_MODULE_PATH=tmp_path))
    (tmp_path / "libxrt_coreutil.so.2").write_text("not a library")
    assert "libxrt_coreutil.so.2" in npu_line(run(LD_LIBRARY_PATH=tmp_path))


def test_nothing_opens_the_npu_unasked(design, kamerton, tiny):
    def opens_module(*arguments):
        return "libkamerton-xdna" in kamerton(*arguments, env={"LD_DEBUG": "files"}).stderr

    design()
    common = ["run", "-m", tiny, "-dev", "CPU", "-p", "the", "-n", 1]
    assert not opens_module(*common) and not opens_module("devices")
    assert not opens_module(*common, "--xdna-offload-layers", 0)
    assert opens_module(*common, "--xdna-offload-layers", 1)


def test_bad_flags_are_refused(kamerton, tiny):
    def error(*flags):
        return refusal(kamerton, "run", "-m", tiny, "-p", "the", *flags)

    assert "--xdna-offload-layers" in error("--xdna-offload-layers", "some")
    assert "--xdna-min-tokens" in error(*ALL, "--xdna-min-tokens", 0)
    assert "add --xdna-offload-layers" in error("--xdna-min-tokens", 8)
    assert "xdna.layers cannot be '1x'" in error("--set", "xdna.layers=1x")


def test_auto_keeps_what_the_race_finds(design, kamerton, smollm2, tmp_path):
    """Either side may win."""
    forced = ["-t", 2, "-ub", 256]
    for name, value in re.findall(r"(cpu\.\w+) = (\S+)", kamerton("devices").stdout):
        forced += ["--set", f"{name}={value}"]

    def start(*flags, layers="auto", fault=""):
        env = {"XDG_CACHE_HOME": tmp_path, "KAMERTON_NO_TUNE": "", "XRT_DOUBLE_FAULT": fault}
        common = ["-m", smollm2("Q8_0"), "-dev", "CPU", "-c", 256, "-p", "Hi", "-n", 1, *forced]
        return kamerton("run", *common, "--xdna-offload-layers", layers, *flags, env=env)

    def npu_races():
        profiles = [json.loads(path.read_text()) for path in tmp_path.glob("kamerton/tuning/*")]
        return [profile for profile in profiles if "xdna.prompts" in profile.get("speeds", {})]

    design(shape=(128, 192, 192))
    # Neither a forced number nor an NPU that is busy for now leaves a verdict on it.
    assert "offloaded 1 layers" in npu_line(start(layers=1))
    assert "busy" in npu_line(start(fault="busy")) and not npu_races()

    first, second = start(), start()
    [profile] = npu_races()
    layers = 30 if profile["picks"].get("xdna.prompts") == "on" else 0
    assert f"offloaded {layers} layers" in npu_line(first)
    assert "tuning CPU" in first.stderr and "tuning CPU" not in second.stderr
    assert f"offloaded {layers} layers" in npu_line(second)
    assert "no race has found" in npu_line(start("--no-tune"))
    assert "offloaded 30 layers" in npu_line(start("--no-tune", "--set", "xdna.prompts=on"))


def test_doctor_explains_each_part(design, kamerton, tmp_path):
    def examine(**environment):
        return json.loads(kamerton("doctor", "--json", env=environment).stdout)["npu"]

    absent = examine(KAMERTON_MODULE_PATH=tmp_path)
    assert list(absent)[:3] == ["driver", "device node", "locked memory"]
    assert "install libxrt-dev" in absent["XRT"] and "docs/guide/devices.md" in absent["design"]
    assert absent["known answer"] == "not tried"

    manifest = design("i8")
    assert "the NPU is busy" in examine(XRT_DOUBLE_FAULT="busy")["known answer"]
    text = kamerton("doctor").stdout
    assert re.search(r"XRT +2\.25\.0\n", text) and f"i8, 128x32x64, from {manifest}" in text
    assert re.search(r"known answer +right\n", text)


def test_the_manuals_design_gives_the_known_answer(design, kamerton):
    design("i8", (512, 2048, 2048))
    report = json.loads(kamerton("doctor", "--json", "-dev", "CPU").stdout)
    assert report["npu"]["known answer"] == "right"
