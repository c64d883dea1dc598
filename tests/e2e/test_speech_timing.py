"""When things are said: the edges of cues, voice activity detection, and sound that comes live."""

import json
import struct
import subprocess

import numpy as np
import pytest
from audio_support import GREEDY, JFK, STORY, play_music, read_aloud, with_pauses, words
from commands_support import refusal
from whisper_support import RATE, as_wav, drive, read_samples, write_silero


@pytest.fixture(scope="module")
def clips():
    return [read_aloud(text) for text in STORY]


@pytest.fixture(scope="module")
def silero():
    import torch

    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # The package changes it.
    return silero_vad


@pytest.fixture(scope="module")
def detector(silero):
    """The makers' model, with its convolutions rounded as whisper.cpp's file has them."""
    model = silero.load_silero_vad()
    for values in model.state_dict().values():
        if values.ndim == 3:
            values.copy_(values.half())
    return model


@pytest.fixture(scope="module")
def vad_file(detector, tmp_path_factory):
    return write_silero(detector.state_dict(), tmp_path_factory.mktemp("vad") / "silero.bin")


@pytest.fixture(scope="module")
def transcribe(kamerton, whisper_tiny):
    """The texts of a recording's segments, and their times."""

    def run(samples, *flags):
        command = ["transcribe", "-m", whisper_tiny, *GREEDY, *flags, "-oj", "-"]
        found = json.loads(kamerton(*command, input=as_wav(samples)).stdout)["transcription"]
        times = [list(part["offsets"].values()) for part in found]
        return [words(part["text"]) for part in found], np.array(times)

    return run


def test_cues_start_and_end_with_the_speech(transcribe, clips):
    audio, edges = with_pauses(clips, [2, 3, 1.5, 4])
    texts, times = transcribe(audio)
    assert texts == list(map(words, STORY))
    np.testing.assert_allclose(times, edges, atol=150)


def test_the_detector_gives_its_makers_probabilities(built, detector, vad_file, jfk):
    import torch

    audio = np.concatenate([read_samples(jfk), play_music(2)]).astype("f4")
    expected = detector.audio_forward(torch.tensor(audio)[None], RATE)[0]
    np.testing.assert_allclose(drive(built, "vad", vad_file, samples=audio), expected, atol=1e-4)


@pytest.mark.parametrize("settings", [(0.5, 250, 100, 30), (0.9, 700, 30, 0), (0.3, 0, 900, 120)])
def test_the_same_speech_is_kept(built, silero, detector, vad_file, jfk, settings):
    import torch

    audio = read_samples(jfk)
    names = ["threshold", "min_speech_duration_ms", "min_silence_duration_ms", "speech_pad_ms"]
    found = silero.get_speech_timestamps(
        torch.tensor(audio), detector, **dict(zip(names, settings, strict=True))
    )
    expected = []
    for part in found:
        # Pauses of up to 0.4 s stay.
        joins = expected and part["start"] - expected[-1] <= 0.4 * RATE
        expected = [*expected[:-1], part["end"]] if joins else [*expected, *part.values()]
    assert len(expected) >= 4
    assert drive(built, "speech", vad_file, *settings, samples=audio).tolist() == expected


def test_times_with_the_detector_are_the_recordings(transcribe, clips, vad_file):
    audio, edges = with_pauses(clips, [1, 40, 2, 70])
    audio[10 * RATE : 30 * RATE] += play_music(20)
    texts, times = transcribe(audio, "--vad", "-vm", vad_file, "-ot", 6000)
    assert texts == list(map(words, STORY[1:]))
    np.testing.assert_allclose(times, edges[1:], atol=400)

    texts, times = transcribe(audio, "--vad", "-vm", vad_file, "-d", 6000, "-vmsd", 1.5)
    assert " ".join(texts) == words(STORY[0]) and np.diff(times).max() <= 1500


def test_the_detector_explains_itself(kamerton, whisper_tiny, vad_file, jfk, tmp_path):
    command = ["transcribe", "-m", whisper_tiny, "--vad"]
    result = kamerton(*command, "-vm", vad_file, "-", input=as_wav(play_music(3)))
    assert not result.stdout and b"detector found no speech" in result.stderr
    assert "--vad-model" in refusal(kamerton, *command, jfk)
    whole = vad_file.read_bytes()
    for contents, message in [
        (whole[:-1], "truncated"),
        (whole[:30] + struct.pack("<i", 256) + whole[34:], "the length of a chunk is 256"),
        (whole.replace(b"weight_hh", b"weight_xx"), 'no tensor "decoder.rnn.weight_hh"'),
    ]:
        (tmp_path / "bad.bin").write_bytes(contents)
        assert message in refusal(kamerton, *command, "-vm", tmp_path / "bad.bin", jfk)


@pytest.mark.parametrize("detects", [False, True])
def test_live_text_follows_the_speech(built, whisper_tiny, clips, vad_file, detects):
    # Without the detector, there is no pause for longer than a live window may grow.
    audio, edges = with_pauses(clips[:2], [3, 5]) if detects else with_pauses(clips * 2, [0.1] * 8)
    models = [whisper_tiny, vad_file] if detects else [whisper_tiny]
    output = built("whisper_driver")("live", *models, input=audio.astype("f4").tobytes()).stdout
    *numbers, texts = zip(
        *(line.split(" ", 3) for line in output.decode().splitlines()), strict=True
    )
    arrived, starts, ends = np.array(numbers, int)
    assert words("".join(texts)) == words(" ".join((STORY * 2)[: len(edges)]))
    assert (arrived - starts).max() <= 4000
    assert [starts[0], ends[-1]] == pytest.approx([edges[0, 0], edges[-1, 1]], abs=400)


def test_a_pipe_that_stays_open_gets_its_text(kamerton, whisper_tiny, jfk):
    header = as_wav([])[:40] + struct.pack("<I", 0xFFFFFFFF)
    sound = as_wav(read_samples(jfk))[44:] + bytes(2 * RATE)
    command = [
        "timeout",
        120,
        kamerton.path,
        "transcribe",
        "-m",
        whisper_tiny,
        *GREEDY,
        "-d",
        14000,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*map(str, command), "-"], **pipes) as process:
        process.stdin.write(header + sound)
        text = ""
        while words(text) != JFK:
            line = process.stdout.readline()
            assert line, text
            text += line.decode()
        # It ends at its duration, though the pipe neither ends nor sends more.
        process.stdin.write(bytes(6 * RATE))
        assert process.wait() == 0
