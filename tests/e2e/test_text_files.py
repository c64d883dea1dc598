"""Text files as people save them, under paths with spaces and non-Latin letters."""

import shutil

import pytest
from commands_support import refusal
from formats_support import write_checkpoint

GREEDY = ["-dev", "CPU", "--temp", 0, "-n", 24]
ENCODINGS = ["utf-8-sig", "utf-16"]
PROSE = "the fork, café\n\n音叉 rings"
TEMPLATE = "{% for m in messages %}\n{{ m.content }}\né\n{% endfor %}\nat"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "мої файли 音").mkdir()
    return tmp_path / "мої файли 音"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_means_what_its_text_means_on_the_command_line(kamerton, tiny, folder, encoding):
    model = shutil.copy(tiny, folder / "модель 1.gguf")

    def run(*flags):
        return kamerton("run", "-m", model, *GREEDY, *flags).stdout

    def saved(text):
        (folder / "текст 1").write_text(text + "\n", encoding, newline="\r\n")
        return folder / "текст 1"

    assert run("-f", saved(PROSE)) == run("-p", PROSE)
    assert run("-p", "a", "-sysf", saved(PROSE)) == run("-p", "a", "-sys", PROSE) != run("-p", "a")
    rendered = run("-p", "a\né\nat", "-no-cnv", "--no-display-prompt")
    assert run("-p", "a", "--chat-template-file", saved(TEMPLATE)) == rendered
    assert run("-p", "a", "-jf", saved('{\n"const": "C♯"\n}')) == '"C♯"\n'
    assert run("-p", "a", "--grammar-file", saved('root ::= "音" x\nx ::= "é"')) == "音é\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_checkpoint_converts_to_the_same_file(kamerton, folder, encoding):
    write_checkpoint(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    kamerton("convert", folder, folder / "перший.gguf")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    kamerton("convert", folder, folder / "другий.gguf")
    assert (folder / "другий.gguf").read_bytes() == (folder / "перший.gguf").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\xef\xbb\xbf\r\n", "is empty"), ("one\ncafé".encode("cp1252"), "line 2 has the byte 0xE9")],
)
def test_a_template_that_cannot_be_read_is_named(kamerton, tiny, folder, content, cause):
    (folder / "шаблон").write_bytes(content)
    flags = ["-m", tiny, "-p", "a", "--chat-template-file", folder / "шаблон"]
    message = refusal(kamerton, "run", *flags)
    assert "мої файли 音/шаблон" in message and cause in message
