"""LFM2.5-Audio with random weights, against Liquid's own package."""

import base64
import io
import shutil
import struct
import wave
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from commands_support import refusal, rewrite
from formats_support import edit_json
from mock_hub import REPOSITORY, MockHub
from openai import OpenAI
from server_support import Server
from voice_support import AUDIO_START, END_CODE, IN_TURNS, TEXT_END, Oracle

UK_MALE = "Perform TTS. Use the UK male voice."
SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"
FRAME = 1920
# The caches hold 16-bit floats, which keep three digits.
CLOSE = 2e-3


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tmp_path_factory.mktemp("lfm2-audio")


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module")
def model(kamerton, oracle, checkpoint, tmp_path_factory):
    """The first of the four files."""
    path = tmp_path_factory.mktemp("voice") / "voice-F32.gguf"
    kamerton("convert", checkpoint, path, "F32")
    return path


def beside(model, prefix):
    return model.with_name(f"{prefix}-{model.name}")


@pytest.fixture(scope="module")
def server(kamerton, model):
    with Server(kamerton, "-m", model, "-mm", beside(model, "mmproj"), "-c", 2048) as running:
        yield running


@pytest.fixture(params=["CPU", "reference", pytest.param("OpenCL0", marks=pytest.mark.opencl)])
def device(request):
    if request.param == "OpenCL0":
        request.getfixturevalue("opencl")
    return request.param


def samples_of(pcm):
    return np.frombuffer(pcm, "<i2").astype(np.float32) / 32768


def read_wav(data, rate=24000):
    with wave.open(io.BytesIO(data)) as file:
        assert (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, rate)
        pcm = file.readframes(file.getnframes())
        assert len(pcm) == 2 * file.getnframes()
        return pcm


@dataclass
class Recording:
    samples: np.ndarray
    path: Path

    def part(self):
        data = base64.b64encode(self.path.read_bytes()).decode()
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


@pytest.fixture
def record(jfk, tmp_path):
    """`record(n)` is n samples of speech."""

    def cut(count):
        pcm = read_wav(jfk.read_bytes(), 16000)[16000:][: 2 * count]
        path = tmp_path / f"{count}.wav"
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 16000, count, "NONE", ""))
            file.writeframes(pcm)
        return Recording(samples_of(pcm), path)

    return cut


@dataclass
class Speech:
    text: str
    frames: list
    samples: np.ndarray


@pytest.fixture
def speak(kamerton, model, tmp_path):
    def run(*arguments):
        sound, codes = tmp_path / "sound.wav", tmp_path / "codes.txt"
        outputs = ("-o", sound, "--codes", codes)
        text = kamerton(
            "speak", "-m", model, "-t", 1, "--audio-temp", 0, *outputs, *arguments, input=b""
        )
        frames = [[int(code) for code in line.split()] for line in codes.read_text().splitlines()]
        return Speech(text.stdout.decode(), frames, samples_of(read_wav(sound.read_bytes())))

    return run


def assert_close(ours, theirs, tolerance=CLOSE):
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def test_the_encoder_matches(built, oracle, model, record, device):
    """The last token has from one frame to eight, and the shortest recording has only two."""
    recordings = [record(count) for count in (170, 1280, 1600, 1920, 2250, 3800, 48000)]
    paths = [recording.path for recording in recordings]
    output = built("tower_driver")(model, beside(model, "mmproj"), device, 0, 0, *paths, input=b"")
    stream = io.BytesIO(output.stdout)
    for recording in recordings:
        records = [stream.read(struct.unpack("I", stream.read(4))[0]) for _ in range(6)]
        theirs = oracle.encode(recording.samples).numpy()
        assert_close(np.frombuffer(records[2], np.float32), theirs.ravel(), 1e-4)


def test_a_reading_matches(oracle, speak, device):
    """It is longer than the detokenizer's window, and than its ring of pages."""
    ours = speak(
        "-p", "Good morning.", "--voice", "uk_male", "-n", 50, "--ignore-eos", "-dev", device
    )
    tokens, frames = oracle.generate(
        oracle.prompt(UK_MALE, "Good morning."), 51, ours.frames, reads=True
    )
    assert tokens == [AUDIO_START] and ours.frames == frames
    assert_close(ours.samples, oracle.sound(frames))


def test_a_reading_ends_with_its_speech(oracle, speak):
    ours = speak("-p", "Good morning.", "--voice", "uk_male")
    assert [frame[0] for frame in ours.frames].index(END_CODE) == len(ours.frames) - 1
    assert_close(ours.samples, oracle.sound(ours.frames))


