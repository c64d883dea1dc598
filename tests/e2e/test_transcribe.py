"""`kamerton transcribe`, on recordings that ffmpeg has encoded."""

import csv
import json
import os
import pty
import re
import shutil
import subprocess

import gguf
import pytest
from audio_support import GREEDY, JFK, cues, ffmpeg, words
from commands_support import refusal
from conftest import Program
from formats_support import finish_gguf

COPIES = {
    "8k.wav": ["-ar", 8000],
    "44k stereo.flac": ["-ar", 44100, "-ac", 2],
    "48k floats.wav": ["-ar", 48000, "-ac", 2, "-c:a", "pcm_f32le"],
    "vorbis.ogg": ["-c:a", "libvorbis"],
    "voice.opus": ["-c:a", "libopus", "-compression_level", 0],
    # With no header that gives its length.
    "variable.mp3": ["-q:a", 0, "-write_xing", 0],
    # An MP4 file has its index at the end.
    "aac.m4a": ["-c:a", "aac"],
    "browser.webm": ["-c:a", "libopus", "-compression_level", 0],
}


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """A speech model with no weights, for calls that must fail before they load it."""
    path = tmp_path_factory.mktemp("hollow") / "hollow.gguf"
    finish_gguf(gguf.GGUFWriter(path, "whisper"))
    return path


def test_every_copy_gives_the_same_words(kamerton, whisper_tiny, jfk, tmp_path):
    options = (word for name, flags in COPIES.items() for word in [*flags, tmp_path / name])
    ffmpeg("-i", jfk, *options)
    files = [jfk, jfk.with_suffix(".mp3"), *(tmp_path / name for name in COPIES)]
    result = kamerton("transcribe", "-m", whisper_tiny, *GREEDY, "-nt", *files)
    assert [words(line) for line in result.stdout.splitlines()] == [JFK] * len(files)
    seconds = [float(time) for time in re.findall(r"([\d.]+) s of audio", result.stderr)]
    assert seconds == pytest.approx([11] * len(files), abs=0.25)


def test_a_pattern_forbids_tokens(kamerton, whisper_tiny, jfk):
    flags = [*GREEDY, "-nt", "-d", 2600, "--suppress-regex", " ?[Ff]ellow"]
    text = kamerton("transcribe", "-m", whisper_tiny, *flags, "-ojf", "-of", "-", jfk).stdout
    tokens = [t["text"] for segment in json.loads(text)["transcription"] for t in segment["tokens"]]
    assert " my" in tokens and " fellow" not in tokens


@pytest.mark.parametrize("container", ["wav", "flac", "matroska"])
def test_a_pipe_whose_header_has_no_length(kamerton, whisper_tiny, jfk, container):
    audio = ffmpeg("-i", jfk, "-f", container, "-")
    result = kamerton("transcribe", "-m", whisper_tiny, *GREEDY, "-otxt", "-", input=audio)
    assert words(result.stdout.decode()) == JFK


def test_whisper_cli_writes_every_format(kamerton, whisper_tiny, jfk, tmp_path):
    (tmp_path / "whisper-cli").symlink_to(kamerton.path)
    stem = tmp_path / "речь 1"
    formats = ["-otxt", "-osrt", "-ovtt", "-ocsv", "-olrc", "-ojf", "-of", stem]
    result = Program(tmp_path / "whisper-cli")("-m", whisper_tiny, "-f", jfk, "-np", *formats)
    assert result.stderr == ""
    time = r"\d\d:\d\d:\d\d\.\d{3}"
    lines = [re.fullmatch(rf"\[{time} --> {time}\]  (.*)", x) for x in result.stdout.splitlines()]
    texts = [line[1] for line in lines]
    assert words("".join(texts)) == JFK

    stripped = [text.strip() for text in texts]
    assert stem.with_suffix(".txt").read_text().splitlines() == stripped
    assert [text.strip() for text in cues(stem.with_suffix(".srt"), "srt")] == stripped
    assert [text.strip() for text in cues(stem.with_suffix(".vtt"), "webvtt")] == stripped
    assert [text.strip() for text in cues(stem.with_suffix(".lrc"), "lrc")] == stripped
    rows = csv.DictReader(stem.with_suffix(".csv").read_text().splitlines())
    assert [row["text"] for row in rows] == texts

    document = json.loads(stem.with_suffix(".json").read_text())
    assert document["model"]["type"] == "tiny"
    assert document["model"]["audio"] == {"ctx": 1500, "state": 384, "head": 6, "layer": 4}
    assert document["params"]["language"] == document["result"]["language"] == "en"
    segments = document["transcription"]
    assert ["".join(token["text"] for token in s["tokens"]) for s in segments] == texts
    assert segments[0]["timestamps"]["from"] == "00:00:00,000"
    assert 10000 <= segments[-1]["offsets"]["to"] <= 11000


