"""Recordings in which speech is easily lost or misplaced."""

import json
import struct

import numpy as np
import openai
import pytest
from audio_support import GREEDY, JFK, ffmpeg, play_music, speak, words
from server_support import Server
from whisper_support import RATE, as_wav, read_samples

GERMAN = (
    "Guten Morgen, meine Damen und Herren. Heute sprechen wir über das Wetter in Deutschland. "
    "Es ist sehr kalt, und die Kinder gehen nicht in die Schule."
)


@pytest.fixture(scope="module")
def transcribe(kamerton, whisper_tiny):
    def run(*arguments, **options):
        return kamerton("transcribe", "-m", whisper_tiny, *arguments, **options)

    return run


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
def test_cues_follow_a_videos_clock_and_its_default_track(transcribe, jfk, tmp_path, suffix):
    video = tmp_path / f"video.{suffix}"
    inputs = ["-f", "lavfi", "-i", "color=size=16x16:rate=2:duration=20"]
    inputs += ["-f", "lavfi", "-i", "sine=duration=3", "-itsoffset", 5, "-i", jfk]
    tracks = ["-map", 0, "-map", 1, "-map", 2, "-disposition:a:0", 0, "-disposition:a:1", "default"]
    ffmpeg(*inputs, *tracks, "-c:v", "mpeg4", "-c:a", "aac", "-aac_coder", "fast", video)
    cues = json.loads(transcribe(*GREEDY, "-oj", "-of", "-", video).stdout)["transcription"]
    assert words("".join(cue["text"] for cue in cues)) == JFK
    assert cues[0]["offsets"]["from"] == pytest.approx(5000, abs=600)
    assert cues[-1]["offsets"]["to"] == pytest.approx(16000, abs=1000)


def test_stereo_whose_channels_cancel(transcribe, jfk):
    audio = ffmpeg("-i", jfk, "-af", "pan=stereo|c0=c0|c1=-1*c0", "-f", "wav", "-")
    assert words(transcribe(*GREEDY, "-nt", "-", input=audio).stdout.decode()) == JFK


def test_a_wav_whose_header_counts_too_little(transcribe, jfk, tmp_path):
    whole = as_wav(read_samples(jfk))
    (tmp_path / "short.wav").write_bytes(whole[:40] + struct.pack("<I", 4 * RATE) + whole[44:])
    assert words(transcribe(*GREEDY, "-nt", tmp_path / "short.wav").stdout) == JFK


@pytest.mark.parametrize("layout", ["faststart", "frag_keyframe", "0"])
def test_a_cut_m4a_is_an_error(transcribe, jfk, tmp_path, layout):
    path = tmp_path / "cut.m4a"
    ffmpeg("-i", jfk, "-aac_coder", "fast", "-movflags", layout, path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = transcribe(*GREEDY, "-nt", path, check=False)
    assert result.returncode == 1 and "cut.m4a is cut off" in result.stderr
    # With its index lost, none of it can be read.
    assert words(result.stdout).startswith("and so my fellow") == (layout != "0")


def test_an_empty_transcript_says_why(transcribe, jfk):
    for audio, flags, reason in [
        (as_wav(np.zeros(RATE)), [], "only silence"),
        (jfk.read_bytes(), ["-ot", 20000], "ends at 11000 ms, and the offset is 20000 ms"),
        (as_wav(play_music(3)), ["-nth", 0, "-lpt", 0], "sound but no speech"),
    ]:
        result = transcribe(*GREEDY, *flags, "-", input=audio)
        assert not result.stdout and reason in result.stderr.decode()


def test_the_server_says_why_too(kamerton, whisper_tiny):
    fields = {"file": ("silence.wav", as_wav(np.zeros(RATE))), "model": "any"}
    with Server(kamerton, "-m", whisper_tiny, "--no-warmup") as server:
        route = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key").audio.transcriptions
        assert "only silence" in route.create(**fields).warning
        subtitles = route.with_raw_response.create(**fields, response_format="srt")
        assert "only silence" in subtitles.headers["X-Kamerton-Warning"]
        *_, done = route.create(**fields, stream=True)
        assert "only silence" in done.warning


@pytest.mark.parametrize("flags", [[], ["-p", 2]])
def test_the_language_comes_from_speech_and_not_from_music(transcribe, flags):
    audio = as_wav(np.concatenate([play_music(35), speak(GERMAN, "de")]))
    result = json.loads(transcribe("-bs", 1, "-nf", *flags, "-oj", "-", input=audio).stdout)
    assert result["result"]["language"] == "de"
    heard = words("".join(segment["text"] for segment in result["transcription"])).split()
    assert {"guten", "morgen", "heute", "deutschland", "schule"} <= set(heard)
    assert flags or transcribe("-bs", 1, "-nf", "-dl", "-", input=audio).stdout == b"de\n"