@pytest.mark.parametrize("system", [IN_TURNS, UK_MALE], ids=["interleaved", "sequential"])
def test_answers_match(oracle, model, speak, record, system):
    heard, said = [], []
    for text, recording in (("Why?", record(9000)), ("Listen: ", record(20000))):
        ours = speak("-sys", system, "-p", text, "--audio", recording.path,
                     "-mm", beside(model, "mmproj"), "-n", 70)  # fmt: skip
        prompt = oracle.prompt(system, text, recording.samples)
        tokens, frames = oracle.generate(prompt, 70, ours.frames, in_turns=system == IN_TURNS)
        assert ours.text == oracle.processor.text.decode(tokens, skip_special_tokens=True) + "\n"
        assert ours.frames == frames
        assert_close(ours.samples, oracle.sound(frames))
        heard += frames
        said += tokens
    assert (TEXT_END if system == IN_TURNS else AUDIO_START) in said
    assert [END_CODE] * 8 in heard


def test_a_pipe_gets_what_a_file_does(kamerton, model, tmp_path):
    arguments = ("speak", "-m", model, "-t", 1, "-n", 6, "-s", 3, "--ignore-eos")
    kamerton(*arguments, "-p", "Hello", "-o", tmp_path / "sound.wav")
    whole = read_wav((tmp_path / "sound.wav").read_bytes())
    assert len(whole) == 2 * 6 * FRAME
    assert kamerton(*arguments, "--format", "pcm", input=b"Hello\n").stdout == whole
    piped = kamerton(*arguments, input=b"Hello").stdout
    assert piped.startswith(b"RIFF\xff\xff\xff\xff") and piped[44:] == whole
    assert kamerton(*arguments, "-s", 4, input=b"Hello").stdout != piped


READING = {"input": "Good morning.", "voice": "uk_male", "max_tokens": 12, "ignore_eos": True}
GREEDY = {"audio_temperature": 0, "temperature": 0}


