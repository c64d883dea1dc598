"""Follows the remedy that each error of loading, converting or downloading offers."""

import os
import shutil
import ssl
from urllib.request import urlretrieve

import numpy as np
import pytest
from commands_support import limited, refusal, rewrite, run_script
from conftest import tool
from formats_support import TEXT, edit_json, write_checkpoint
from mock_hub import PAGE_SIZE, REPOSITORY, MockHub
from server_support import Server


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, tiny):
    monkeypatch.chdir(tmp_path)
    with MockHub() as server:
        server.become_the_hub(monkeypatch, tmp_path)
        server.files = {"m-Q8_0.gguf": tiny.read_bytes()}
        yield server


@pytest.fixture
def remedy(kamerton):
    """What a command that must fail says to do."""

    def read(*words, **options):
        message = kamerton.error(*words, **options).splitlines()[-1]
        assert message.startswith("error: ")
        return message.rpartition("; ")[2]

    return read


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "model")


def run(*source):
    return ("run", *source, "-p", "the", "-n", 1, "-dev", "CPU")


def version(number):
    return lambda data: data[:4] + number + data[8:]


# What the hub served, and what to do about it.
DOWNLOADS = {
    "use the file's direct download link": lambda data: b"<html>",
    "run `git lfs pull` beside it": lambda data: b"version https://git-lfs.github.com/spec/v1",
    "download a GGUF of the model": lambda data: b"tjgg" + data[4:],
    "download a newer conversion": version(b"\1\0\0\0"),
    "download the usual little-endian one": version(b"\0\0\0\3"),
    "download it again or update Kamerton": version(b"\7\0\0\0"),
    "unpack it, or download the model as GGUF or safetensors": lambda data: b"PK\3\4",
    "download it again": lambda data: data[:-100],
}


@pytest.mark.parametrize(("words", "damage"), DOWNLOADS.items(), ids=DOWNLOADS)
def test_getting_the_real_file(kamerton, remedy, tmp_path, words, damage):
    path = tmp_path / kamerton("pull", REPOSITORY).stdout.strip()
    path.write_bytes(damage(path.read_bytes()))
    assert remedy(*run("-m", path)) == words
    kamerton("pull", REPOSITORY)
    kamerton(*run("-m", path))


def with_tensor(name, values):
    return lambda tensors: tensors.update({name: values})


ANOTHER_SOURCE = "get the model from another source"
# How a whole file differs from one that runs, and what to use in its place.
WHOLE_FILES = [
    ({"general.architecture": "rwkv7"}, None, "use a model of one of: "),
    ({"general.architecture": "clip"}, None, "give the model that it belongs to"),
    ({"general.type": "adapter"}, None, "give the model that it belongs to"),
    ({"llama.expert_count": 8}, None, ANOTHER_SOURCE),
    ({"llama.pooling_type": 4}, None, "use a whole reranker, or a model that pools by"),
    ({"llama.rope.scaling.type": "longrope"}, None, "choose a model with none, linear or yarn"),
    ({"llama.attention.value_length": 8}, None, "choose another model"),
    ({"llama.logit_scale": 0.5}, None, "choose another model"),
    ({"tokenizer.ggml.pre": "afmoe"}, None, "choose a model with one that docs/guide/models.md"),
    ({"tokenizer.ggml.model": "rwkv"}, None, "use a model with byte-level BPE"),
    ({"llama.nested": [[1]]}, None, "use a file without that key"),
    ({"llama.block_count": None}, None, ANOTHER_SOURCE),
    ({"llama.block_count": 3}, None, ANOTHER_SOURCE),
    ({"llama.block_count": "2"}, None, ANOTHER_SOURCE),
    ({"llama.feed_forward_length": 64}, None, ANOTHER_SOURCE),
    ({"tokenizer.ggml.eos_token_id": 999}, None, ANOTHER_SOURCE),
    ({}, lambda tensors: tensors.clear(), "use a full model"),
    ({}, with_tensor("blk.0.attn_sinks.weight", np.ones(4, "f4")), "use a plain text model"),
    (
        {},
        with_tensor("output_norm.weight", np.ones(64)),
        "use a Q4_0, Q4_K_M, Q5_K_M, Q6_K or Q8_0",
    ),
]


