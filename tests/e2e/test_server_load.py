"""Large requests, replies and uploads: memory stays bounded, and every client is answered."""

import os
import re
import resource
import select
from pathlib import Path

import pytest
from audio_support import JFK, ffmpeg, words
from commands_support import run_script
from server_support import CHAT, Server, user, wait_until
from test_server_speech import FORM, TRANSCRIBE, form, part

SCORED = {"prompt": "a", "n": 64, "n_probs": 128, "temperature": 0}
MIB = 1 << 20


@pytest.fixture
def serve(kamerton, scripted):
    common = ["-m", scripted, "-c", 2048, "--metrics", "--no-disk-cache"]
    return lambda *flags, **options: Server(kamerton, *common, *flags, **options)


def memory(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{name}:\s*(\d+) kB", status)[1]) << 10


@pytest.mark.memory
def test_many_replies_share_their_prompt(serve):
    body = {"prompt": "word " * 800_000, "echo": True}
    with serve() as server:
        assert "exceeds" in server.refusal("/v1/completions", body)
        alone = memory(server, "VmHWM")
        assert "exceeds" in server.refusal("/v1/completions", body | {"n": 64})
        assert memory(server, "VmHWM") < 3 * alone


def test_replies_to_one_prompt_have_successive_seeds(scripted_server):
    def texts(**fields):
        body = {"prompt": ["a", "b"], "echo": True, "temperature": 99, "max_tokens": 9}
        body |= {"top_p": 1, "min_p": 0}
        return [
            c["text"] for c in scripted_server.json("/v1/completions", body | fields)["choices"]
        ]

    first, second = texts(seed=1), texts(seed=2)
    assert first != second
    assert texts(seed=1, n=2) == [first[0], second[0], first[1], second[1]]


def test_the_scores_in_one_answer_are_bounded(serve):
    with serve() as server:
        message = server.refusal("/completion", SCORED | {"n_predict": 140})
        assert "over 1048576 scores" in message and "stream" in message
        wait_until(lambda: server.metric("requests_total") == 64)
        assert len(server.json("/completion", SCORED | {"n_predict": 2})) == 64


@pytest.mark.memory
def test_a_reply_that_memory_cannot_hold_is_answered(serve):
    # Each further arena would bring 64 MiB that the cap counts as taken already.
    with serve(env={"MALLOC_ARENA_MAX": "1"}) as server:
        server.json("/completion", SCORED | {"n_predict": 1})
        size = memory(server, "VmSize")
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (size + 48 * MIB,) * 2)
        assert "out of memory" in server.refusal("/completion", SCORED | {"n_predict": 120}, 503)
        assert server.json("/completion", {"prompt": "@count@"})["content"] == "one two"


def test_health_waits_for_no_worker(serve, tmp_path):
    loops = "{% for a in range(turns) %}{% for b in range(turns) %}{% endfor %}{% endfor %}"
    (tmp_path / "t").write_text("{% if turns %}" + loops + "{% endif %}{{ messages[0].content }}")
    body = {"messages": [user("@count@")], "chat_template_kwargs": {"turns": 1500}}
    with serve("--chat-template-file", tmp_path / "t") as server:
        busy = [server.start(CHAT, body) for _ in range(8)]
        assert server.json("/health") == {"status": "ok"}
        # Behind them in the four workers' queue, it would have followed five of the answers.
        assert len(select.select([connection.sock for connection in busy], [], [], 0)[0]) < 3
        assert [connection.getresponse().status for connection in busy] == [200] * 8


@pytest.fixture(scope="module")
def speech_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "random.bin"
    run_script("scripts/synth_whisper.py", "tiny", "F16", path, "--layers=1")
    yield path
    path.unlink()


def spools(server, folder):
    """The status of each of the server's open files in that folder."""
    found = []
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        if os.path.realpath(link).startswith(str(folder)):
            found.append(link.stat())
    return found


@pytest.mark.memory
def test_an_upload_waits_in_a_private_file_with_no_name(kamerton, speech_model, tmp_path):
    # The field after the recording shows that the form was read to its end.
    body = part("name=file", os.urandom(MIB) * 100) + form(temperature=2)
    with Server(kamerton, "-m", speech_model, "--no-warmup", "--tmp-dir", tmp_path) as server:
        before = memory(server, "VmHWM")
        assert "`temperature` must be at most 1" in server.refusal(TRANSCRIBE, body, headers=FORM)
        assert memory(server, "VmHWM") < before + 40 * MIB

        leaving = server.start(TRANSCRIBE, body[: 3 * MIB], FORM | {"Content-Length": len(body)})
        (file,) = wait_until(lambda: spools(server, tmp_path))
        assert file.st_mode & 0o777 == 0o600
        wait_until(lambda: not list(tmp_path.iterdir()))
        leaving.close()
        wait_until(lambda: not spools(server, tmp_path))

        tmp_path.rmdir()
        assert "--tmp-dir" in server.refusal(TRANSCRIBE, body[: 3 * MIB], 503, headers=FORM)


def test_four_minutes_of_wav_are_transcribed(kamerton, whisper_tiny, jfk, tmp_path):
    ffmpeg("-i", jfk, "-af", "adelay=229s:all=1", "-ar", 44100, "-ac", 2, tmp_path / "long.wav")
    audio = (tmp_path / "long.wav").read_bytes()
    assert len(audio) > 41e6
    with Server(kamerton, "-m", whisper_tiny, "--no-warmup") as server:
        answer = server.send("/inference", form(audio, language="en", offset_t=229000), FORM)
        assert answer.status == 200 and words(answer.json()["text"]) == JFK
