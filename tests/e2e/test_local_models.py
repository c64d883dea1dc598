"""`kamerton list`, `rm` and `cache`, and the forms that name a model."""

import json
import os

import pytest
from formats_support import write_checkpoint
from huggingface_hub import scan_cache_dir
from mock_hub import REPOSITORY
from stores_support import add_to_ollama, hub, link  # noqa: F401

pytestmark = pytest.mark.usefixtures("hub")


def listed(kamerton, *flags):
    rows = [line.split() for line in kamerton("list", *flags).stdout.splitlines()[1:]]
    return {row[0]: row[-1] for row in rows}


def test_every_source_is_listed(kamerton, hub, scripted, tmp_path):  # noqa: F811
    assert "kamerton pull" in kamerton("list").stderr
    data = scripted.read_bytes()
    hub.files = {"m-UD-Q4_K_XL.gguf": data}
    kamerton("pull", REPOSITORY)
    hub.publish(write_checkpoint(tmp_path / "weights"))
    kamerton("pull", f"{REPOSITORY}:F16")
    store = tmp_path / "ollama"
    add_to_ollama(store, "registry.ollama.ai/library/small/latest", model=data)
    add_to_ollama(store, "registry.ollama.ai/someone/tuned/1b", model=data, system=b"Be brief")
    add_to_ollama(store, "registry.ollama.ai/library/remote/cloud", params=b"{}")
    add_to_ollama(store, "registry.ollama.ai/library/damaged/1b").write_text("{")
    link(tmp_path / "home/.lmstudio/models/maker/thing", {"thing-q5_0.gguf": scripted})
    names = ["one.gguf", "two/w-Q8_0.gguf", "two/mmproj-F16.gguf", "notes.txt"]
    names += ["both/w-Q8_0.gguf", "both/w-Q4_0.gguf", "part-00001-of-00002.gguf"]
    names += ["split-00001-of-00002.gguf", "split-00002-of-00002.gguf"]
    folder = link(tmp_path / "own", dict.fromkeys(names, scripted))
    assert listed(kamerton, "--models-dir", folder) == {
        **dict.fromkeys(["one", "two", "both:Q4_0", "both:Q8_0", "split"], "models_dir"),
        f"{REPOSITORY}:Q4_K_XL": "cache",
        f"{REPOSITORY}:F16": "converted",
        "small:latest": "ollama",
        "someone/tuned:1b": "ollama",
        "maker/thing:Q5_0": "lm_studio",
    }
    assert kamerton("serve", "-cl").stdout == kamerton("list").stdout

    before = listed(kamerton, "--paths")
    assert "ollama rm small:latest" in kamerton.error("rm", f"{REPOSITORY}:F16", "small")
    assert "only reads it" in kamerton.error("rm", "maker/thing:Q5_0")
    assert "there is no model" in kamerton.error("rm", scripted)
    assert "several models" in kamerton.error("rm", REPOSITORY)
    assert "not a model's name" in kamerton.error("rm", "--all", "../..")
    assert listed(kamerton, "--paths") == before

    kernels = tmp_path / "cache/kamerton/vulkan"
    kernels.mkdir()
    (kernels / "0.bin").write_bytes(b"Compiled")
    shown = kamerton("cache").stdout
    assert f"{kernels}: compiled Vulkan kernels" in shown
    assert str(tmp_path / "cache/huggingface/hub") in shown
    assert str(tmp_path / "cache/kamerton/models") in shown
    assert "--all" in kamerton("rm", f"{REPOSITORY}:F16").stderr
    assert not any((tmp_path / "cache/kamerton/models").iterdir())
    kamerton("rm", "--all", REPOSITORY)
    assert set(listed(kamerton).values()) == {"ollama", "lm_studio"}


def test_rm_leaves_a_cache_that_other_tools_accept(kamerton, hub, scripted, tmp_path):  # noqa: F811
    data = scripted.read_bytes()
    hub.files = {"m-Q4_0.gguf": data, "m-Q5_0.gguf": data, "m-Q8_0.gguf": data + b"\0" * 32}
    for name in hub.files:
        kamerton("pull", REPOSITORY, "-hff", name)
    cache = tmp_path / "cache/huggingface/hub"
    kamerton("rm", f"{REPOSITORY}:q4_0", f"{REPOSITORY}:Q8_0")
    report = scan_cache_dir(cache)
    assert not report.warnings
    assert report.size_on_disk == len(data), "a blob that two files share must stay"
    assert len(list(cache.glob("*/blobs/*"))) == 1
    kamerton("rm", REPOSITORY)
    assert not list(cache.glob("models--*"))


def test_a_hub_address_names_a_model(kamerton, hub):  # noqa: F811
    hub.files = {"m-Q4_K_M.gguf": b"1", "sub/m-Q8_0.gguf": b"2"}
    for address, file in {
        f"{hub.url}/{REPOSITORY}": "m-Q4_K_M.gguf",
        f"https://huggingface.co/{REPOSITORY}/tree/main": "m-Q4_K_M.gguf",
        f"https://huggingface.co/{REPOSITORY}/": "m-Q4_K_M.gguf",
        f"hf.co/{REPOSITORY}:Q8_0": "sub/m-Q8_0.gguf",
        f"hf://{REPOSITORY}/sub/m-Q8_0.gguf": "sub/m-Q8_0.gguf",
        f"https://huggingface.co/{REPOSITORY}/blob/main/sub/m-Q8_0.gguf": "sub/m-Q8_0.gguf",
        f"{hub.url}/{REPOSITORY}/resolve/main/sub/m-Q8_0.gguf?download=true": "sub/m-Q8_0.gguf",
    }.items():
        assert kamerton("pull", address).stdout.endswith(f"/{file}\n"), address
    assert "only main" in kamerton.error("pull", f"{hub.url}/{REPOSITORY}/tree/other")
    assert "not on the hub" in kamerton.error("pull", f"https://hub.invalid/{REPOSITORY}")


def test_a_checkpoint_is_converted_once_for_each_change(kamerton, tmp_path):
    folder = write_checkpoint(tmp_path / "mine")
    kamerton("convert", folder, tmp_path / "m.gguf", "Q8_0")

    def run(model):
        return kamerton("run", "-m", model, "-p", "Hello", "-n", 8, "--temp", 0, "-no-cnv")

    first, second = run(folder), run(f"{folder}/")
    assert first.stdout == second.stdout == run(tmp_path / "m.gguf").stdout
    assert "is converted" in first.stderr
    assert "is converted" not in second.stderr
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text())))
    os.utime(config, (1, 1))
    assert "is converted" in run(folder).stderr
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 1
    assert listed(kamerton) == {"mine:Q8_0": "converted"}
