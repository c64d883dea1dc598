"""llama.cpp's and whisper.cpp's flags and variables: that each is known, and what they do."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from commands_support import refusal, rewrite
from conftest import Program
from formats_support import read_gguf, write_checkpoint
from llama_server_support import LlamaServer
from server_support import CHAT, Server, cued, token, user

LLAMA = ["llama-server", "llama-cli", "llama-completion", "llama-bench", "llama-quantize"]
WHISPER = ["whisper-cli", "whisper-server", "whisper-bench"]
GREEDY = ["--temp", 0, "-n", 12, "-no-cnv", "-p", "the fork"]


@pytest.fixture
def named(kamerton, tmp_path, monkeypatch):
    """`named("llama-cli")` is Kamerton under that name."""
    monkeypatch.chdir(tmp_path)

    def link(name):
        (tmp_path / name).symlink_to(kamerton.path)
        return Program(tmp_path / name)

    return link


@pytest.mark.parametrize("name", LLAMA + WHISPER)
def test_no_option_is_unknown(named, shared_data, name):
    own = Path(__file__).parent / "data" / "whisper-flags"
    options = (
        ((shared_data / "flags" if name in LLAMA else own) / f"{name}.txt").read_text().split()
    )
    program = named(name)
    # An unknown flag is reported before anything else. The 1 is for those that take a value.
    words = [word for option in options for word in (option, 1)]
    assert len(options) > 10 and "there is no flag" not in program(*words, check=False).stderr
    assert 'there is no flag "--unheard-of"' in program.error(*words, "--unheard-of")


@pytest.mark.parametrize("name", LLAMA[:3])
def test_a_flag_takes_a_value_if_llama_cpps_does(named, llama_cpp, name):
    heads = re.findall(r"^((?:-[\w.-]+,\s+)*-+\w[\w.-]*)( \S)?", llama_cpp(name)("-h").stdout, re.M)
    # A switch that took a value would take the -lv, and leave the 3 as a stray word.
    uses = {head.split()[-1]: [1] if value else ["-lv", 3] for head, value in heads}
    program = named(name)
    while True:
        result = program(*[w for flag in uses for w in (flag, *uses[flag])], check=False)
        refused = re.match(r"error: (\S+) is not supported: \S", result.stderr)
        if not refused:
            break
        del uses[refused[1]]
    assert "Usage:" in result.stdout, result.stderr
    assert len(uses) > 0.75 * len(heads) > 75


def test_no_variable_is_unknown(named, llama_cpp):
    def variables(name):
        return set(re.findall(r"\(env: (\w+)\)", llama_cpp(name)("-h").stdout))

    for name, theirs in [("llama-server", LLAMA[:1]), ("llama-cli", LLAMA[1:3])]:
        program = named(name)
        env = dict.fromkeys(set().union(*map(variables, theirs)), 1) | {"LLAMA_ARG_UNHEARD_OF": 1}
        env |= {"LLAMA_ARG_LOG_JSONL": 0, "LLAMA_ARG_LOG_COLORS": 0, "LLAMA_ARG_LOG_VERBOSITY": 3}
        # One that is refused, or whose value is, is known.
        while (result := program("--list-devices", env=env, check=False)).returncode != 0:
            del env[re.search(r"error: (\w+)", result.stderr)[1]]
        assert re.findall(r"(\w+) has no effect: .* has no flag", result.stderr) == [
            "LLAMA_ARG_UNHEARD_OF"
        ]


def test_run_takes_variables_under_its_flags(kamerton, scripted):
    env = {"LLAMA_ARG_HF_REPO": "owner/absent", "LLAMA_ARG_N_PREDICT": 3, "LLAMA_ARG_HOST": "::"}
    result = kamerton("run", "-m", scripted, "-p", "Hi", "--no_show_timings", env=env)
    assert result.stdout == "aaa\n" and "tokens/s" not in result.stderr
    assert "LLAMA_ARG_HOST has no effect" in result.stderr


def test_what_has_no_effect_costs_one_line(kamerton, scripted):
    flags = ["--numa", "isolate", "--numa", "isolate", "-nkvo", "-ctk", "q5_1", "-ctv", "bf16"]
    log = kamerton("run", "-m", scripted, "-p", "Hi", "-n", 1, *flags).stderr
    for line in ["--numa has no effect", "-nkvo has no effect", "takes q8_0", "takes f16"]:
        assert log.count(line) == 1
    assert "runs no tools" in refusal(kamerton, "serve", "--tools", "all")
    assert "no video" in refusal(kamerton, "serve", env={"LLAMA_ARG_VIDEO_FPS": "2"})
    assert "regular expression" in refusal(kamerton, "run", "-ot", "(=CPU")


def test_the_logs_forms(kamerton, scripted, tmp_path):
    def run(*flags):
        quiet = ["-m", scripted, "-p", "Hi", "-n", 1, "--no-show-timings", "--jinja"]
        return kamerton("run", *quiet, *flags)

    line = "--jinja has no effect: templates are always Jinja"
    assert run("-lv", 2).stderr == ""
    assert run("--no-log-prefix").stderr == line + "\n"
    result = run("--log-timestamps", "--log-colors", "on", "--log-file", tmp_path / "log")
    assert "\x1b[32minfo" in result.stderr
    assert re.fullmatch(
        rf"0\.\d\d\.\d{{3}}\.\d{{3}} info: {line}\n", (tmp_path / "log").read_text()
    )
    entry = json.loads(run("--log-jsonl").stdout.splitlines()[0])
    assert (entry["type"], entry["level"], entry["msg"]) == ("log", "info", line)
    assert "cannot be written" in refusal(kamerton, "run", "--log-file", tmp_path / "no" / "log")


def test_overridden_keys_act_as_the_files_own(kamerton, tiny, tmp_path):
    keys = {"llama.attention.layer_norm_rms_epsilon": 0.5, "tokenizer.ggml.add_bos_token": True}
    edited = rewrite(tiny, tmp_path / "edited.gguf", keys)
    overrides = "llama.attention.layer_norm_rms_epsilon=float:0.5"
    overrides += ",general.name=str:a,b,tokenizer.ggml.add_bos_token=bool:true"
    text = kamerton("run", "-m", tiny, *GREEDY, "--override-kv", overrides).stdout
    assert text == kamerton("run", "-m", edited, *GREEDY).stdout
    assert text != kamerton("run", "-m", tiny, *GREEDY).stdout
    assert '"a,b"' in kamerton("inspect", tiny, "--override-kv", overrides).stdout
    assert "KEY=TYPE:VALUE" in refusal(kamerton, "run", "--override-kv", "general.name=a")


def test_prompts_on_disk_are_kept_apart_by_overridden_keys(kamerton, tiny, tmp_path):
    def cached_tokens(*flags):
        with Server(
            kamerton, "-m", tiny, "-c", 512, *flags, env={"XDG_CACHE_HOME": tmp_path}
        ) as server:
            reply = server.json("/completion", {"prompt": list(range(2, 202)) * 2, "n_predict": 1})
        return reply["timings"]["cache_n"]

    other = ["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.5"]
    assert cached_tokens() == cached_tokens(*other) == 0 < cached_tokens(*other)


def test_check_tensors_names_a_damaged_one(kamerton, tiny, tmp_path):
    def spoil(tensors):
        tensors["token_embd.weight"][-1, -1] = np.nan

    damaged = rewrite(tiny, tmp_path / "damaged.gguf", edit_tensors=spoil)
    kamerton("run", "-m", tiny, *GREEDY, "--check-tensors")
    assert "token_embd" in refusal(kamerton, "run", "-m", damaged, *GREEDY, "--check-tensors")


def test_named_templates_write_llama_servers_prompts(kamerton, llama_cpp, scripted):
    names = re.search(r"one of: (.*?);", refusal(kamerton, "run", "--chat-template", "grok-2"))[1]
    assistant = {"role": "assistant", "content": "Yes"}
    messages = [{"role": "system", "content": "Be brief "}, user(" One"), assistant, user("Two\n")]
    for name in names.split(", "):
        flags = ["-m", scripted, "-c", 256, "--no-warmup", "--no-jinja", "--chat-template", name]
        with LlamaServer(llama_cpp("llama-server"), *flags) as theirs:
            expected = theirs.json("/apply-template", {"messages": messages})
            theirs.kill()
        with Server(kamerton, *flags, "--no-disk-cache") as ours:
            assert ours.json("/apply-template", {"messages": messages}) == expected, name


def test_a_template_may_be_jinja_itself(kamerton, scripted):
    template = "{{ messages[0].content }}{{ '@count@' if preserve_thinking else '@ask@' }}"
    flags = ["-m", scripted, "-p", "Hi", "--chat-template", template]
    assert kamerton("run", *flags, "--reasoning-preserve").stdout == "one two\n"
    assert kamerton("run", *flags, "--no-reasoning-preserve").stdout == "Why?\nSo\n"


def test_llama_completions_flags_for_input_and_output(kamerton, scripted, tmp_path):
    def tokens(result):
        return [int(number) for number in re.findall(r"(\d+) -> ", result.stderr)]

    run = ["run", "-m", scripted, "--verbose-prompt"]
    frame = ["--in-prefix", r"'\n", "--in-suffix", "@count@", "-o", tmp_path / "chat.txt"]
    assert tokens(kamerton(*run, *frame, input="x")) == [*map(token, ["'", "\n", "x", "@count@"])]
    assert (tmp_path / "chat.txt").read_text() == "User:\nx\n\nAssistant:\none two\n\n"

    (tmp_path / "bytes").write_bytes(b"x\r\n")
    exact = ["-no-cnv", "-n", 1, "-bf", tmp_path / "bytes"]
    assert tokens(kamerton(*run, *exact)) == [*map(token, "x\r\n")]
    assert "is the input" in refusal(kamerton, *run, *exact, "-o", tmp_path / "bytes")


def test_flags_that_shape_replies(kamerton, scripted):
    flags = ["-m", scripted, "--no-disk-cache", "--special", "--no-prefill-assistant", "--no-slots"]
    flags += ["--reasoning-budget", 1, "--reasoning-budget-message", "Enough", "--spm-infill"]
    with Server(kamerton, *flags, "--reasoning-format", "deepseek-legacy") as server:
        counted = server.json("/completion", {"prompt": "@count@"})
        assert counted["content"] == "one two<|im_end|>"
        message = server.json(CHAT, cued("@think@"))["choices"][0]["message"]
        assert message["reasoning_content"] == "AddEnough"
        chunks = server.events(CHAT, cued("@think@"))[:-1]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        assert "".join(delta.get("content") or "" for delta in deltas).startswith("<think>Add")
        body = {"messages": [user("Hi"), {"role": "assistant", "content": "So"}]}
        assert server.json("/apply-template", body)["prompt"].endswith("<|im_start|>assistant\n")
        assert "--no-slots" in server.refusal("/slots", None, 404)
        # The infill starts as this prompt does, and so reuses it.
        server.json("/completion", {"prompt": "<|fim_suffix|>" + "s" * 200, "n_predict": 1})
        gap = {"input_prefix": "p", "input_suffix": "s" * 200}
        assert server.json("/infill", gap)["timings"]["cache_n"] > 100
        server.json("/api/generate", {"prompt": "q", "suffix": "t" * 200, "stream": False})
        assert server.json("/infill", gap | {"input_suffix": "t" * 200})["timings"]["cache_n"] > 100


def test_skipping_the_parser_leaves_all_in_the_content(kamerton, scripted):
    with Server(kamerton, "-m", scripted, "--no-disk-cache", "--skip-chat-parsing") as server:
        tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
        for cue, start in [("@think@", "<think>Add"), ("@call@", "Looking.<tool_call>")]:
            message = server.json(CHAT, cued(cue, tools=tools))["choices"][0]["message"]
            assert message["content"].startswith(start) and not message.get("tool_calls")


def test_embd_normalize_sets_the_default(kamerton, tiny):
    with Server(kamerton, "-m", tiny, "--pooling", "mean", "--embd-normalize", 1) as server:
        [item] = server.json("/v1/embeddings", {"input": "the fork"})["data"]
    assert np.abs(item["embedding"]).sum() == pytest.approx(1, abs=1e-5)


@pytest.fixture(scope="module")
def wide(kamerton, tmp_path_factory):
    """A model whose rows are whole blocks of every format."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 3}
    folder = write_checkpoint(tmp_path_factory.mktemp("wide"), **shape)
    kamerton("convert", folder, folder / "wide.gguf", "F16")
    return folder / "wide.gguf"