def test_other_files_go_on_after_a_bad_one(kamerton, whisper_tiny, jfk, tmp_path):
    empty, cut, good = (tmp_path / name for name in ["empty.wav", "cut.wav", "good.wav"])
    empty.touch()
    cut.write_bytes(jfk.read_bytes()[:90000])
    good.write_bytes(jfk.read_bytes())
    files = [empty, "-f", cut, tmp_path / "absent.wav", good]
    message = kamerton.error("transcribe", "-m", whisper_tiny, *GREEDY, "-otxt", *files)
    for cause in ["empty.wav is empty", "cut.wav is cut off after 2.8 s", "No such file", "3 of"]:
        assert cause in message
    assert words((tmp_path / "good.wav.txt").read_text()) == JFK
    assert words((tmp_path / "cut.wav.txt").read_text()).startswith("and so my fellow")
    assert not (tmp_path / "empty.wav.txt").exists()


def test_a_terminal_gets_a_progress_bar(kamerton, whisper_tiny, jfk):
    screen, child = pty.openpty()
    command = [kamerton.path, "transcribe", "-m", whisper_tiny, "-bs", "1", jfk]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=child, check=True)
    shown = os.read(screen, 65536).decode()
    os.close(child)
    os.close(screen)
    assert re.search(r"\[#+\] 100%  00:00:11 of 00:00:11\r", shown)
    assert "auto-detected language: en" in shown


def test_bench_times_the_encoder_and_the_decoder(kamerton, whisper_tiny):
    flags = ["-p", 8, "-n", 4, "-npl", "1,2", "-r", 1, "--no-warmup", "-o", "json"]
    rows = json.loads(kamerton("bench", "-m", whisper_tiny, *flags).stdout)
    assert {row["test"]: row["n_tokens"] for row in rows} == {
        "encode": 1500,
        "pp8": 8,
        "tg4": 4,
        "tg4 x2": 8,
    }
    for row in rows:
        assert row["avg_ts"] == pytest.approx(row["n_tokens"] / row["avg_ns"] * 1e9, rel=1e-3)


def test_inspect_describes_a_speech_model(kamerton, whisper_tiny):
    text = kamerton("inspect", whisper_tiny).stdout
    assert "4 in the encoder and 4 in the decoder, 384 wide" in text
    assert "kamerton transcribe" in text


def test_each_command_names_the_other_kind_of_model(kamerton, hollow, tiny, jfk):
    for command in [["run", "-p", "Hi"], ["perplexity", "-f", __file__]]:
        assert "`kamerton transcribe`" in refusal(kamerton, *command, "-m", hollow)
    for command in [
        ["transcribe", jfk, "-m"],
        ["serve", "--speech-model"],
        ["whisper-bench", "-m"],
    ]:
        assert "not a speech model" in refusal(kamerton, *command, tiny)
    assert "time them apart" in refusal(kamerton, "bench", "-m", f"{tiny},{hollow}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no recording was named"),
        (["a.wav", "-l", "klingon"], "one of Whisper's languages"),
        (["a.wav", "-dtw", "huge"], "large.v3.turbo"),
        (["a.wav", "--vad", "-vm", __file__], "is not whisper.cpp's Silero model"),
        (["a.wav", "-di"], "speakers are not told apart"),
        (["a.wav", "b.wav", "-otxt", "-of", "c", "-of", "./c"], "would both write ./c.txt"),
        (["-", "-otxt", "-osrt"], "stdout takes one format"),
        (["-"], "stdin is empty"),
        ([__file__], "is not a recording"),
    ],
)
def test_mistakes_are_named(kamerton, hollow, flags, message):
    assert message in refusal(kamerton, "transcribe", "-m", hollow, *flags)


def test_ffmpeg_opens_nothing_but_the_recording(kamerton, hollow, jfk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ffmpeg("-i", jfk, "other.aac")
    ffmpeg("-f", "lavfi", "-i", "color=size=16x16:duration=0.1", "-c:v", "ffv1", "mute.mkv")
    other = tmp_path / "other.aac"
    playlists = {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:11\n#EXTINF:11,\n{other}\n#EXT-X-ENDLIST\n",
        "list.ffconcat": "ffconcat version 1.0\nfile other.aac\n",
        "concat:other.aac": "not audio",
        "-i other.aac": "not audio",
    }
    # Had a sample come, the model would load, and the error would be about that.
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        message = refusal(kamerton, "transcribe", "-m", hollow, "-f", name)
        assert message.startswith(f"error: {name} is ") and "not a recording" in message
    assert "has no audio track" in refusal(kamerton, "transcribe", "-m", hollow, "mute.mkv")


def test_a_missing_module_is_named(kamerton, hollow, jfk, tmp_path):
    env = {"KAMERTON_MODULE_PATH": tmp_path}
    assert "install FFmpeg's" in refusal(kamerton, "transcribe", "-m", hollow, jfk, env=env)


def test_no_output_replaces_an_input(kamerton, hollow, jfk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["a", "a.txt"]:
        shutil.copy(jfk, name)
    shutil.copy(hollow, "model.json")
    (tmp_path / "link.srt").symlink_to("a")
    for flags in [
        ["a.txt", "-otxt", "-of", "./a"],
        ["a", "a.txt", "-otxt"],
        ["a", "-osrt", "-of", "link"],
        ["a", "-oj", "-of", "model"],
    ]:
        assert "is the input" in refusal(kamerton, "transcribe", "-m", "model.json", *flags)
