"""The kernels for throttled cards hold none of the instructions that they are meant to avoid.

Every kernel's PTX is searched. NVIDIA's assembler and disassembler then show the machine code of a
few for sm_75, or of all with KAMERTON_TEST_ALL_KERNELS=1.
"""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from conftest import unavailable

SAMPLES = r"route_kernelILi1E|finish_rows|multiply_vector_kernel.*Q4_0.*LoadsE0|scan_kernel"
SAMPLES += r"|multiply_int8_kernel.*ConfigILi2ELi1ELi1ELi1E.*Q4_0"

# For each replacement, what must be gone from the PTX, and from the machine code.
AVOIDED = {
    "no_fma": (
        r"\b(?:(?:fma|mad)\.\S*|(?:mul|add|sub)(?:\.ftz)?\.|(?:div|rcp|sqrt)\.r\S*)f32\b",
        r"\bFFMA\b",
    ),
    "dp2a": (r"\bdp4a\.", r"\bIDP\.4A"),
    "multiply_add": (r"\bdp[24]a\.", r"\bIDP\."),
    "no_int8_mma": (r"\bmma\.sync\S*\.s32\b", r"\bIMMA\."),
    "no_f16_mma": (r"\bmma\.sync\S*\.f32\b", r"\bHMMA\."),
}


@pytest.fixture(scope="module")
def kernels(build_dir, built, tmp_path_factory):
    """`kernels("no_fma")` is the paths of all the kernels' PTX."""
    if not (build_dir / "lib/kamerton/libkamerton-cuda.so").exists():
        unavailable("this build has no CUDA module")
    folder = tmp_path_factory.mktemp("ptx")

    def write(*flags):
        built("ptx_driver")(folder, *flags)
        return sorted(folder.glob("*.ptx"))

    yield write
    shutil.rmtree(folder)


def machine_code(paths):
    assembler = shutil.which("ptxas") or unavailable("ptxas is not on the PATH")
    disassembler = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm"))
    listings = []
    for path in paths:
        entry = re.search(r"\.entry (\w+)", path.read_text())[1]
        if os.environ.get("KAMERTON_TEST_ALL_KERNELS") or re.search(SAMPLES, entry):
            binary = path.with_suffix(".cubin")
            subprocess.run([assembler, "-arch=sm_75", path, "-o", binary], check=True)
            listings.append(subprocess.check_output([disassembler, "-c", binary], text=True))
    return "\n".join(listings)


def test_the_usual_kernels_hold_them_all(kernels):
    paths = kernels()
    text, code = "".join(path.read_text() for path in paths), machine_code(paths)
    for in_ptx, in_code in AVOIDED.values():
        assert re.search(in_ptx, text) and re.search(in_code, code)


@pytest.mark.parametrize(
    "flags", [("no_fma", "dp2a", "no_int8_mma", "no_f16_mma"), ("no_fma", "multiply_add")]
)
def test_replaced_instructions_are_gone(kernels, flags):
    paths = kernels(*flags)
    text, code = "".join(path.read_text() for path in paths), machine_code(paths)
    for flag in flags:
        in_ptx, in_code = AVOIDED[flag]
        assert not set(re.findall(in_ptx, text))
        assert not set(re.findall(in_code, code))
