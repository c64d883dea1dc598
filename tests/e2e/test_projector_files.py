"""How the commands find a model's projector, and how `run` is shown images."""

import shutil

import pytest
from commands_support import refusal
from mock_hub import REPOSITORY
from seeing_support import IMAGE_TOKENS, image_part, picture, seeing, write_projector  # noqa: F401
from server_support import CHAT, Server, user
from stores_support import add_to_ollama, hub, link  # noqa: F401
from test_terminal import Terminal, prompt_tokens
from towers_support import save_checkpoint

SHORT = ["-n", 1, "-t", 1]


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, kind in [("a.png", "PNG"), ("b,c.jpg", "JPEG"), ("d.gif", "GIF")]:
        (tmp_path / name).write_bytes(picture("red", kind))


@pytest.mark.usefixtures("images")
def test_run_is_shown_files_and_pipes(kamerton, seeing):  # noqa: F811
    model, projector = seeing

    def count(*flags, **options):
        log = kamerton("run", "-m", model, "-p", "Hi", *SHORT, *flags, **options).stderr
        return prompt_tokens(log if isinstance(log, str) else log.decode())

    bare = count()
    flags = ["--image", "a.png,d.gif", "--image", "b,c.jpg"]
    assert count("-mm", projector, "--no-mmproj-offload", *flags) == bare + 3 * IMAGE_TOKENS
    assert count("--image", "-", input=picture("red")) == bare + IMAGE_TOKENS


@pytest.mark.usefixtures("images")
def test_run_says_why_it_cannot_see(kamerton, seeing, scripted, tmp_path):  # noqa: F811
    model, projector = seeing
    narrow = write_projector(tmp_path / "narrow.gguf", text_width=96)
    for flags, complaint in [
        (["--no-mmproj"], "takes no images"),
        (["-mm", narrow], "96 wide, and that model's are 320"),
        (["-mm", scripted], "is no projector"),
        (["--image", "absent.png"], "absent.png"),
        (["--image", projector], "unknown format"),
        (["--audio", "a.png"], "takes no sound"),
        (["-no-cnv"], "leave out -no-cnv"),
        (["--image-max-tokens", 8], "makes 64 tokens"),
        (["-mmdev", "Absent0"], "Absent0"),
    ]:
        assert complaint in refusal(kamerton, "run", "-m", model, "--image", "a.png", *flags)


@pytest.mark.usefixtures("images")
def test_a_chat_takes_images(kamerton, seeing):  # noqa: F811
    terminal = Terminal(kamerton.path, "run", "-m", seeing[0], "--mmproj-auto", *SHORT)
    try:
        terminal.type("")
        bare = prompt_tokens(terminal.type("Hi\n"))
        terminal.type("/clear\n")
        assert "cannot read absent" in terminal.type("/image absent\n")
        assert "takes no sound" in terminal.type("/audio a.png\n")
        assert "goes with your next message" in terminal.type("/image 'a.png'\n")
        assert prompt_tokens(terminal.type("Hi\n")) == bare + IMAGE_TOKENS
        assert prompt_tokens(terminal.type("Hi\n")) < 2 * (bare + IMAGE_TOKENS) - 64
    finally:
        terminal.process.kill()
        terminal.process.wait()


def test_a_repositorys_projector_comes_with_its_model(kamerton, hub, seeing, tmp_path):  # noqa: F811
    model, projector = (path.read_bytes() for path in seeing)
    hub.files = {"m-Q4_K_M.gguf": model, "m-F16.gguf": model + b"\0"}
    hub.files |= {"mmproj-m-F16.gguf": projector, "mmproj-m-Q8_0.gguf": projector + b"\0"}
    hub.files |= {"mmproj-other-Q4_K_M.gguf": b"no", "other/mmproj-m-Q4_K_M.gguf": b"no"}

    def fetched(*words):
        hub.requests.clear()
        kamerton(*words)
        return [file for file, _ in hub.downloads]

    def kept():
        return {path.name for path in tmp_path.glob("cache/huggingface/hub/*/snapshots/*/*")}

    assert fetched("run", "-hf", REPOSITORY, "-p", "Hi", *SHORT) == ["m-Q4_K_M.gguf"]
    assert fetched("pull", REPOSITORY, "--no-mmproj") == []
    assert fetched("pull", REPOSITORY) == ["mmproj-m-Q8_0.gguf"]
    for flags, sees in [([], True), (["--offline"], True), (["--no-mmproj"], False)]:
        with Server(kamerton, "-hf", f"{REPOSITORY}:F16", "-c", 512, *flags) as server:
            assert server.json("/props")["modalities"]["vision"] == sees
    kamerton("rm", f"{REPOSITORY}:F16")
    assert kept() == {"m-Q4_K_M.gguf", "mmproj-m-Q8_0.gguf"}


