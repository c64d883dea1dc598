"""The OpenCL back end as a user meets it. `.ci/opencl` runs the conformance suite on it."""

import pytest
from commands_support import refusal
from scores_support import score

GREEDY = ["-p", "abc", "-n", 8, "--temp", 0, "--ignore-eos"]


def test_a_real_model_has_the_cpus_perplexity(opencl, kamerton, smollm2):
    common = ["perplexity", "-m", smollm2("F16"), "-c", 256, "--chunks", 1, "-dev"]
    ours, cpus = score(kamerton, *common, "OpenCL0"), score(kamerton, *common, "CPU")

    print(f"perplexity {ours.perplexity} against {cpus.perplexity}")
    assert ours.perplexity == pytest.approx(cpus.perplexity, rel=0.005)
    assert ours.divergence_from(cpus) < 0.002


def test_a_quantised_model_split_with_the_cpu_names_paris(opencl, kamerton, smollm2):
    question = ["-p", "What is the capital of France?", "-n", 12, "--temp", 0]
    result = kamerton("run", "-m", smollm2("Q4_K_M"), *question, "-dev", "OpenCL0", "-ngl", 20)
    assert "Paris" in result.stdout
    assert "OpenCL0" in result.stderr and "CPU" in result.stderr


def test_programs_are_compiled_once_and_again_if_damaged(opencl, kamerton, tiny, tmp_path):
    def compiles():
        env = {"XDG_CACHE_HOME": tmp_path}
        result = kamerton("run", "-m", tiny, *GREEDY, "-dev", "opencl0", "-v", env=env)
        assert result.stdout == expected
        return result.stderr.count("compiling ")

    expected = kamerton("run", "-m", tiny, *GREEDY, "-dev", "reference").stdout
    first = compiles()
    emptied, cut, *_ = stored = list((tmp_path / "kamerton" / "opencl").iterdir())
    assert len(stored) == first
    assert compiles() == 0
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-100])
    assert compiles() == 2
    assert compiles() == 0


def test_the_driver_is_opened_only_on_request(opencl, kamerton, tiny):
    def opens_module(*flags):
        result = kamerton("run", "-m", tiny, *GREEDY, *flags, env={"LD_DEBUG": "files"})
        return "libkamerton-opencl" in result.stderr

    assert not opens_module()
    assert opens_module("-dev", "OpenCL0")
    assert "opencl.vector_kernel = " in kamerton("devices").stdout


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("KAMERTON_OPENCL_LIBRARY", "libabsent.so", "libabsent.so: cannot open shared object"),
        ("KAMERTON_OPENCL_LIBRARY", "libm.so.6", "libm.so.6: it lacks clBuildProgram"),
        ("OCL_ICD_VENDORS", "libabsent.so", "it finds no driver"),
    ],
)
def test_a_missing_driver_is_explained(opencl, kamerton, tiny, variable, value, reason):
    env = {variable: value}
    error = refusal(kamerton, "run", "-m", tiny, *GREEDY, "-dev", "OpenCL0", env=env)
    assert reason in error and "install ocl-icd-libopencl1" in error
    assert reason in kamerton("devices", env=env).stdout