@pytest.mark.parametrize(("keys", "edit", "words"), WHOLE_FILES)
def test_a_whole_file_is_not_worth_another_download(remedy, tiny, tmp_path, keys, edit, words):
    """Each is followed by taking `tiny` itself, which the other tests run."""
    assert remedy(*run("-m", rewrite(tiny, tmp_path / "m.gguf", keys, edit))).startswith(words)


def test_every_type_on_offer_converts_and_runs(kamerton, remedy, hub, checkpoint):
    hub.publish(checkpoint)
    offer = remedy("convert", checkpoint, "out.gguf", "Q3_K_M")
    assert remedy("pull", f"{REPOSITORY}:Q3_K_M") == offer
    for name in offer.removeprefix("choose one of ").split(", "):
        kamerton(*run("-hf", f"{REPOSITORY}:{name}"))


def test_converting_what_is_not_gguf(kamerton, remedy, checkpoint):
    kamerton(*run("-m", checkpoint))
    weights = checkpoint / "model.safetensors"
    assert remedy(*run("-m", weights)) == "run `kamerton convert` on its folder"
    assert remedy("convert", ".", "out.gguf").startswith("give a GGUF file or the folder of")
    assert remedy("convert", checkpoint, weights) == "give the output another name"
    assert remedy("convert", checkpoint, ".") == "give the path of a file"
    assert remedy("convert", checkpoint, "absent/out.gguf").startswith("check that its folder")
    assert remedy("convert", checkpoint, "a.gguf", "-o", "b.gguf") == "give it once"
    assert remedy("convert", checkpoint, "out.gguf", "--layers", 3) == "choose from 1 to 2"
    assert remedy(*run("-m", "out.gguf")) == "check the path"
    for layers in (1, 2):
        kamerton("convert", checkpoint, "out.gguf", "--layers", layers)
        kamerton(*run("-m", "out.gguf"))


def test_following_the_usage_of_convert(kamerton, remedy, tiny, tmp_path):
    shutil.copy(tiny, "in.gguf")
    for words in [], ["in.gguf"]:
        usage = remedy("convert", *words)
        assert usage.endswith("a type: kamerton convert INPUT [OUTPUT] [TYPE [THREADS]]")
    for words in ["out.gguf"], ["F16"], ["F16", 1], ["out.gguf", "F16"], ["out.gguf", "F16", 1]:
        kamerton("convert", "in.gguf", *words)
        [output] = set(tmp_path.glob("*.gguf")) - {tmp_path / "in.gguf"}
        kamerton(*run("-m", output))
        output.unlink()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("tokenizer.json", None, "download one into it"),
        ("model.safetensors", None, "download the model's safetensors weights into it"),
        ("config.json", {"intermediate_size": 64}, "use the weights' own config.json"),
        ("config.json", {"num_hidden_layers": 3}, "use the weights' own config.json"),
        ("config.json", {"hidden_size": "64"}, f"correct it, or {ANOTHER_SOURCE}"),
        ("config.json", {"quantization_config": {}}, "use the model's F16 or BF16 original"),
        ("config.json", {"model_type": "gpt2"}, "choose a model of one of: bert, camembert"),
        ("config.json", {"hidden_act": "relu"}, "choose another model"),
    ],
)
def test_mending_a_checkpoint(kamerton, remedy, checkpoint, name, changes, words):
    path = checkpoint / name
    sound = path.read_bytes()
    edit_json(path, **changes) if changes else path.unlink()
    assert remedy("convert", checkpoint, "out.gguf").startswith(words)
    path.write_bytes(sound)
    kamerton("convert", checkpoint, "out.gguf")


