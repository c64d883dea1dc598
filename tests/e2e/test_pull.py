"""Downloads from a mock hub on loopback, into a cache that `huggingface_hub` shares."""

import fcntl
import hashlib
import json
import os
import random
import shutil
import socket
import subprocess
from email.utils import formatdate
from pathlib import Path

import pytest
from conftest import Program
from formats_support import read_gguf, refusal, write_checkpoint
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache
from mock_hub import REPOSITORY, MockHub

NAME = "m-Q4_K_M.gguf"
DATA = random.Random(0).randbytes(200_000)
HASH = hashlib.sha256(DATA).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub() as server:
        server.become_the_hub(monkeypatch, tmp_path)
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
    hub.publish(write_checkpoint(folder, **options))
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
        "llama": {"HF_HUB_CACHE": tmp_path / "unused", "LLAMA_CACHE": tmp_path / "llama"},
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


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"rope_scaling": {"type": "longrope"}}, "longrope"),
        ("config.json", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("config.json", {"num_hidden_layers": 1}, "model.layers.1."),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ("config.json", {"vocab_size": 2**24}, "a larger model than its weights hold"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "NFKC"),
        ("tokenizer.json", None, "neither tokenizer.json nor"),
        ("modules.json", [{"type": "models.Dense", "path": "2_Dense"}], "Dense"),
    ],
)
def test_every_cause_outside_the_weights_is_found_first(
    hub, driver, tmp_path, name, changes, words
):
    publish_checkpoint(hub, tmp_path / "model", shards=2)
    old = json.loads(hub.files.pop(name, "null"))
    if changes:
        hub.files[name] = json.dumps(old | changes if old else changes).encode()
    message = driver.error("pull", REPOSITORY)
    assert words in message and "use a GGUF" not in message
    assert not [file for file, _ in hub.downloads if file.endswith(".safetensors")]


@pytest.mark.parametrize(
    "drafter",
    ["dflash-Q4_K_M", "eagle3-Q4_K_M", "dspark-Q4_K_M", "m-DFlash2-Q4_K_M", "EAGLE3/m-Q4_K_M"],
)
def test_a_drafter_is_taken_only_by_name(hub, pull, drafter):
    hub.files = {f"{drafter}.gguf": b"drafter", "model-with-MTP-Q8_0.gguf": b"model"}
    assert pull().read_bytes() == b"model"
    assert pull(f"file={drafter}.gguf").read_bytes() == b"drafter"
    assert pull("offline=1").read_bytes() == b"model"


@pytest.mark.parametrize("name", ["LLAMA_ARG_OFFLINE", "LLAMA_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_other_tools_offline_variables_are_honoured(hub, refuse, name):
    assert "not in the cache" in refuse(env={name: "1"})
    assert not hub.requests


def test_other_variables_for_the_hub_and_the_token(hub, pull, cache):
    pull(env={"HF_TOKEN": "variable", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert {request.token for request in hub.requests} == {None}
    (cache.parent / "token").write_text("stored")
    with MockHub() as other:
        other.files = {NAME: b"another hub's"}
        assert pull(env={"MODEL_ENDPOINT": other.url}).read_bytes() == b"another hub's"
        assert {request.token for request in other.requests} == {None}


@pytest.mark.parametrize("limited", [0, 1, 2], ids=["the commit", "the list", "the file"])
@pytest.mark.parametrize("headers", [{"Retry-After": 1}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(hub, driver, limited, headers):
    hub.answers += [None] * limited + [(429, headers, b"")]
    result = driver("pull", REPOSITORY)
    assert "asks for a wait of 1 s" in result.stderr
    assert Path(result.stdout.splitlines()[-1]).read_bytes() == DATA
    assert hub.requests[limited].path == hub.requests[limited + 1].path


@pytest.mark.parametrize("wait", [3600, formatdate(2**32, usegmt=True)], ids=["seconds", "a date"])
def test_a_long_wait_is_left_to_the_user(hub, refuse, wait):
    hub.answer = (429, {"Retry-After": wait}, b"")
    assert "try again in " in refuse()
    assert len(hub.requests) == 1


def test_a_cached_model_does_not_wait_for_the_hub(hub, driver, pull):
    path = pull()
    hub.answer = (429, {"Retry-After": 200}, b"")
    result = driver("pull", REPOSITORY)
    assert result.stdout == f"{path}\n" and "asks for a wait" not in result.stderr


def spoil(path, at=-50):
    data = bytearray(path.read_bytes())
    data[at] ^= 0xFF
    path.write_bytes(data)


def test_pull_replaces_what_is_damaged(hub, kamerton, blobs, tmp_path):
    def pull():
        return Path(kamerton("pull", REPOSITORY).stdout.strip())

    spoil(pull())
    assert pull().read_bytes() == DATA
    publish_checkpoint(hub, tmp_path / "model")
    path = pull()
    sound = path.read_bytes()
    spoil(path)
    os.utime(path, (0, 0))  # As when the disk itself decays.
    spoil(blobs / hashlib.sha256(hub.files["model.safetensors"]).hexdigest())
    assert pull().read_bytes() == sound


@pytest.mark.parametrize("damage", [spoil, lambda path: os.truncate(path, 1000)])
def test_starting_a_model_replaces_a_conversion_that_has_changed(hub, pull, tmp_path, damage):
    publish_checkpoint(hub, tmp_path / "model")
    path = pull()
    sound = path.read_bytes()
    damage(path)
    assert pull("offline=1").read_bytes() == sound


@pytest.fixture
def outdated(hub, pull, tmp_path):
    """A conversion where the first release left it, with its weights in the cache."""
    publish_checkpoint(hub, tmp_path / "model")
    path = pull()
    path.with_suffix(".gguf.sha256").unlink(missing_ok=True)
    digest = path.parent.name.partition("-")[2]
    return path.parent.rename(path.parent.with_name(f"v1-{digest}")) / path.name


@pytest.mark.parametrize("settings", [[], ["offline=1"]])
def test_an_outdated_conversion_is_made_again_and_kept(hub, pull, outdated, settings):
    hub.requests.clear()
    path = pull(*settings)
    assert path != outdated and outdated.exists() and not hub.downloads
    version = read_gguf(path)[0]["kamerton.converter_version"]
    assert path.parent.name.startswith(f"v{version}-")


def test_an_outdated_conversion_is_used_while_the_disk_is_full(driver, outdated):
    limited = ("-c", 'trap "" XFSZ; ulimit -f 20; exec "$@"', "sh", driver.path)
    result = Program("sh")(*limited, "pull", REPOSITORY)
    assert result.stdout.endswith(f"{outdated}\n") and "free some space" in result.stderr


def test_an_outdated_conversion_is_used_once_its_source_is_gone(hub, driver, pull, outdated, cache):
    shutil.rmtree(cache)
    hub.requests.clear()
    for settings in ([], ["offline=1"]):
        result = driver("pull", REPOSITORY, *settings)
        assert result.stdout == f"{outdated}\n" and f"kamerton pull {REPOSITORY}" in result.stderr
    published, hub.files = hub.files, {"README.md": b"withdrawn"}
    assert pull("repair=1") == outdated and not hub.downloads
    hub.files = published
    assert pull("repair=1") == pull("offline=1") != outdated
