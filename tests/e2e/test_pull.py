"""Downloads from a mock hub on loopback, into a cache that `huggingface_hub` shares."""

import fcntl
import hashlib
import os
import random
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from formats_support import read_gguf, refusal, write_checkpoint
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache
from mock_hub import REPOSITORY, MockHub

NAME = "m-Q4_K_M.gguf"
DATA = random.Random(0).randbytes(200_000)
HASH = hashlib.sha256(DATA).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Everything that a pull could read or reach is the test's own."""
    for name in list(os.environ):
        if name.upper().startswith(("HF_", "HUGGING")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    with MockHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        server.files = {"README.md": b"hello", NAME: DATA}
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache" / "huggingface" / "hub"


@pytest.fixture
def blobs(cache):
    return cache / "models--owner--model" / "blobs"


@pytest.fixture
def driver(built, hub):
    return built("hub_driver")


@pytest.fixture
def pull(driver):
    def run(*settings, model=REPOSITORY, env=None):
        return Path(driver("pull", model, *settings, env=env).stdout.splitlines()[-1])

    return run


@pytest.fixture
def refuse(driver):
    def run(*settings, model=REPOSITORY, kind="NetworkError", env=None):
        return refusal(driver, kind, "pull", model, *settings, env=env)

    return run


@pytest.fixture
def start_pull(driver):
    processes = []

    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([driver.path, "pull", REPOSITORY], **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def dead_endpoint():
    """A port that the test holds and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{held.getsockname()[1]}"}


def leave_partial(blobs, data):
    blobs.mkdir(parents=True)
    (blobs / f"{HASH}.incomplete").write_bytes(data)


def publish_checkpoint(hub, folder, **options):
    hub.files = {
        path.name: path.read_bytes() for path in write_checkpoint(folder, **options).iterdir()
    }
    hub.files |= {"consolidated.safetensors": b"a second copy", "pytorch_model.bin": b"a third"}


def test_a_file_is_downloaded_once_with_progress(hub, driver, pull):
    lines = driver("pull", REPOSITORY).stdout.splitlines()
    assert lines[-2] == f"downloading {NAME}\t{len(DATA)}\t{len(DATA)}"
    assert Path(lines[-1]).read_bytes() == DATA
    assert pull() == Path(lines[-1])
    hub.files["README.md"] = b"a new commit"
    assert pull().parent.name == hub.commit
    assert hub.downloads == [(NAME, 0)]


def test_huggingface_hub_finds_what_we_pulled(pull, cache):
    path = pull()
    assert try_to_load_from_cache(REPOSITORY, NAME, cache) == str(path)
    assert scan_cache_dir(cache).size_on_disk == len(DATA)


def test_we_find_what_huggingface_hub_pulled(hub, pull, cache):
    options = {"cache_dir": cache, "endpoint": hub.url, "token": False}
    path = Path(hf_hub_download(REPOSITORY, NAME, **options))
    assert pull("offline=1") == pull() == path
    assert hub.downloads == [(NAME, 0)]


def test_the_cache_is_where_the_environment_says(pull, tmp_path):
    places = {
        "home/.cache/huggingface/hub": {"XDG_CACHE_HOME": ""},
        "home/hf/hub": {"HF_HOME": "~/hf"},
        "exact": {"HF_HOME": tmp_path / "unused", "HF_HUB_CACHE": tmp_path / "exact"},
    }
    for place, env in places.items():
        assert pull(env=env).parents[3] == tmp_path / place


@pytest.mark.parametrize(
    ("tag", "settings", "expected"),
    [
        ("", [], ["m.q4_k_m.gguf"]),
        (":latest", [], ["m.q4_k_m.gguf"]),
        (":f16", [], ["long-name-F16.gguf"]),
        (":Q4_0", [], ["long-name-Q4_0.gguf"]),
        (":UD-Q4_K_XL", [], ["m-UD-Q4_K_XL.gguf"]),
        (":Q8_0", [], ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]),
        ("", ["file=odd name #1%?.gguf"], ["odd name #1%?.gguf"]),
        ("", ["file=ggml-base.bin"], ["ggml-base.bin"]),
    ],
)
def test_a_file_type_or_a_name_selects_the_files(hub, pull, tag, settings, expected):
    decoys = ["mmproj-F16.gguf", "m-BF16.gguf", "m-Q4_0_4_4.gguf", "m-Q2_K.gguf", "m-IQ4_0.gguf"]
    hub.files = {name: name.encode() for name in decoys + expected[::-1]}
    path = pull(*settings, model=REPOSITORY + tag)
    assert path.read_bytes() == expected[0].encode()
    assert [file for file, _ in hub.downloads] == expected
    assert pull(*settings, "offline=1", model=REPOSITORY + tag) == path


def test_what_a_repository_lacks_is_answered_with_what_it_has(hub, refuse):
    hub.files["m-Q8_0-00001-of-00002.gguf"] = b"half a model"
    assert refuse(model=f"{REPOSITORY}:Q8_0", kind="ArgumentError").endswith(f"choose from {NAME}")
    assert NAME in refuse("file=other.gguf", kind="ArgumentError")
    hub.files = {"pytorch_model.bin": b""}
    assert "no whole GGUF model and no safetensors" in refuse(kind="ArgumentError")


@pytest.mark.parametrize("model", ["", "model", "a/b/c", "../b", "a/..", "a/b:", "a--b/c", "a/b?c"])
def test_a_malformed_name_is_refused_before_any_request(hub, refuse, model):
    assert "owner/name" in refuse(model=model, kind="ArgumentError")
    assert not hub.requests


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["drop", "drop"], [0, 100_000, 150_000]),
        (["drop", "ignore range"], [0, 100_000]),
        ([503, 429], [0, 0, 0]),
    ],
)
def test_an_interrupted_transfer_resumes(hub, pull, faults, starts):
    hub.faults += faults
    assert pull().read_bytes() == DATA
    assert hub.downloads == [(NAME, start) for start in starts]


def test_a_killed_pull_is_resumed_by_the_next(hub, pull, refuse, start_pull):
    hub.faults.append("stall")
    process = start_pull()
    assert any("\t100000\t" in line for line in process.stdout)
    process.kill()
    process.wait()
    assert "not in the cache" in refuse("offline=1")
    assert pull().read_bytes() == DATA
    assert hub.downloads == [(NAME, 0), (NAME, 100_000)]


@pytest.mark.parametrize(
    ("partial", "starts"),
    [(DATA, []), (b"garbage", [7, 0]), (DATA + b"!", [0])],
    ids=["whole", "damaged", "too long"],
)
def test_what_an_earlier_pull_left_is_verified(hub, pull, blobs, partial, starts):
    leave_partial(blobs, partial)
    assert pull().read_bytes() == DATA
    assert hub.downloads == [(NAME, start) for start in starts]
    assert [path.name for path in blobs.iterdir()] == [HASH]


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        (["corrupt"], f"its hash is not {HASH}"),
        (["too long"], "not asked for"),
        (["drop", "wrong range"], "not asked for"),
        ([500] * 4, "HTTP 500"),
        ([403], "is gated; accept its terms"),
        ([404], f"{NAME} is not on"),
    ],
)
def test_a_failed_download_never_becomes_a_model(hub, refuse, blobs, faults, words):
    hub.faults += faults
    assert words in refuse()
    assert not (blobs / HASH).exists()
    assert "not in the cache" in refuse("offline=1")


def test_small_files_are_verified_too(hub, refuse, tmp_path):
    publish_checkpoint(hub, tmp_path / "model")
    hub.faults.append("corrupt")
    assert "config.json arrived damaged" in refuse()


def test_two_processes_download_once(hub, start_pull):
    hub.faults.append("stall")
    first = start_pull()
    assert hub.stalled.wait(60)
    second = start_pull()
    assert "waiting for another process" in second.stderr.readline()
    hub.resume.set()
    paths = {process.communicate()[0].splitlines()[-1] for process in (first, second)}
    assert [Path(path).read_bytes() for path in paths] == [DATA]
    assert hub.downloads == [(NAME, 0)]


def test_the_lock_is_the_one_that_huggingface_hub_takes(start_pull, cache):
    locks = cache / ".locks" / "models--owner--model"
    locks.mkdir(parents=True)
    with (locks / f"{HASH}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = start_pull()
        assert "waiting for another process" in process.stderr.readline()
        (locks / f"{HASH}.lock").unlink()
    assert process.wait(60) == 0


def test_the_token_goes_to_the_endpoint_and_no_further(hub, pull):
    with MockHub() as storage:
        storage.files, hub.redirect = hub.files, storage.url
        storage.faults.append("drop")
        assert pull("token=hf_made_up").read_bytes() == DATA
    assert {request.token for request in hub.requests} == {"Bearer hf_made_up"}
    assert [(r.token, r.start) for r in storage.requests] == [(None, 0), (None, 100_000)]


def test_the_token_follows_a_renamed_repository(hub, refuse):
    hub.files = {}
    refuse("token=hf_made_up", model="owner/old-name", kind="ArgumentError")
    assert hub.requests[1].path == f"/api/models/{REPOSITORY}/revision/main"
    assert {request.token for request in hub.requests} == {"Bearer hf_made_up"}


def test_the_flag_beats_the_variable_which_beats_the_stored_token(hub, pull, refuse, cache):
    def token_sent(*settings, **env):
        pull(*settings, env=env)
        return hub.requests[-1].token

    assert token_sent() is None
    (cache.parent / "token").write_text("stored\n")
    assert token_sent() == "Bearer stored"
    assert token_sent(HF_TOKEN="variable") == "Bearer variable"
    assert token_sent("token=flag", HF_TOKEN="variable") == "Bearer flag"
    assert "secret" not in refuse("token=secret\r\nX-Other: 1", kind="ArgumentError")


def test_a_redirect_cannot_read_a_local_file(hub, refuse, tmp_path):
    (tmp_path / "mine").write_text("{}")
    hub.answer = (302, {"Location": (tmp_path / "mine").as_uri()}, b"")
    assert "not HTTPS" in refuse()


@pytest.mark.parametrize(
    "path", ["../../../../../out.gguf", "a/../../out.gguf", "{}/out.gguf", "a\0.gguf", "a\x1b.gguf"]
)
def test_a_file_name_cannot_leave_the_cache(hub, refuse, tmp_path, path):
    hub.listing_changes = {"path": path.format(tmp_path)}
    assert "not a safe file name" in refuse()
    assert not list(tmp_path.iterdir())


def test_a_hash_or_a_commit_cannot_leave_the_cache(hub, refuse, tmp_path):
    hub.listing_changes = {"lfs": {"oid": "../../../../".ljust(64, "a")}}
    assert "not a hash" in refuse()
    hub.answer = (200, {}, b'{"sha": "%s"}' % b"../../../../".ljust(40, b"a"))
    assert "not a hash" in refuse()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, {"X-Error-Code": "GatedRepo"}, b""), "is gated"),
        ((401, {"X-Error-Code": "RepoNotFound"}, b""), "check the name"),
        ((401, {}, b""), "rejected the token"),
        ((403, {}, b"blocked by policy\n"), 'HTTP 403: "blocked by policy"'),
        ((503, {}, b""), "busy or down"),
        ((200, {}, b"<html>Log in to the Wi-Fi</html>"), "did not answer as a model hub"),
        ((302, {"Location": "/again"}, b""), "redirects without end"),
    ],
)
def test_each_refusal_is_explained(hub, refuse, answer, words):
    hub.answer = answer
    message = refuse("token=hf_made_up")
    assert words in message and "hf_made_up" not in message


def test_withheld_hashes_mean_a_gated_repository(hub, refuse):
    hub.listing_changes = {"lfs": {"oid": "*" * 64}}
    assert "is gated" in refuse()


def test_too_little_disk_is_found_before_downloading(hub, refuse, blobs):
    hub.listing_changes = {"size": 2**60}
    assert "free some space" in refuse(kind="ResourceError")
    assert not hub.downloads and not list(blobs.iterdir())


def test_without_a_network_the_cache_is_used(hub, driver, pull, refuse, dead_endpoint):
    assert "cannot reach" in refuse(env=dead_endpoint)
    path = pull()
    result = driver("pull", REPOSITORY, env=dead_endpoint)
    assert result.stdout == f"{path}\n" and "using the cached" in result.stderr


def test_offline_makes_no_request_and_looks_in_older_commits(hub, pull, refuse):
    older = pull()
    hub.files["m-Q8_0.gguf"] = b"newer"
    pull(model=f"{REPOSITORY}:Q8_0")
    hub.requests.clear()
    assert pull(model=f"{REPOSITORY}:Q4_K_M", env={"HF_HUB_OFFLINE": "1"}) == older
    assert pull("offline=1") == older
    assert "not in the cache" in refuse("offline=1", model=f"{REPOSITORY}:Q6_K")
    assert not hub.requests


@pytest.mark.parametrize("shards", [1, 3])
def test_safetensors_are_converted_once(hub, driver, pull, cache, tmp_path, shards):
    publish_checkpoint(hub, tmp_path / "model", shards=shards)
    path = pull()
    driver("convert", tmp_path / "model", tmp_path / "direct.gguf", "Q8_0")
    assert path.read_bytes() == (tmp_path / "direct.gguf").read_bytes()
    assert path.is_relative_to(tmp_path / "cache" / "kamerton")
    assert sorted(file for file, _ in hub.downloads) == sorted(
        p.name for p in (tmp_path / "model").iterdir()
    )

    hub.files["README.md"] = b"a new commit"
    assert driver("pull", REPOSITORY).stdout == f"{path}\n"
    other = pull("offline=1", model=f"{REPOSITORY}:q4_0")
    assert read_gguf(other)[0]["general.file_type"] == 2
    shutil.rmtree(cache)
    hub.requests.clear()
    assert pull("offline=1") == pull() == path
    assert not any(file.endswith(".safetensors") for file, _ in hub.downloads)


def test_an_embedding_model_brings_its_way_to_pool(hub, pull, tmp_path):
    publish_checkpoint(hub, tmp_path / "model")
    hub.files["modules.json"] = b'[{"type": "models.Pooling", "path": "1_Pooling"}]'
    hub.files["1_Pooling/config.json"] = b'{"pooling_mode_cls_token": true}'
    assert read_gguf(pull())[0]["llama.pooling_type"] == 2


def test_new_weights_are_converted_again(hub, pull, tmp_path):
    publish_checkpoint(hub, tmp_path / "old")
    pull()
    publish_checkpoint(hub, tmp_path / "new", num_hidden_layers=1)
    assert read_gguf(pull())[0]["llama.block_count"] == 1


def test_what_cannot_be_converted_is_refused_before_its_weights_arrive(hub, refuse, tmp_path):
    publish_checkpoint(hub, tmp_path / "model", model_type="gpt2")
    assert "Q4_K_M" in refuse(model=f"{REPOSITORY}:IQ2_XS", kind="ArgumentError")
    assert '"gpt2"' in refuse(kind="UnsupportedError")
    assert hub.downloads == [("config.json", 0)]
