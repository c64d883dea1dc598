"""The shell completions and the manual page, against what `--help` says."""

import os
import re

import pytest
from conftest import ROOT, tool

PACKAGING = ROOT / "packaging"

# Types a line and a tab into a real line editor, and prints what the editor then holds.
TYPE_A_LINE = r"""
zmodload zsh/zpty
zpty shell $1
zpty -w shell $2'; echo read""y'
zpty -r shell seen '*ready*'
zpty -w shell $3$'\t\C-e>"\C-aecho "typed""<'
zpty -r shell seen '*typed<*>*'
print -r -- ${${seen##*typed<}%%>*}
"""
COMPLETIONS = {
    "kamerton transc": "kamerton transcribe",
    "kamerton run -m model --no-disp": "kamerton run -m model --no-display-prompt",
    "kamerton serve -ncm": "kamerton serve -ncmoe",
    "kamerton run -m weig": "kamerton run -m weights.gguf",
}


@pytest.fixture
def home(kamerton, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(kamerton.path.parent), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.gguf").touch()
    return tmp_path


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_tab_completes_commands_flags_and_files(home, shell):
    (home / "_kamerton").symlink_to(PACKAGING / "completion" / "kamerton.zsh")
    start, load = {
        "bash": ("bash --norc", f"source '{PACKAGING}/completion/kamerton.bash'"),
        "zsh": ("zsh -f", "bindkey -e; fpath=(~ $fpath); autoload compinit; compinit -u"),
    }[shell]
    for typed, whole in COMPLETIONS.items():
        result = tool("zsh")("-fc", TYPE_A_LINE, "zsh", start, load, typed, timeout=60)
        assert result.stdout.strip() == whole


def test_fish_completes_them_too(home):
    script = "source $argv[1]; complete --do-complete $argv[2]"
    for typed, whole in COMPLETIONS.items():
        result = tool("fish")("-c", script, PACKAGING / "completion" / "kamerton.fish", typed)
        assert result.stdout.split()[0] == whole.split()[-1]


def test_the_manual_page_has_every_flag_and_no_warning(kamerton, tmp_path):
    tool("sh")(PACKAGING / "manual" / "write", kamerton.path, tmp_path / "page")
    result = tool("groff")("-man", "-ww", "-Tascii", "-P-cbou", "-rLL=300n", tmp_path / "page")
    assert result.stderr == ""
    parts = re.split(r"^KAMERTON ([A-Z]+)$", result.stdout, flags=re.MULTILINE)
    sections = dict(zip(map(str.lower, parts[1::2]), parts[2::2], strict=True))
    assert list(sections) == re.findall(r"^  (\w+)", kamerton("--help").stdout, re.MULTILINE)
    for command, section in sections.items():
        lines = re.findall(r"^  (?!-h,)(.*)", kamerton(command, "--help").stdout, re.MULTILINE)
        assert lines
        for line in lines:
            assert " ".join(line.split()) in " ".join(section.split())
