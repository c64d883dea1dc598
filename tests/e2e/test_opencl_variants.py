"""A variant that a driver cannot build, or builds wrongly, gives way to the portable kernel.

PoCL adds the flags of POCL_EXTRA_BUILD_FLAGS to every build, which stands in for such a driver.
"""

import pytest

GREEDY = ["-p", "abc", "-n", 8, "--temp", 0, "--ignore-eos"]
SUBGROUPS = ["-dev", "OpenCL0", "--set", "opencl.vector_kernel=subgroups"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", None),
        ("-Dmatvec_subgroups=0", "cannot compile"),
        # Gives all lanes of a subgroup one number. PoCL puts _cl_ before its built-ins' names.
        ("-D_cl_get_sub_group_local_id=_cl_get_sub_group_id", "where the answer is"),
    ],
    ids=["sound", "unbuildable", "wrong"],
)
def test_the_reply_is_right_whatever_the_variant_does(
    opencl, kamerton, tiny, tmp_path, flags, reason
):
    env = {"XDG_CACHE_HOME": tmp_path, "POCL_EXTRA_BUILD_FLAGS": flags}
    result = kamerton("run", "-m", tiny, *GREEDY, *SUBGROUPS, env=env)

    assert result.stdout == kamerton("run", "-m", tiny, *GREEDY, "-dev", "reference").stdout
    warnings = [line for line in result.stderr.splitlines() if "falls back to the portable" in line]
    assert bool(warnings) == bool(reason)
    assert all("the subgroups kernel" in line and reason in line for line in warnings)
    assert "another -dev" not in result.stderr
