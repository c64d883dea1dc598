"""The OpenCL back end as a user meets it. `.ci/opencl` runs the conformance suite on it."""

import json

import pytest
from commands_support import refusal
from gpu_support import (
    GREEDY,
    assert_compiles_once_and_again_if_damaged,
    assert_has_the_cpus_perplexity,
)


def test_a_real_model_has_the_cpus_perplexity(opencl, kamerton, smollm2):
    assert_has_the_cpus_perplexity(kamerton, smollm2("F16"), "OpenCL0")


def test_a_quantised_model_split_with_the_cpu_names_paris(opencl, kamerton, smollm2):
    question = ["-p", "What is the capital of France?", "-n", 12, "--temp", 0]
    result = kamerton("run", "-m", smollm2("Q4_K_M"), *question, "-dev", "OpenCL0", "-ngl", 20)
    assert "Paris" in result.stdout
    assert "OpenCL0" in result.stderr and "CPU" in result.stderr


def test_programs_are_compiled_once_and_again_if_damaged(opencl, kamerton, tiny, tmp_path):
    assert_compiles_once_and_again_if_damaged(kamerton, tiny, "opencl0", tmp_path, "opencl")


def test_the_driver_is_opened_only_on_request(opencl, kamerton, tiny):
    def opens_module(*flags):
        result = kamerton("run", "-m", tiny, *GREEDY, *flags, env={"LD_DEBUG": "files"})
        return "libkamerton-opencl" in result.stderr

    assert not opens_module()
    assert opens_module("-dev", "OpenCL0")
    assert "opencl.vector_kernel = " in kamerton("devices").stdout


@pytest.fixture
def only_a_cpu_runtime(opencl, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "opencl:cpu")


def test_doctor_checks_a_runtime_for_the_cpu_only_by_name(only_a_cpu_runtime, kamerton):
    report = json.loads(kamerton("doctor", "--json").stdout)
    assert [device["name"] for device in report["devices"]] == ["CPU"]
    assert report["unchecked_devices"] == ["OpenCL0"]
    assert "is used only with -dev OpenCL0" in kamerton("doctor").stdout

    # Its first kernel fails to compile, which spares the test the minutes that the rest take.
    env = {"POCL_EXTRA_BUILD_FLAGS": "-Dget_global_id=("}
    named = kamerton("doctor", "--json", "-dev", "opencl0", env=env, check=False)
    [device] = json.loads(named.stdout)["devices"]
    assert device["name"] == "OpenCL0" and "cannot compile" in device["failure"]


def test_the_conformance_suite_takes_it_only_by_name(only_a_cpu_runtime, built):
    def variants(**env):
        env["KAMERTON_TEST_DEFAULTS_ONLY"] = 1
        return built("conformance_test")("--gtest_filter=Unfold.whole_rows", env=env).stdout

    assert "1 variants: CPU\n" in variants()
    assert "1 variants: OpenCL0\n" in variants(KAMERTON_TEST_DEVICE="OpenCL0")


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