def test_replacing_integer_weights_and_a_foreign_tokenizer(kamerton, remedy, checkpoint):
    def round_off(weights):
        weights["lm_head.weight"] = weights["lm_head.weight"].astype(np.int8)

    convert = ("convert", checkpoint, "out.gguf")
    write_checkpoint(checkpoint, edit_weights=round_off)
    assert remedy(*convert) == "use the model's F32, F16 or BF16 weights"
    write_checkpoint(checkpoint)
    (checkpoint / "tokenizer.json").rename("own.json")
    (checkpoint / "tokenizer.model").write_bytes(b"\n\3\n\1a" * 300)
    assert remedy(*convert) == "use the model's own tokenizer"
    shutil.move("own.json", checkpoint / "tokenizer.json")
    kamerton(*convert)


def test_converting_large_weights_to_a_wider_type(kamerton, remedy, tmp_path):
    def enlarge(weights):
        weights["model.layers.1.mlp.up_proj.weight"][5, 7] = 1e9

    folder = write_checkpoint(tmp_path / "model", edit_weights=enlarge)
    assert remedy("convert", folder, "out.gguf", "F16") == "convert to BF16 or F32"
    for name in ["BF16", "F32"]:
        kamerton("convert", folder, "out.gguf", name)


def test_finding_room(kamerton, tiny):
    convert = ("convert", tiny, "out.gguf")
    assert refusal(*limited(kamerton, "-f 20", *convert)).endswith("use another disk")
    kamerton(*convert)


@pytest.mark.memory
def test_raising_the_limit_on_memory(kamerton, tiny):
    os.truncate(shutil.copy(tiny, "sparse.gguf"), 2**32)
    tokenize = ("tokenize", "-m", "sparse.gguf", "-p", "the")
    message = refusal(*limited(kamerton, "-v 2000000", *tokenize))
    assert message.endswith("raise the limit (ulimit -v)")
    shell, *words = limited(kamerton, "-v 8000000", *tokenize)
    shell(*words)


def test_gathering_shards(kamerton, remedy, llama_cpp, tiny, tmp_path):
    llama_cpp("llama-gguf-split")("--split-max-tensors", 12, tiny, "part")
    first, second = sorted(tmp_path.glob("part-*"))
    first.rename("first.gguf")
    ending = remedy(*run("-m", "first.gguf")).removeprefix(
        "to find the others, its name must end in "
    )
    shutil.move("first.gguf", f"part{ending}")
    second.rename("elsewhere")
    assert remedy(*run("-m", first)) == "download it into the same folder"
    shutil.copy(first, second)
    assert remedy(*run("-m", first)) == "download all the shards from one place"
    shutil.move("elsewhere", second)
    kamerton(*run("-m", first))


def test_serving_an_encoder_with_a_way_to_pool(kamerton, remedy, tiny, tmp_path):
    path = rewrite(tiny, tmp_path / "m.gguf", {"llama.attention.causal": False})
    assert remedy(*run("-m", path)) == "give it to `kamerton serve` with --pooling"
    with Server(kamerton, "-m", path, "--pooling", "mean") as server:
        assert len(server.json("/v1/embeddings", {"input": "the"})["data"][0]["embedding"]) == 64


def test_giving_each_model_to_its_command(kamerton, remedy, tiny, whisper_tiny, jfk):
    assert remedy("transcribe", "-m", tiny, jfk).startswith("use `kamerton run`, or a Whisper")
    kamerton(*run("-m", tiny))
    assert remedy(*run("-m", whisper_tiny)).startswith("give it to `kamerton transcribe`, `serve`")
    assert remedy("convert", whisper_tiny, "out.gguf", "--layers", 1).startswith("convert all of")
    kamerton("convert", whisper_tiny, "out.gguf")
    assert "country" in kamerton("transcribe", "-m", "out.gguf", jfk).stdout
    with Server(kamerton, "-m", "out.gguf") as server:
        assert server.send("/health").status == 200


