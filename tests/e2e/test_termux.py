"""What a phone's owner meets, staged: Termux's prefix, Android's vendor folder, and runit."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
from conftest import ROOT, Program, unavailable

GREEDY = ["-p", "abc", "-n", 8, "--temp", 0, "--ignore-eos"]


@pytest.fixture
def termux(tmp_path, kamerton):
    """Runs a copy of scripts/run that finds only a prefix's programs, some of which are mocks."""
    prefix = tmp_path / "com.termux/files/usr"
    (prefix / "bin").mkdir(parents=True)
    for name in ["awk", "bash", "dirname", "grep", "ln", "mkdir", "nproc"]:
        (prefix / "bin" / name).symlink_to(shutil.which(name))
    clone = tmp_path / "home/kamerton"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    mocks = {
        "pkg": '[[ ! -e $PREFIX/offline ]] && printf "%s\\n" "${@:3}" >>"$PREFIX/installed"',
        "dpkg-query": 'grep -qsx -- "${*: -1}" "$PREFIX/installed" && echo installed',
        "apt-get": "exit 1",
        "cmake": f"""cd {shlex.quote(str(clone))} && mkdir -p build/bin && : >build/build.ninja
            ln -sf {shlex.quote(str(kamerton.path))} build/bin/kamerton""",
    }
    for name, body in mocks.items():
        mock = prefix / "bin" / name
        mock.write_text(f'#!{prefix}/bin/bash\necho "{name} $*" >>"$PREFIX/calls"\n{body}\n')
        mock.chmod(0o755)
    (prefix / "installed").write_text("openssl\n")

    def run(*arguments):
        (prefix / "calls").write_text("")
        environment = {"PREFIX": prefix, "PATH": prefix / "bin", "HOME": clone.parent}
        command = [prefix / "bin/bash", clone / "scripts/run", *map(str, arguments)]
        result = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
        calls = (prefix / "calls").read_text().splitlines()
        return result, [call.split() for call in calls if not call.startswith("dpkg-query")]

    run.prefix = prefix
    return run


def test_the_script_installs_with_pkg_once_then_builds_and_runs(termux, kamerton, tiny):
    result, (install, configure, build) = termux("run", "-m", tiny, *GREEDY)
    assert result.stdout == kamerton("run", "-m", tiny, *GREEDY).stdout, result.stderr
    assert install[:3] == ["pkg", "install", "-y"]
    assert {"clang", "cmake", "opencl-headers"} <= set(install[3:])
    assert "openssl" not in install and not any(name.endswith("-dev") for name in install)
    assert "--preset" in configure and "--build" in build

    result, calls = termux("--version")
    assert result.returncode == 0 and [call[:2] for call in calls] == [["cmake", "--build"]]


def test_the_script_says_what_to_do_when_pkg_fails(termux):
    (termux.prefix / "offline").touch()
    result, calls = termux("--version")
    assert result.returncode == 1 and "run: pkg upgrade && pkg install boost" in result.stderr
    assert [call[0] for call in calls] == ["pkg"]


@pytest.fixture
def phone(opencl, build_dir, tmp_path, monkeypatch):
    """A root folder with a driver in vendor/lib64, which needs a library beside it, and a loader
    whose only ICD file is broken."""
    loader = Path(os.environ["KAMERTON_OPENCL_LIBRARY"])
    monkeypatch.delenv("KAMERTON_OPENCL_LIBRARY")
    root = tmp_path.resolve()
    stand_ins = build_dir / "lib/stand-ins"
    for folder in ["system", "vendor/lib64", "usr/lib", "usr/vendors"]:
        (root / folder).mkdir(parents=True)
    shutil.copy(stand_ins / "libvendor_driver.so", root / "vendor/lib64/libOpenCL_adreno.so")
    shutil.copy(stand_ins / "libvendor_support.so", root / "vendor/lib64")
    # Under both its names, which keeps this machine's own loader and drivers out of the search.
    for name in ["libOpenCL.so.1", "libOpenCL.so"]:
        (root / "usr/lib" / name).symlink_to(loader)
    (root / "usr/lib/libclvk.so").write_text("not a library")
    (root / "usr/vendors/clvk.icd").write_text(f"{root}/usr/lib/libclvk.so\n")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "opencl:*")
    monkeypatch.setenv("ANDROID_ROOT", str(root / "system"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(root / "usr/lib"))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(root / "usr/vendors"))
    return root


@pytest.fixture
def linker(build_dir):
    return {"LD_PRELOAD": build_dir / "lib/stand-ins/libandroid_linker.so"}


def gpu_listing(kamerton, env=None):
    lines = kamerton("devices", env=env).stdout.splitlines()
    [line] = [line for line in lines if line.startswith(("OpenCL0", "The opencl module"))]
    return line