def test_streamed_speech_is_the_whole(server, speak):
    body = READING | {"seed": 1}
    whole = server.send(SPEECH, body | {"stream": False})
    assert whole.headers["Content-Type"] == "audio/wav"
    pcm = read_wav(whole.body)

    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    with client.audio.speech.with_streaming_response.create(
        model="", input="", voice="", response_format="pcm", extra_body=body
    ) as response:
        assert response.headers["Transfer-Encoding"] == "chunked"
        assert response.read() == pcm

    *deltas, done = server.events(SPEECH, body | {"stream_format": "sse", "response_format": "pcm"})
    pieces = [base64.b64decode(delta["audio"]) for delta in deltas]
    assert b"".join(pieces) == pcm
    assert [len(piece) // 2 for piece in pieces] == [FRAME - 480, *[FRAME] * 11, 480]
    assert (done["type"], done["usage"]["output_tokens"]) == ("speech.audio.done", 12)

    greedy = server.send(SPEECH, READING | GREEDY | {"response_format": "pcm"}).body
    spoken = speak("-p", "Good morning.", "--voice", "uk_male", "-n", 12, "--ignore-eos")
    assert_close(samples_of(greedy), spoken.samples)


def test_a_model_that_speaks_is_listed_so_before_it_is_loaded_too(kamerton, server, model):
    with Server(kamerton, "--models-dir", model.parent) as on_demand:
        for running, name in [(server, model.name), (on_demand, model.stem)]:
            listed = running.json(f"/v1/models/{name}")
            assert listed["architecture"]["output_modalities"] == ["text", "audio"]


def test_a_chat_hears_and_speaks(server, model, speak, record):
    recording = record(9000)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Why?"}, recording.part()]}]
    request = {"model": "", "messages": messages, "modalities": ["text", "audio"], "max_tokens": 30}
    create = OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
    message = create(**request, extra_body=GREEDY).choices[0].message
    pcm = read_wav(base64.b64decode(message.audio.data))
    spoken = speak(
        "-p", "Why?", "--audio", recording.path, "-mm", beside(model, "mmproj"), "-n", 30
    )
    assert message.content + "\n" == message.audio.transcript + "\n" == spoken.text
    assert_close(samples_of(pcm), spoken.samples)

    deltas = [chunk.choices[0].delta for chunk in create(**request, stream=True, extra_body=GREEDY)]
    sounds = [delta.to_dict()["audio"]["data"] for delta in deltas if "audio" in delta.to_dict()]
    assert "".join(delta.content or "" for delta in deltas) == message.content
    assert len(sounds) > 2 and b"".join(map(base64.b64decode, sounds)) == pcm

    later = [*messages, message.to_dict(), {"role": "user", "content": "And?"}]
    assert create(**request | {"messages": later}).usage.prompt_tokens_details.cached_tokens > 0


def test_a_transcript_matches(server, oracle, record):
    recording = record(30000)
    messages = [
        {"role": "system", "content": "Perform ASR."},
        {"role": "user", "content": [recording.part()]},
    ]
    body = {"messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
    (scores,) = server.json(CHAT, body)["choices"][0]["logprobs"]["content"]
    theirs = oracle.score(oracle.prompt("Perform ASR.", recording.samples))
    for likely in scores["top_logprobs"]:
        assert likely["logprob"] == pytest.approx(theirs[likely["id"]], abs=5e-3)


@pytest.mark.parametrize("context", [2048, 192], ids=["together", "with pauses"])
def test_requests_batch(kamerton, model, context):
    """Speech, text and prompts share steps. A reply that is pre-empted goes on where it was."""
    readings = [
        READING | {"input": "o" * count, "instructions": "", "max_tokens": 130, "audio_top_k": 1}
        for count in (1, 2, 3)
    ]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99, "ignore_eos": True}
    calls = [(SPEECH, body | {"response_format": "pcm"}) for body in readings]
    calls.append((CHAT, chat | GREEDY))
    with Server(kamerton, "-m", model, "-c", context, "-np", 4, "--metrics") as server:
        alone = [server.send(*call) for call in calls]
        steps = server.metric("n_decode_total")
        with ThreadPoolExecutor(len(calls)) as pool:
            together = list(pool.map(lambda call: server.send(*call), calls))
        assert server.metric("n_decode_total") - steps < 0.8 * steps
        assert ("pauses" in server.log) == (context == 192)
    for first, second in zip(alone[:-1], together[:-1], strict=True):
        assert_close(samples_of(second.body), samples_of(first.body))
    assert together[-1].json()["choices"] == alone[-1].json()["choices"]


def test_bad_requests_are_refused(server, scripted_server, record):
    for fields, cause in (
        ({"voice": "alloy"}, "choose one of: us_male"),
        ({"input": " "}, "no text to read"),
        ({"response_format": "ogg"}, "response_format"),
        ({"speed": 2}, "speed"),
        ({"audio_temperature": -1}, "audio_temperature"),
        ({"ignore_eos": False, "grammar": 'root ::= "a"'}, "grammar"),
    ):
        assert cause in server.refusal(SPEECH, READING | fields)
    assert "cannot speak" in scripted_server.refusal(SPEECH, READING)

    def asking(content):
        return {"messages": [{"role": "user", "content": content}]}

    aloud = asking("Hi") | {"modalities": ["audio"], "audio": {"format": "wav"}, "stream": True}
    assert "must be pcm16" in server.refusal(CHAT, aloud)
    recording = record(9000)
    recording.path.write_bytes(b"not a recording")
    assert "messages[0].content[0]" in server.refusal(CHAT, asking([recording.part()]))
    with wave.open(str(recording.path), "wb") as file:
        file.setparams((1, 1, 1000, 0, "NONE", ""))
        file.writeframes(bytes(301_000))
    assert "longer than 300 seconds" in server.refusal(CHAT, asking([recording.part()]))


def test_wrong_files_are_refused(kamerton, model, tiny, tmp_path):
    vocoder, detokenizer = beside(model, "vocoder"), beside(model, "tokenizer")
    alone = shutil.copy(model, tmp_path / "alone.gguf")
    unbounded = rewrite(detokenizer, tmp_path / "d.gguf", {"lfm2.attention.sliding_window": None})

    def narrow(tensors):
        tensors["depth_linear.weight"] = tensors["depth_linear.weight"][:, :64].copy()

    other = rewrite(vocoder, tmp_path / "v.gguf", edit_tensors=narrow)
    for arguments, cause in (
        (("-m", alone), "has no voice beside it"),
        (("-m", alone, "-mv", vocoder), "give the tokenizer-*.gguf too"),
        (("-m", model, "-mv", detokenizer), "is no vocoder"),
        (("-m", model, "--tts-speaker-file", vocoder), "is no detokenizer"),
        (("-m", model, "--tts-speaker-file", unbounded), "sliding_window"),
        (("-m", model, "-mv", other), "a model 64 wide, and this one is 96 wide"),
        (("-m", tiny, "-mv", vocoder, "--tts-speaker-file", detokenizer), "llama model is none"),
        (("-m", model, "-o", vocoder), "input"),
    ):
        assert cause in refusal(kamerton, "speak", "-p", "Hi", *arguments)


def test_other_encoders_are_not_converted(kamerton, oracle, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "other")
    edit_json(folder / "config.json", encoder=vars(oracle.model.conf.encoder) | {"xscaling": True})
    assert "xscaling" in refusal(kamerton, "convert", "--mmproj", folder, tmp_path / "m.gguf")


@pytest.mark.parametrize("form", ["GGUF", "safetensors"])
def test_a_repository_brings_its_parts(
    kamerton, model, checkpoint, record, monkeypatch, tmp_path, form
):
    folder = model.parent if form == "GGUF" else checkpoint
    files = [path for path in folder.rglob("*") if path.is_file()]
    monkeypatch.setattr(MockHub, "commit", "c" * 40)  # Its own hashes every file at each request.
    with MockHub() as hub:
        hub.become_the_hub(monkeypatch, tmp_path)
        hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        arguments = ("--audio", record(9000).path, "-n", 20, "-t", 1, "--ignore-eos")
        assert len(kamerton("speak", "-hf", REPOSITORY, *arguments, input=b"").stdout) > 2 * FRAME
        (listed,) = [line for line in kamerton("list").stdout.splitlines() if REPOSITORY in line]
        kamerton("rm", listed.split()[0])
    assert not [path for path in (tmp_path / "cache").rglob("*.gguf") if path.exists()]
