"""Recordings for the tests of `transcribe` and of the server's audio routes."""

import re
import shutil
import subprocess

import numpy as np
from conftest import tool, unavailable
from whisper_support import RATE

# From John F. Kennedy's inaugural address.
JFK = (
    "and so my fellow americans ask not what your country can do for you "
    "ask what you can do for your country"
)
STORY = [
    "The children went down to the river early in the morning.",
    "Their father had promised to show them how to catch a fish.",
    "The weather changed before they could reach the water.",
    "So they ran back to the house and had their breakfast.",
]
GREEDY = ["-l", "en", "-bs", 1, "-nf"]


def words(text):
    return " ".join(re.findall(r"[a-z]+", text.lower()))


def ffmpeg(*arguments):
    """What that program writes to stdout."""
    if not shutil.which("ffmpeg"):
        unavailable("ffmpeg is not installed")
    command = ["ffmpeg", "-nostdin", "-loglevel", "error", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def cues(subtitles, kind):
    """The text of each cue, as ffmpeg reads a file of subtitles."""
    script = ffmpeg("-f", kind, "-i", subtitles, "-f", "ass", "-").decode()
    return [line.split(",", 9)[9] for line in script.splitlines() if line.startswith("Dialogue:")]


def speak(text, voice):
    """That text from eSpeak NG, as samples at 16 kHz."""
    wav = tool("espeak-ng")("-v", voice, "-s", 140, "--stdout", text, input=b"").stdout
    floats = tool("ffmpeg")("-i", "-", "-ar", RATE, "-f", "f32le", "-", input=wav).stdout
    return np.frombuffer(floats, "f4")


def read_aloud(text, voice="rms"):
    """English from Flite, which is nearer to a human voice, with no silence at either end."""
    source = f"flite=text='{text}':voice={voice}"
    floats = ffmpeg("-f", "lavfi", "-i", source, "-ar", RATE, "-f", "f32le", "-")
    samples = np.frombuffer(floats, "f4")
    loud = np.flatnonzero(abs(samples) > 0.02)
    return samples[loud[0] : loud[-1]]


def with_pauses(clips, seconds):
    """Each clip after its pause, over faint noise, and the milliseconds at which each lies."""
    parts = [
        part
        for clip, gap in zip(clips, seconds, strict=True)
        for part in (np.zeros(int(gap * RATE)), clip)
    ]
    edges = np.cumsum([len(part) for part in parts]).reshape(-1, 2) * 1000 / RATE
    samples = np.concatenate([*parts, np.zeros(RATE)])
    return samples + np.random.default_rng(0).normal(0, 0.002, len(samples)), edges


def play_music(seconds, seed=0):
    """Plucked chords and a melody over a drum, as samples at 16 kHz."""
    random = np.random.default_rng(seed)
    time = np.arange(RATE // 4) / RATE

    def pluck(semitones):
        pitch = 220 * 2 ** (semitones / 12)
        partials = (np.sin(2 * np.pi * pitch * n * time) / n for n in range(1, 6))
        return sum(partials) * np.exp(-6 * time)

    beats = []
    for beat in range(4 * seconds):
        root = [0, 5, 7, 5][beat // 8 % 4]
        notes = [root - 12, root + 4, root + 7, 12 + random.choice([0, 2, 4, 7, 9])]
        drum = random.normal(0, 1, len(time)) * np.exp(-40 * time) * (beat % 2)
        beats.append(0.06 * (sum(map(pluck, notes)) + drum))
    return np.concatenate(beats)