def test_doctor_shows_each_attempt_even_for_a_gpu_that_fails(phone, linker, kamerton):
    env = linker | {"KAMERTON_TEST_BUSY": 1}
    report = json.loads(kamerton("doctor", "--json", env=env, check=False).stdout)
    [gpu] = [device for device in report["devices"] if device["name"] == "OpenCL0"]
    assert "failed to open a device" in gpu["failure"] and gpu["description"] == "Staged GPU"
    driver = phone / "vendor/lib64/libOpenCL_adreno.so"
    assert gpu["facts"]["library"] == str(driver)
    attempts = [value for name, value in gpu["facts"].items() if name.startswith("attempt")]
    assert attempts[0] == "libOpenCL.so.1: it finds no driver"
    assert attempts[2].startswith(f"{driver}: libvendor_support.so: cannot open")
    assert attempts[4].startswith(f"{phone}/system/vendor/lib64/libOpenCL_adreno.so: cannot open")
    assert attempts[6:] == ["libOpenCL_adreno.so in the sphal namespace: it finds a GPU"]


def test_ngl_finds_the_gpu_unasked(phone, linker, kamerton, tiny):
    result = kamerton("run", "-m", tiny, *GREEDY, "-ngl", 99, env=linker)
    assert "OpenCL0" in result.stderr
    assert result.stdout == kamerton("run", "-m", tiny, *GREEDY, "-dev", "reference").stdout


def test_a_vendor_path_serves_where_the_linker_allows_it_and_beats_clvk(phone, kamerton, tiny):
    shutil.move(phone / "vendor/lib64/libvendor_support.so", phone / "usr/lib")
    driver = phone / "vendor/lib64/libOpenCL_adreno.so"
    shutil.copy(driver, phone / "usr/lib/libclvk.so")
    log = kamerton("inspect", "-m", tiny, "-ngl", 99, "-v").stderr
    assert "libOpenCL.so.1: it finds only clvk" in log and f"{driver}: it finds a GPU" in log

    driver.unlink()
    assert "Staged GPU" in gpu_listing(kamerton)


def test_every_failed_attempt_is_explained(phone, linker, kamerton):
    assert "sphal namespace: the linker offers no namespaces" in gpu_listing(kamerton)
    (phone / "vendor/lib64/libOpenCL_adreno.so").write_text("damaged")
    reason = gpu_listing(kamerton, linker)
    assert "libOpenCL.so.1: it finds no driver" in reason and "file too short" in reason
    assert reason.endswith("name the driver's library in KAMERTON_OPENCL_LIBRARY")


def test_nvidias_driver_is_found_without_an_icd_file(phone, kamerton):
    shutil.move(phone / "vendor/lib64/libvendor_support.so", phone / "usr/lib")
    shutil.move(phone / "vendor/lib64/libOpenCL_adreno.so", phone / "usr/lib/libnvidia-opencl.so.1")
    # The last is the loader's folder of ICD files when OCL_ICD_VENDORS is not set.
    env = {"ANDROID_ROOT": "", "OCL_ICD_VENDORS": "", "OPENCL_VENDOR_PATH": phone / "usr/vendors"}
    assert "Staged GPU" in gpu_listing(kamerton, env)


def test_runit_starts_the_server_warm_and_again_after_a_crash(kamerton, tiny, tmp_path):
    if not shutil.which("runsv"):
        unavailable("runit is not installed")
    service = shutil.copytree(ROOT / "packaging/runit/kamerton", tmp_path / "kamerton")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    settings = {"KAMERTON": kamerton.path, "LLAMA_ARG_MODEL": tiny, "LLAMA_ARG_PORT": port}
    settings["LLAMA_ARG_CTX_SIZE"] = 256
    with (service / "conf").open("a") as conf:
        conf.writelines(f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items())
    system = "a b c " * 8
    (service / "warm-prompt").write_text(system)
    (service / "down").touch()

    def cached_tokens(question):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps({"messages": messages, "max_tokens": 1}).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def sv(command, check=True):
        return Program(Path(shutil.which("sv")))("-w", 60, command, service, check=check)

    supervisor = subprocess.Popen(["runsv", service], env=os.environ | {"XDG_CACHE_HOME": tmp_path})
    try:
        while sv("status", check=False).returncode != 0:
            assert supervisor.poll() is None
        sv("start")
        assert cached_tokens("first") >= 24
        first = (service / "supervise/pid").read_text()
        sv("kill")
        while (service / "supervise/pid").read_text() == first:
            assert supervisor.poll() is None
        sv("check")
        assert cached_tokens("second") >= 24
    finally:
        sv("force-shutdown", check=False)
        supervisor.wait(60)
    assert (service / "log/main/current").read_text().count("of warm-prompt are cached") == 2
