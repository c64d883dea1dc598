"""What reaches a terminal, and how a command waits for a pipe."""

import contextlib
import os
import pty
import subprocess

import pytest
from commands_support import rewrite

# It would set the clipboard, and then clear the screen through C1.
ESCAPES = "\x1b]52;c;aGk=\x07\x9b2J"
SPELLED = rb"\x1b]52;c;aGk=\x07\xc2\x9b2J"
GREEDY = ["-n", "8", "--temp", "0", "--ignore-eos"]


def on_terminal(kamerton, *arguments):
    """All that a command sends to the terminal that is its stdout and its stderr."""
    screen, child = pty.openpty()
    command = [kamerton.path, *arguments]
    shown = b""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=child, stderr=child):
        os.close(child)
        with contextlib.suppress(OSError):
            while block := os.read(screen, 65536):
                shown += block
    os.close(screen)
    return shown


def assert_spelled(shown):
    assert SPELLED in shown
    assert b"\x1b]" not in shown and b"\x07" not in shown and b"\xc2\x9b" not in shown


def test_a_reply_is_text_on_a_terminal_and_exact_in_a_pipe(kamerton, scripted):
    grammar = r'root ::= "\x1b]52;c;aGk=\x07\u009b2J"'
    command = ["run", "-m", scripted, "-p", "Hi", "--grammar", grammar, "--no-escape"]
    assert_spelled(on_terminal(kamerton, *command))
    assert kamerton(*command).stdout == ESCAPES + "\n"


def test_a_models_metadata_is_text(kamerton, tiny, tmp_path):
    model = rewrite(tiny, tmp_path / "named.gguf", {"general.name": ESCAPES})
    assert_spelled(on_terminal(kamerton, "inspect", model))


@pytest.mark.parametrize("command", ["inspect", "tokenize -m", "run -m"])
def test_a_file_name_in_the_log_is_text(kamerton, tmp_path, command):
    arguments = [*command.split(), tmp_path / ESCAPES]
    assert_spelled(on_terminal(kamerton, *arguments))
    assert ESCAPES in kamerton.error(*arguments)


def test_run_waits_for_a_slow_pipe_and_says_so(kamerton, tiny):
    command = ["run", "-m", tiny, "-p", "the", *GREEDY]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([kamerton.path, *command], **pipes) as process:
        assert b"waiting for stdin" in process.stderr.readline()
        reply, _ = process.communicate(b"fork rings")
    assert reply == kamerton(*command, input=b"fork rings").stdout
    assert reply != kamerton(*command, input=b"").stdout


@pytest.mark.parametrize("redirection", ["</dev/null", "<&-", "0>/dev/null"])
def test_run_needs_no_stdin(kamerton, tiny, redirection):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", kamerton.path, "run", "-m", tiny]
    subprocess.run([*command, "-p", "the", *GREEDY], capture_output=True, check=True, timeout=60)