@pytest.mark.parametrize(
    ("at", "value", "words"),
    [(0, 0, "check the path"), (44, 1007, "download or quantise it again")],
)
def test_replacing_a_whisper_bin(kamerton, remedy, tmp_path, at, value, words):
    run_script("scripts/synth_whisper.py", "tiny", "Q8_0", "sound.bin", "--layers=1")
    data = (tmp_path / "sound.bin").read_bytes()
    (tmp_path / "bad.bin").write_bytes(data[:at] + value.to_bytes(4, "little") + data[at + 4 :])
    assert remedy("inspect", "bad.bin") == words
    kamerton("inspect", "sound.bin")


def test_choosing_a_whisper_model_that_runs(kamerton, remedy, tiny, tmp_path):
    run_script("scripts/synth_whisper.py", "tiny", "Q8_0", "sound.bin", "--layers=1")
    data = (tmp_path / "sound.bin").read_bytes()
    # A matrix's type comes before its two dimensions and its name.
    at = data.index(b"decoder.token_embedding.weight") - 12
    (tmp_path / "bad.bin").write_bytes(data[:at] + (99).to_bytes(4, "little") + data[at + 4 :])
    serve = ("serve", "--port", 0, "-m", tiny, "--speech-model")
    assert remedy(*serve, "bad.bin") == "use an F16, Q8_0 or Q5 file"
    assert remedy(*serve, tiny).startswith("use `kamerton run`, or a Whisper model")
    with Server(kamerton, "-m", tiny, "--speech-model", "sound.bin") as server:
        assert server.send("/health").status == 200


def test_writing_base_logits_first(kamerton, remedy, tiny, tmp_path):
    (tmp_path / "base").write_text("not logits")
    command = ("perplexity", "-m", tiny, "--kl-divergence-base", "base")
    assert remedy(*command, "--kl-divergence").startswith("write it with --kl-divergence-base")
    kamerton(*command, "-f", "-", "-c", 32, "--chunks", 1, input=TEXT)
    kamerton(*command, "--kl-divergence")


def test_naming_a_model(kamerton, remedy, tiny):
    assert remedy("pull") == "run `kamerton pull OWNER/NAME`"
    assert remedy("pull", "model").startswith("write it as owner/name")
    assert remedy("pull", "owner/other").startswith("check the name")
    assert remedy(*run()) == "give -m FILE or -hf OWNER/NAME"
    assert remedy(*run("-m", tiny, "-m", "other.gguf")) == "give either -m or -hf, once"
    assert remedy(*run("-m", tiny, "-hff", "m-Q8_0.gguf")) == "name that with -hf"
    assert remedy("pull", REPOSITORY, "-hff", "config.json").startswith("name a .gguf file")
    name = remedy("pull", f"{REPOSITORY}:Q6_K").removeprefix("with -hff, choose from ")
    offline = run("-hf", REPOSITORY, "-hff", name, "--offline")
    assert remedy(*offline).startswith("pull it once without --offline")
    kamerton("pull", f"{REPOSITORY}:Q6_K", "-hff", name)
    kamerton(*offline)


def test_choosing_another_repository(kamerton, remedy, hub, tmp_path):
    """The hub's one repository stands for each in turn."""
    whole = hub.files
    hub.files = {"README.md": b"Soon"}
    assert remedy("pull", REPOSITORY) == "choose another repository"
    assert remedy("pull", REPOSITORY, "-hff", "m.gguf") == "choose another repository"
    hub.publish(write_checkpoint(tmp_path / "model", shards=2))
    del hub.files["model-00002-of-00002.safetensors"]
    assert remedy("pull", REPOSITORY) == "choose another repository"
    hub.files = whole
    kamerton(*run("-hf", REPOSITORY))


def test_downloading_by_hand_from_a_vast_repository(kamerton, remedy, hub):
    hub.files |= {f"notes/{index}": b"" for index in range(200 * PAGE_SIZE)}
    assert remedy("pull", REPOSITORY) == "download the one you need by hand"
    urlretrieve(f"{hub.url}/{REPOSITORY}/resolve/main/m-Q8_0.gguf", "m.gguf")
    kamerton(*run("-m", "m.gguf"))