def test_a_checkpoints_tower_is_converted_with_it(kamerton, hub, images, tmp_path):  # noqa: F811
    save_checkpoint(tmp_path / "weights", "smolvlm")
    hub.publish(tmp_path / "weights")
    question = ["--image", "a.png", "-p", "Hi", "--temp", 0, "-n", 8, "-t", 1]
    reply = kamerton("run", "-m", "weights", *question).stdout
    assert kamerton("run", "-hf", REPOSITORY, *question).stdout == reply
    shutil.rmtree(tmp_path / "cache/huggingface")
    hub.requests.clear()
    for flags in [[], ["--offline"]]:
        assert kamerton("run", "-hf", REPOSITORY, *question, *flags).stdout == reply
    assert not hub.downloads
    with Server(kamerton) as server:
        inputs = [m["architecture"]["input_modalities"] for m in server.json("/v1/models")["data"]]
        assert inputs == [["text", "image"]] * 2
    kamerton("rm", f"{REPOSITORY}:Q8_0", "weights:Q8_0")
    assert not any((tmp_path / "cache/kamerton/models").iterdir())


def test_a_projector_that_was_only_found_may_be_unusable(kamerton, hub, seeing, tmp_path):  # noqa: F811
    unknown = write_projector(tmp_path / "unknown.gguf", kind="future")
    hub.files = {"m.gguf": seeing[0].read_bytes(), "mmproj.gguf": unknown.read_bytes()}
    with Server(kamerton, "-hf", REPOSITORY, "-c", 512) as server:
        assert "takes only text" in server.log and "future" in server.log
        server.json(CHAT, {"messages": [user("Hi")], "max_tokens": 1})


@pytest.mark.usefixtures("hub")
def test_models_on_demand_have_their_projectors(kamerton, seeing, tmp_path):  # noqa: F811
    model, projector = seeing
    files = dict.fromkeys(["named-Q8_0", "blind-Q8_0", "folder/any"], model)
    files |= dict.fromkeys(["mmproj-Named-F16", "mmproj-F16", "folder/mmproj-model"], projector)
    folder = link(tmp_path / "own", {f"{name}.gguf": path for name, path in files.items()})
    layers = {"model": model.read_bytes(), "projector": projector.read_bytes()}
    add_to_ollama(tmp_path / "ollama", "registry.ollama.ai/library/layered/1b", **layers)
    presets = tmp_path / "models.ini"
    presets.write_text(
        f"[beside]\nmodel = {model}\n[off]\nmodel = {model}\nmmproj-auto = false\n"
        f"[given]\nmodel = {folder / 'blind-Q8_0.gguf'}\nmmproj = {projector}\n"
    )
    expected = dict.fromkeys(["named-Q8_0", "folder", "layered:1b", "beside", "given"], True)
    expected |= {"blind-Q8_0": False, "off": False}
    with Server(kamerton, "--models-dir", folder, "--models-preset", presets, "-c", 512) as server:
        models = server.json("/v1/models")["data"]
        sees = {m["id"]: "image" in m["architecture"]["input_modalities"] for m in models}
        assert sees == expected
        for name in expected:
            body = {"model": name, "messages": [user([image_part(picture("red"))])], "n_predict": 1}
            assert server.send(CHAT, body).status == (200 if expected[name] else 400), name
