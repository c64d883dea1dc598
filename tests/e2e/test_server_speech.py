"""The audio routes, with the official `openai` package and with forms written by hand."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from audio_support import JFK, cues, ffmpeg, words
from commands_support import run_script
from conftest import Program
from server_support import CHAT, Server, cued, wait_until

TRANSCRIBE = "/v1/audio/transcriptions"
FORM = {"Content-Type": 'multipart/form-data; charset=utf-8; boundary="edge"'}


def form(audio=None, **fields):
    parts = [(f'name="{name}"', str(value).encode()) for name, value in fields.items()]
    if audio is not None:
        parts.append(('filename="a; name=b.wav"; name="file"', audio))
    return b"".join(part(*each) for each in parts) + b"--edge--\r\n"


def part(parameters, content):
    header = f"--edge\r\nContent-Disposition: form-data; {parameters}\r\n\r\n"
    return header.encode() + content + b"\r\n"


@pytest.fixture(scope="module")
def both(kamerton, scripted, whisper_tiny):
    flags = ["-c", 256, "--no-disk-cache", "--metrics", "--max-queue", 1, "-np", 3]
    with Server(kamerton, "-m", scripted, "--speech-model", whisper_tiny, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(both):
    return openai.OpenAI(
        base_url=f"{both.url}/v1", api_key="key", max_retries=0, _strict_response_validation=True
    )


def test_the_sdk_reads_every_format(client, jfk, tmp_path):
    def ask(**fields):
        mp3 = jfk.with_suffix(".mp3")
        return client.audio.transcriptions.create(file=mp3, model="whisper-1", **fields)

    reply = ask()
    assert words(reply.text) == JFK and reply.usage.type == "duration"
    assert ask(response_format="text", language="en") == reply.text + "\n"
    for name, kind in [("srt", "srt"), ("vtt", "webvtt")]:
        (tmp_path / name).write_text(ask(response_format=name, language="en"))
        assert words(" ".join(cues(tmp_path / name, kind))) == JFK

    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.text) == ("english", reply.text)
    assert verbose.duration == pytest.approx(11, abs=0.2)
    assert verbose.segments[0].start == pytest.approx(0.3, abs=0.05)
    assert 10 <= verbose.segments[-1].end <= verbose.duration

    *deltas, done = ask(stream=True, language="en")
    assert "".join(event.delta for event in deltas) == done.text == reply.text


def test_both_dialects_time_words(client, both, jfk):
    reply = client.audio.transcriptions.create(
        file=jfk, model="any", response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert " ".join(word.word.lower() for word in reply.words) == JFK
    # The speaker pauses from 2.2 s to 3.3 s, after "Americans".
    assert reply.words[4].start < 2.2 < 3.3 < reply.words[5].end

    body = form(jfk.read_bytes(), response_format="verbose_json", max_len=30, split_on_word=1)
    segments = both.send("/inference", body, FORM).json()["segments"]
    for segment in segments:
        assert "".join(word["word"] for word in segment["words"]) == segment["text"]
        assert len(segment["text"]) <= 30
    times = [(word["start"], word["end"]) for segment in segments for word in segment["words"]]
    assert times == [(word.start, word.end) for word in reply.words]


def test_recordings_at_once_get_the_text_that_each_gets_alone(both, jfk):
    clips = [ffmpeg("-i", jfk, "-t", seconds, "-f", "wav", "-") for seconds in [2.3, 7.7, 11]]

    def transcribe(clip):
        return words(both.send(TRANSCRIBE, form(clip, language="en"), FORM).json()["text"])

    alone = list(map(transcribe, clips))
    assert len(set(map(str, alone))) == len(clips)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(transcribe, clips * 2)) == alone * 2


def test_the_sdk_translates(client, jfk):
    reply = client.audio.translations.create(file=jfk, model="any", response_format="verbose_json")
    assert reply.task == "translate" and "what your country can do for you" in words(reply.text)


def test_both_models_are_listed(client, both, whisper_tiny):
    assert [model.id for model in client.models.list()] == ["scripted.gguf", whisper_tiny.name]
    assert client.models.retrieve(whisper_tiny.name).id == whisper_tiny.name


def test_a_recording_that_is_cut_off_is_refused(both, jfk):
    body = form(jfk.read_bytes()[:32078], language="en")
    assert "cut off after 1.0 s" in both.refusal(TRANSCRIBE, body, headers=FORM)


def test_a_prompt_may_be_saved_in_any_usual_way(both, jfk):
    def score(prompt):
        fields = {"language": "en", "response_format": "verbose_json", "duration": 2600}
        answer = both.send("/inference", form(jfk.read_bytes(), prompt=prompt, **fields), FORM)
        return answer.json()["segments"][0]["avg_logprob"]

    assert score("\ufeffHello,\r\nall\rof you.") == score("Hello,\nall\nof you.") != score("1961")


@pytest.fixture
def idle(kamerton, tmp_path):
    """A server whose model never runs, so that it is quick under sanitizers too."""
    model = tmp_path / "random.bin"
    run_script("scripts/synth_whisper.py", "tiny", "F16", model, "--layers=1")
    with Server(kamerton, "-m", model, "--no-warmup", "--max-upload", 2) as server:
        yield server


def test_mistakes_get_a_4xx_that_names_the_cause(idle, jfk):
    audio = jfk.read_bytes()
    for path, body, message in [
        (TRANSCRIBE, form(model="x"), "`file` is missing"),
        (TRANSCRIBE, form(b""), "`file` is empty"),
        (TRANSCRIBE, form(b"", stream="true"), "`file` is empty"),
        (TRANSCRIBE, form(b"Dear Sir"), "not a recording"),
        (TRANSCRIBE, form(audio)[:-20], "cut off before its last boundary"),
        (TRANSCRIBE, b"", "lacks the boundary"),
        (TRANSCRIBE, b"--edge\r\nno header\r\n--edge--", "no blank line"),
        (TRANSCRIBE, b"--edge\r\n\r\n\r\n--edge--", "no Content-Disposition"),
        (TRANSCRIBE, part("name=file", audio) + form(audio), "two parts named"),
        (TRANSCRIBE, part("name=prompt", b"\xe9") + form(audio), "not UTF-8"),
        (TRANSCRIBE, part("name=a", b"") * 200 + form(audio), "over 128 parts"),
        (TRANSCRIBE, form(upload="x" * 70000), "a recording goes in `file`"),
        (TRANSCRIBE, form(audio, language="klingon"), "klingon"),
        (TRANSCRIBE, form(audio, temperature="warm"), "`temperature` must be a number"),
        (TRANSCRIBE, form(audio, temperature=2), "at most 1"),
        (TRANSCRIBE, form(audio, response_format="pdf"), "must be one of"),
        (TRANSCRIBE, form(audio, response_format="srt", stream="true"), "only text"),
        (TRANSCRIBE, form(audio, **{"timestamp_granularities[]": "word"}), "to be verbose_json"),
        (TRANSCRIBE, form(audio, **{"timestamp_granularities[]": "letter"}), "must be one of"),
        ("/inference", form(audio, vad="true"), "--vad-model"),
        ("/inference", form(audio, beam_size=99), "99"),
        ("/inference", form(audio, diarize=1), "`diarize` is not supported"),
    ]:
        assert message in idle.refusal(path, body, headers=FORM)
    assert "multipart/form-data" in idle.refusal(TRANSCRIBE, {"file": "a.wav"})
    assert "over 2.00 MiB" in idle.refusal(TRANSCRIBE, form(audio * 6), 413, headers=FORM)


def test_a_long_recording_holds_up_no_chat_and_stops_when_its_client_leaves(both, jfk):
    # A quarter of an hour.
    short = ffmpeg("-i", jfk, "-b:a", "12k", "-f", "adts", "-")
    before = {name: both.metric(name) for name in ["audio_seconds_total", "recordings_total"]}
    connections = [both.start(TRANSCRIBE, form(short * 80), FORM) for _ in range(4)]
    wait_until(lambda: both.metric("recordings_unfinished") == 4)
    assert "--max-queue" in both.refusal(TRANSCRIBE, form(short), 503, headers=FORM)
    assert both.json(CHAT, cued("@count@"))["choices"][0]["message"]["content"] == "one two"
    for connection in connections:
        connection.close()
    wait_until(lambda: both.metric("recordings_total") == before["recordings_total"] + 4)
    assert both.metric("recordings_cancelled_total") == 4
    assert both.metric("audio_seconds_total") < before["audio_seconds_total"] + 800


def test_whisper_server_as_llama_swap_starts_it(kamerton, whisper_tiny, jfk, tmp_path):
    (tmp_path / "whisper-server").symlink_to(kamerton.path)
    flags = ["-m", whisper_tiny, "--request-path", TRANSCRIBE, "--inference-path", "", "-on", 2]
    with Server(Program(tmp_path / "whisper-server"), *flags, "--api-key", "k") as server:
        assert server.send(TRANSCRIBE + "/").status == 200
        assert server.send(TRANSCRIBE, form(b""), FORM).status == 401
        body = form(jfk.read_bytes(), response_format="srt", duration=2600)
        answer = server.send(TRANSCRIBE, body, FORM | {"X-Api-Key": "k"})
        number, _, text = answer.body.decode().splitlines()[:3]
        assert (number, words(text)) == ("3", "and so my fellow americans")


def test_whisper_server_answers_and_drains(kamerton, whisper_tiny, jfk, tmp_path):
    (tmp_path / "whisper-server").symlink_to(kamerton.path)
    flags = ["-m", whisper_tiny, "-nf", "--convert", "--inference-path", "/asr", "--metrics"]
    with Server(Program(tmp_path / "whisper-server"), *flags) as server:
        assert server.json("/health") == {"status": "ok"}
        assert "only a speech model" in server.refusal(CHAT, cued("@count@"))
        body = form(
            jfk.read_bytes(), temperature="0.0", temperature_inc="0.2", no_timestamps="true"
        )
        text = server.send("/inference", body, FORM).json()["text"]
        assert words(text) == JFK and text.startswith(" ") and text.endswith("\n")

        body = form(jfk.read_bytes(), response_format="srt", offset_n=4, duration=2600, beam_size=5)
        connection = server.start("/asr", body, FORM)
        wait_until(
            lambda: server.metric("recordings_unfinished") or server.metric("recordings_total") == 2
        )
        server.process.send_signal(signal.SIGTERM)
        number, _, text = connection.getresponse().read().decode().splitlines()[:3]
        connection.close()
        assert (number, words(text)) == ("5", "and so my fellow americans")


def test_a_server_with_no_speech_model_says_so(scripted_server):
    assert "--speech-model" in scripted_server.refusal(TRANSCRIBE, form(b"RIFF"), headers=FORM)
