"""The C API, and what `cmake --install` and CPack make of a build."""

import re
import shutil

import pytest
from conftest import Program, tool
from seeing_support import picture, seeing  # noqa: F401


def run_suite(built, suite, **paths):
    env = {f"KAMERTON_TEST_{name.upper()}": path for name, path in paths.items()}
    result = built("api_driver")(f"--gtest_filter={suite}.*", env=env, check=False)
    assert result.returncode == 0, result.stdout
    assert re.search(r"PASSED  \] [1-9]", result.stdout)


def test_text(built, scripted):
    run_suite(built, "Text", model=scripted)


def test_images(built, seeing, tmp_path):  # noqa: F811
    (tmp_path / "red.png").write_bytes(picture("red"))
    run_suite(built, "Images", model=seeing[0], projector=seeing[1], image=tmp_path / "red.png")


def test_embeddings(built, kamerton, minilm_dir, tmp_path):
    kamerton("convert", minilm_dir, tmp_path / "minilm.gguf", "F16")
    run_suite(built, "Embedding", model=tmp_path / "minilm.gguf")


def test_reranking(built, ms_marco):
    run_suite(built, "Reranking", model=ms_marco)


def test_speech(built, whisper_tiny, jfk):
    run_suite(built, "Speech", model=whisper_tiny, recording=jfk)


@pytest.fixture(scope="module")
def installed(build_dir, tmp_path_factory):
    """A prefix that has been moved since it was installed."""
    folder = tmp_path_factory.mktemp("installed")
    tool("cmake")("--install", build_dir, "--prefix", folder / "first")
    assert not (folder / "first" / "bin" / "llama-cli").exists()
    tool("cmake")("--install", build_dir, "--prefix", folder / "first", "--component", "names")
    yield (folder / "first").rename(folder / "moved")
    shutil.rmtree(folder)


def test_installed_programs_find_their_modules(installed, opencl):
    assert "OpenCL0" in Program(installed / "bin" / "llama-cli")("--list-devices").stdout


def test_installed_files_lie_where_man_shells_and_systemd_look(installed):
    for path in [
        "share/man/man1/kamerton.1",
        "share/bash-completion/completions/kamerton",
        "share/zsh/site-functions/_kamerton",
        "share/fish/vendor_completions.d/kamerton.fish",
        "lib/systemd/system/kamerton.service",
    ]:
        assert "kamerton" in (installed / path).read_text()


def test_installed_library_exports_the_header_and_nothing_else(installed):
    header = (installed / "include" / "kamerton" / "kamerton.h").read_text()
    symbols = tool("nm")("--dynamic", "--defined-only", installed / "lib" / "libkamerton.so").stdout
    exported = {line.split()[-1] for line in symbols.splitlines()}
    assert exported == set(re.findall(r" (kamerton_\w+)\(", header))


def test_installed_example_builds_both_ways(installed, scripted, tmp_path):
    source = installed / "share" / "doc" / "kamerton" / "examples" / "ask"
    tool("cmake")("-S", source, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={installed}")
    tool("cmake")("--build", tmp_path)
    assert Program(tmp_path / "ask")(scripted, "Hi").stdout == "a" * 200 + "\n"

    env = {"PKG_CONFIG_PATH": installed / "lib" / "pkgconfig", "LD_LIBRARY_PATH": installed / "lib"}
    flags = tool("pkg-config")("--cflags", "--libs", "kamerton", env=env).stdout.split()
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    tool("cc")(*strict, source / "ask.c", *flags, "-o", tmp_path / "plain")
    assert "absent.gguf" in Program(tmp_path / "plain").error("absent.gguf", "Hi", env=env)


def test_installed_library_finds_its_modules(built, installed, scripted, opencl):
    # Asking for a device opens its module, which the loader logs.
    env = {"LD_PRELOAD": installed / "lib" / "libkamerton.so", "LD_DEBUG": "files"}
    env |= {"KAMERTON_TEST_MODEL": scripted, "KAMERTON_TEST_DEVICE": "OpenCL99"}
    log = built("api_driver").error("--gtest_filter=Text.Tokenize*", env=env)
    assert f"{installed}/lib/kamerton/libkamerton-opencl.so" in log


def test_installed_modules_find_their_libraries(installed):
    for binary in [installed / "bin" / "kamerton", *(installed / "lib").rglob("*.so")]:
        assert "=> not found" not in tool("ldd")(binary).stdout, binary


def test_installed_debian_packages_answer(build_dir, scripted, tmp_path):
    dpkg_deb = tool("dpkg-deb")
    tool("cpack")("--config", build_dir / "CPackConfig.cmake", "-B", tmp_path)
    (main,), (names,) = tmp_path.glob("kamerton_*.deb"), tmp_path.glob("kamerton-names_*.deb")
    needs = dpkg_deb("--field", main, "Depends").stdout
    assert "libavformat" in needs and not re.search("cuda|nvidia|opencl|libze", needs)
    for package in [main, names]:
        dpkg_deb("--extract", package, tmp_path / "root")
    llama_cli = Program(tmp_path / "root" / "usr" / "bin" / "llama-cli")
    assert "aaaa" in llama_cli("-m", scripted, "-p", "Hi", "-n", 4, "-st").stdout