def test_correcting_the_configuration_of_openssl(kamerton, remedy, tmp_path):
    def using(provider):
        text = "openssl_conf = a\n[a]\nproviders = b\n[b]\n{} = c\n[c]\nactivate = 1\n"
        (tmp_path / "openssl.cnf").write_text(text.format(provider))
        return {"OPENSSL_CONF": tmp_path / "openssl.cnf"}

    assert remedy("pull", REPOSITORY, env=using("null")) == "check its configuration"
    kamerton("pull", REPOSITORY, env=using("default"))


@pytest.mark.parametrize(
    ("env", "words", "mended"),
    [
        ({"HF_HUB_DOWNLOAD_TIMEOUT": "1m"}, "give a whole number", {"HF_HUB_DOWNLOAD_TIMEOUT": 60}),
        (
            {"HF_ENDPOINT": "127.0.0.1"},
            "it must start with https:// or http://",
            {"HF_ENDPOINT": None},
        ),
        ({"MODEL_ENDPOINT": "hub"}, "it must start with", {"MODEL_ENDPOINT": None}),
        ({"HF_TOKEN": "a b"}, "check -hft, HF_TOKEN", {"HF_TOKEN": "ab"}),
        ({"HOME": "", "XDG_CACHE_HOME": ""}, "set HOME or XDG_CACHE_HOME", {"XDG_CACHE_HOME": "c"}),
        ({"HOME": "", "HF_HOME": "~/hf"}, "set HOME", {"HOME": "home"}),
    ],
)
def test_correcting_a_variable(kamerton, remedy, hub, env, words, mended):
    assert remedy("pull", REPOSITORY, env=env).startswith(words)
    kamerton("pull", REPOSITORY, env=env | {name: v or hub.url for name, v in mended.items()})


@pytest.mark.parametrize(
    ("answers", "faults", "words"),
    [
        ([(429, {"Retry-After": 999}, b"")], [], "try again in 999 s"),
        ([], ["corrupt"], "try again, and check any proxy"),
        ([], [500] * 4, "try again later"),
        ([None, None, *[(200, {}, b"")] * 4], [], "try again"),
        (
            [None, None, *[(200, {"Content-Length": 9, "Connection": "close"}, b"")] * 4],
            [],
            "check the network and",
        ),
        ([], ["too long"], "check any proxy and HF_ENDPOINT"),
        ([(200, {}, b"<html>")], [], "check HF_ENDPOINT or MODEL_ENDPOINT, and whether"),
        ([(200, {}, b'{"sha": "x"}')], [], "check HF_ENDPOINT"),
        ([(403, {}, b"")], [], "check your access to it"),
        ([(401, {}, b"")], [], "give a valid one with -hft"),
        ([(401, {"X-Error-Code": "GatedRepo"}, b"")], [], "accept its terms at"),
    ],
)
def test_a_failed_pull_leaves_nothing_in_the_way(kamerton, remedy, hub, answers, faults, words):
    hub.answers += answers
    hub.faults += faults
    assert remedy("pull", REPOSITORY, "-hft", "old").startswith(words)
    kamerton(*run("-hf", REPOSITORY, "-hft", "new"))
    assert hub.requests[-1].token == "Bearer new"


def test_trusting_a_certificate(kamerton, remedy, hub):
    subject = ["-subj", "/CN=hub", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "key.pem"]
    tool("openssl")("req", "-x509", *key, *subject, "-out", "hub.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("hub.pem", "key.pem")
    with MockHub(tls) as private:
        private.files, env = hub.files, {"HF_ENDPOINT": private.url}
        assert remedy("pull", REPOSITORY, env=env).endswith("or set CURL_CA_BUNDLE")
        kamerton("pull", REPOSITORY, env=env | {"CURL_CA_BUNDLE": "hub.pem"})
