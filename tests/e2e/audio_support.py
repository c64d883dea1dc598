"""Recordings for the tests of `transcribe` and of the server's audio routes."""

import re
import shutil
import subprocess

from conftest import unavailable

# From John F. Kennedy's inaugural address.
JFK = (
    "and so my fellow americans ask not what your country can do for you "
    "ask what you can do for your country"
)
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
