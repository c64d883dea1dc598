"""`kamerton run` as scripts and people use it."""

import json
import re

import pytest
from commands_support import refusal, rewrite
from conftest import Program

GREEDY = ["--temp", 0, "-n", 12, "--ignore-eos"]
SPEEDS = r"\[.+ \| prompt: (\d+) tokens.* \| reply: (\d+) tokens, [\d.]+ tokens/s, [\d.]+ GB/s\]"


@pytest.fixture
def run(kamerton, tiny):
    def reply(*flags, model=tiny, **options):
        return kamerton("run", "-m", model, "-dev", "CPU", *flags, **options).stdout

    return reply


def test_results_go_to_stdout_and_speeds_to_stderr(kamerton, tiny):
    ids = json.loads(kamerton("tokenize", "-m", tiny, "-p", "the fork<|im_end|>", "--ids").stdout)
    result = kamerton("run", "-m", tiny, "-p", "the fork", *GREEDY)
    assert re.fullmatch(SPEEDS, result.stderr.strip()).groups() == (str(len(ids)), "12")
    assert result.stdout.strip() and "tokens/s" not in result.stdout
    assert not kamerton("run", "-m", tiny, "-p", "the", *GREEDY, "--log-disable").stderr


def test_every_way_to_give_a_prompt_gives_one_reply(run, tmp_path):
    text = "naïve fork\n\nrings 音叉"
    expected = run("-p", text, *GREEDY)
    assert expected != run("-p", "naïve fork", *GREEDY)
    assert run("-p", text.replace("\n", "\\n"), *GREEDY) == expected
    assert run(*GREEDY, input=text + "\n") == expected
    assert run("-p", "naïve fork", *GREEDY, input="rings 音叉") == expected
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-32"]:
        (tmp_path / "p").write_text(text + "\n", encoding, newline="\r\n")
        assert run("-f", tmp_path / "p", *GREEDY) == expected


def test_utf16_with_no_mark_is_refused_by_name(kamerton, tiny, tmp_path):
    (tmp_path / "p").write_text("the fork", "utf-16-be")
    assert "UTF-16" in kamerton.error("run", "-m", tiny, "-f", tmp_path / "p", "-n", 1)


def test_a_raw_completion_shows_its_prompt(run, tiny, tmp_path):
    flags = ["-p", "the fork", *GREEDY]
    shown = run(*flags, "-no-cnv")
    assert shown == "the fork" + run(*flags, "-no-cnv", "--no-display-prompt")
    base_model = rewrite(tiny, tmp_path / "base.gguf", {"tokenizer.chat_template": None})
    assert run(*flags, model=base_model) == shown
    chat = [*flags, "-sys", "rings"]
    assert run(*chat, model=base_model) == run(*chat, "-cnv", model=base_model)


def test_a_template_file_sees_the_system_message_and_its_arguments(run, tmp_path):
    (tmp_path / "t").write_text("{% for m in messages %}{{ m.content }} {{ word }} {% endfor %}")
    flags = ["--chat-template-file", tmp_path / "t", "--chat-template-kwargs", '{"word": "at"}']
    expected = run("-p", "the at fork at ", "-no-cnv", "--no-display-prompt", *GREEDY)
    assert run("-sys", "the", "-p", "fork", *flags, *GREEDY) == expected


def test_a_seed_fixes_the_reply(run):
    replies = [run("-p", "the", "-n", 24, "--ignore-eos", "-s", seed) for seed in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]


def test_the_models_sampling_defaults_yield_to_flags(run, tiny, tmp_path):
    model = rewrite(tiny, tmp_path / "m.gguf", {"general.sampling.top_k": 1})
    flags = ["-p", "the", "-n", 12, "--ignore-eos", "-s", 1]
    assert run(*flags, model=model) == run("-p", "the", *GREEDY) != run(*flags)
    assert run(*flags, "--top-k", 40, model=model) == run(*flags)


def test_a_bias_and_a_stop_string(kamerton, tiny, run):
    [letter] = json.loads(kamerton("tokenize", "-m", tiny, "-p", "x", "--ids").stdout)
    assert run("-p", "the", "-n", 5, "-l", f"{letter}+99") == "xxxxx\n"
    assert run("-p", "the", "-n", 5, "-l", f"{letter}+99", "-r", "xxx") == "\n"


def test_a_schema_or_a_grammar_holds_even_a_random_model(kamerton, tiny, run, tmp_path):
    fields = {"note": {"enum": ["A", "C♯"]}, "sharp": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    schema = json.dumps(schema | {"additionalProperties": False})
    (tmp_path / "schema").write_text(schema, "utf-16")
    for flags in (["-j", schema], ["-jf", tmp_path / "schema"]):
        reply = json.loads(run("-p", "the", "-s", 1, *flags))
        assert reply in [{"note": n, "sharp": s} for n in ("A", "C♯") for s in (True, False)]
    (tmp_path / "grammar").write_text('root ::= "音" digits\ndigits ::= [0-9]{3}\n', newline="\r\n")
    assert re.fullmatch(r"音\d{3}\n", run("-p", "the", "--grammar-file", tmp_path / "grammar"))
    assert "--grammar" in refusal(
        kamerton, "run", "-m", tiny, "-p", "the", "--grammar", "root ::= ("
    )


def test_a_full_context_ends_the_reply_with_a_warning(kamerton, tiny):
    result = kamerton("run", "-m", tiny, "-p", "the", "-c", 20, "--ignore-eos")
    assert "context of 20 tokens is full" in result.stderr


def test_under_llama_clis_name(kamerton, tiny, run, tmp_path):
    (tmp_path / "llama-cli").symlink_to(kamerton.path)
    llama_cli = Program(tmp_path / "llama-cli")
    flags = ["-fa", "-b", 1024, "-ub", 512, "--no-mmap", "--jinja", "--threads", 2, "-ngl", 0]
    assert llama_cli("-m", tiny, "-p", "the", *flags, *GREEDY).stdout == run("-p", "the", *GREEDY)
    assert "CPU" in llama_cli("--list-devices").stdout
    assert "no video" in refusal(llama_cli, "-m", tiny, "--video", "film.mp4")


@pytest.mark.parametrize(
    "flags",
    [
        ["--temp", 0],
        ["--temp", 0, "--repeat-penalty", 0.6, "--repeat-last-n", 4],
        ["--temp", 0, "--presence-penalty", -1, "--frequency-penalty", 0.5],
        ["-s", 7],
        ["-s", 7, "--temp", 1.4, "--top-k", 9, "--top-p", 0.8, "--min-p", 0.2],
    ],
)
def test_sampling_gives_llama_cpps_tokens(kamerton, llama_cpp, tiny, flags):
    flags = ["-m", tiny, "-p", "the fork rings", "-n", 16, "-no-cnv", "--ignore-eos", *flags]
    expected = llama_cpp("llama-completion")(*flags, "-t", 1).stdout
    assert kamerton("run", *flags, "-dev", "reference").stdout.rstrip() == expected.rstrip()
