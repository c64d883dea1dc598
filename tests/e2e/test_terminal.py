"""Chats on a terminal, what reaches one, and how a command waits for a pipe."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import termios
import time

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


class Terminal:
    """A command on a terminal of its own."""

    def __init__(self, *command):
        self.screen, child = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=child,
            stdout=child,
            stderr=child,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull},
        )
        os.close(child)

    def type(self, keys, until=r"\n> "):
        """What appears up to the pattern."""
        os.write(self.screen, keys.encode())
        seen = b""
        while not re.search(until, text := seen.decode(errors="replace")):
            assert select.select([self.screen], [], [], 60)[0], text
            seen += os.read(self.screen, 4096)
        # The line editor shows its prompt just before it takes the terminal over, and until then
        # the terminal itself would act on control keys.
        while (
            text.endswith(("\n> ", "\n  ")) and termios.tcgetattr(self.screen)[3] & termios.ICANON
        ):
            assert self.process.poll() is None
            time.sleep(0.01)
        return text


@pytest.fixture
def chat(kamerton, tiny):
    """Starts a chat in which the model only ever says x, and waits for the first prompt."""
    [letter] = json.loads(kamerton("tokenize", "-m", tiny, "-p", "x", "--ids").stdout)
    terminals = []

    def start(*flags):
        terminals.append(Terminal(kamerton.path, "run", "-m", tiny, "-l", f"{letter}+99", *flags))
        terminals[-1].type("")
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.screen)


def prompt_tokens(screen):
    return int(re.search(r"prompt: (\d+) tokens", screen)[1])


def test_a_chat_reuses_its_history_until_it_is_cleared(chat):
    terminal = chat("-n", 5)
    first = prompt_tokens(terminal.type("naïve 音叉\n"))
    assert f"({first + 4} cached)" in terminal.type("and\n")
    terminal.type("/clear\n")
    # The same message, typed out of order: Ctrl-A goes to the start of the line.
    assert f"prompt: {first} tokens ({first - 1} cached)" in terminal.type("音叉\x01naïve \n")
    assert "exceeds the available context size" in terminal.type("q" * 300 + "\n")
    assert "xxxxx" in terminal.type("still here\n")
    terminal.type("\x04", until="")
    assert terminal.process.wait(60) == 0


def test_ctrl_c_stops_the_reply_and_not_the_chat(chat):
    terminal = chat("-c", 200_000)
    for _ in range(2):
        terminal.type("the\n", until="xxx")
        assert "is full" not in terminal.type("\x03")
    terminal.type("/exit\n", until="")
    assert terminal.process.wait(60) == 0


def test_regen_replaces_the_last_reply(chat):
    terminal = chat("-n", 5, "-sys", "Be brief")
    assert "there is no reply to replace" in terminal.type("/regen\n")
    first = prompt_tokens(terminal.type("the\n"))
    second = prompt_tokens(terminal.type("and\n"))
    terminal.type("/clear\n")
    terminal.type("the\n")
    for _ in range(2):
        screen = terminal.type("/regen\n")
        assert "xxxxx" in screen and prompt_tokens(screen) == first
    assert prompt_tokens(terminal.type("and\n")) == second


def test_read_puts_files_before_the_next_message(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a b").write_text("naïve\nfork\n")
    (tmp_path / "wide").write_bytes("naïve\r\nfork\r\n".encode("utf-16"))
    (tmp_path / "long").write_text("q" * 3000)
    whole = "--- File: a b ---\nnaïve\nfork\n\n--- File: wide ---\nnaïve\nfork\n\nthe"
    terminal = chat("-n", 1, "-c", 512)
    assert "goes with your next message" in terminal.type("/read 'a b' \n")
    assert "cannot read absent" in terminal.type("/read absent\n")
    terminal.type("/read wide\n")
    count = prompt_tokens(terminal.type("the\n"))
    terminal.type("/clear\n")
    # The cache holds the same text, pasted.
    assert f"prompt: {count} tokens ({count - 1} cached)" in terminal.type(whole + "\n")

    terminal.type("/read ~/long\n")
    terminal.type("/clear\n")
    bare = prompt_tokens(terminal.type("the\n"))
    terminal.type("/clear\n")
    assert "goes with" in terminal.type("/read ~/long\n")
    assert "the files from /read are dropped" in terminal.type("the\n")
    assert prompt_tokens(terminal.type("the\n")) == bare


def test_commands_are_listed_and_checked(chat):
    terminal = chat("-n", 1, "-p", "/exit")
    listed = re.findall(r"\n  (/\w+)", terminal.type("/help\n"))
    assert listed == ["/read", "/image", "/audio", "/regen", "/clear", "/help", "/exit"]
    assert "type /read FILE on a line" in terminal.type("/read\n")
    assert "type /clear on a line" in terminal.type("/clear it up\n")
    assert "/glob is not supported" in terminal.type("/glob *.c\n")
    assert "reply: 1 tokens" in terminal.type("/no_think the\n")
    terminal.type("/quit\n", until="")
    assert terminal.process.wait(60) == 0


def test_ctrl_c_clears_what_is_typed_and_otherwise_leaves(chat):
    terminal = chat("-n", 1)
    count = prompt_tokens(terminal.type("the\n"))
    same = f"prompt: {count} tokens ({count - 1} cached)"
    terminal.type("/clear\n")
    # Ctrl-B leaves the cursor inside the line.
    assert same in terminal.type("half a 音叉\x02\x02\x03the\n")
    terminal.type("/clear\n")
    terminal.type("a first line\\\n", until=r"\n  ")
    terminal.type("and a second\x03")
    assert same in terminal.type("the\n")
    terminal.type("\x03", until="")
    assert terminal.process.wait(60) == 0
    assert termios.tcgetattr(terminal.screen)[6][termios.VINTR] == b"\x03"