@pytest.mark.parametrize(
    "words",
    [
        "--pure Q4_K_M",
        "--leave-output-tensor --tensor-type attn_[qv]=q8_0 Q4_0",
        "--output-tensor-type q5_k --token-embedding-type q8_0 --tensor-type-file types Q4_K_M",
        "--prune-layers 1 --override-kv llama.context_length=int:99 COPY",
    ],
)
def test_llama_quantizes_flags_choose_its_formats(named, llama_cpp, wide, tmp_path, words):
    (tmp_path / "types").write_bytes(b"ffn_up=q5_0 ffn_gate=q6_k\r\nattn_k=f16\r\n")
    *flags, file_type = words.split()
    quantize = named("llama-quantize")
    files = []
    for program, name in [(quantize, "ours"), (llama_cpp("llama-quantize"), "theirs")]:
        program(*flags, wide, name, file_type, 1)
        keys, tensors = read_gguf(tmp_path / name)
        # Norms and unquantised matrices keep their bytes, which shows where each layer went.
        plain = {gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16}
        contents = {
            name: (tensor.tensor_type, tensor.tensor_type in plain and tensor.data.tobytes())
            for name, tensor in tensors.items()
        }
        files.append((keys["llama.block_count"], keys["llama.context_length"], contents))
    assert files[0] == files[1]
    size = sum(tensor.n_bytes for tensor in tensors.values())
    assert f"({size} bytes)" in quantize("--dry-run", *flags, wide, file_type).stdout
    assert not list(wide.parent.glob("ggml-*"))


def test_bench_prints_a_second_format_to_stderr(kamerton, tiny):
    words = ["bench", "-m", tiny, "-p", 4, "-n", 2, "-r", 1, "--log-disable"]
    result = kamerton(*words, "-oe", "jsonl", "-o", "json")
    rows = json.loads(result.stdout)
    assert [(row["n_prompt"], row["n_gen"]) for row in rows] == [(4, 0), (0, 2)]
    assert [json.loads(line) for line in result.stderr.splitlines()] == rows
    assert kamerton(*words, "-oe", "none").stderr == ""


def test_bench_can_end_in_hidden_states(kamerton, tiny):
    words = ["bench", "-m", tiny, "-p", 4, "-r", 1, "-o", "jsonl"]
    rows = [json.loads(kamerton(*words, "-n", 0, "-embd", value).stdout) for value in (0, 1)]
    assert [row["embeddings"] for row in rows] == [False, True]
    assert "give -n 0" in refusal(kamerton, *words, "-n", 2, "-embd", 1)
