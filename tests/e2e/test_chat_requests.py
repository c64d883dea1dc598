"""What agents send to the chat dialects, and what models answer, under published templates."""

import json
import re
import time
from contextlib import contextmanager

import openai
import pytest
import server_support
from gguf import GGUFReader
from server_support import CHAT, WEATHER, Server, cued, user, write_scripted_model
from text_support import jinja2_text

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
TOOLS = [{"type": "function", "function": WEATHER}]
NOW = {"type": "function", "function": {"name": "now"}}
MARKER = r"(\[(?:TOOL_CALLS|CALL_ID|ARGS)\]|<\|tool_call_(?:start|end)\|>|<｜tool▁\w+(?:▁\w+)?｜>)"

# It checks the effort as Qwen3.8's does.
EFFORT_TEMPLATE = """
{%- set effort = reasoning_effort | default('xhigh') %}
{%- if enable_thinking is false %}off
{%- elif effort in ('xhigh', 'medium', 'low') %}{{ effort }}
{%- else %}{{ raise_exception('Unexpected effort') }}{% endif %}
{{- ' ' ~ thinking_budget if thinking_budget is defined }} {{ messages[0].content }}"""


@pytest.fixture
def server(scripted_server):
    return scripted_server


@pytest.fixture
def model_that_says(monkeypatch, tmp_path):
    """Writes a model that follows the cue `@say@` with a text, in which markers are tokens. With a
    list of `markers`, the text is a list of tokens, of which none comes twice."""

    def write(text, template=server_support.TEMPLATE, markers=None):
        script = [piece for piece in re.split(MARKER, text) if piece] if markers is None else text
        markers = markers or [marker for marker in re.findall(MARKER, text) if marker.isascii()]
        pieces = [*server_support.PIECES, *map(str.encode, ["@say@", *script, *markers])]
        monkeypatch.setattr(server_support, "PIECES", list(dict.fromkeys(pieces)))
        monkeypatch.setattr(server_support, "WHOLE", [*server_support.WHOLE, "@say@"])
        monkeypatch.setattr(server_support, "SCRIPTS", {"@say@": script})
        monkeypatch.setattr(server_support, "TEMPLATE", template)
        path = write_scripted_model(tmp_path / "says.gguf")
        kinds = GGUFReader(path, "r+").fields["tokenizer.ggml.token_type"]
        for marker in markers:
            kinds.parts[kinds.data[server_support.token(marker)]][0] = 3
        return path

    return write


@pytest.fixture
def published(shared_data):
    return lambda name: next(shared_data.glob(f"*templates/{name}.jinja")).read_text("utf-8")


@pytest.fixture
def serve(kamerton, scripted, tmp_path):
    @contextmanager
    def start(*flags, model=scripted, template=None, env=None):
        if template:
            (tmp_path / "template").write_text(template, "utf-8")
            flags = [*flags, "--chat-template-file", tmp_path / "template"]
        with Server(kamerton, "-m", model, "-c", 8192, "--no-disk-cache", *flags, env=env) as it:
            yield it

    return start


def prompt_of(server, messages=None, **fields):
    return server.json("/apply-template", {"messages": messages or [user("Hi")]} | fields)["prompt"]


def reply_to(server, body):
    return server.json(CHAT, {"max_tokens": 200, "temperature": 0} | body)["choices"][0]["message"]


def calls_of(message):
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("template", "writer", "span"),
    [
        ("LFM2-8B-A1B", "LFM2.5-8B-A1B", r"<\|tool_call_start.*_end\|>"),
        ("LFM2.5-8B-A1B", None, r"<\|tool_call_start.*_end\|>"),
        ("Mistral-Small-3.2-24B-Instruct-2506", None, r"\[TOOL_CALLS.*}"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", None, "<｜tool▁calls▁begin.*calls▁end｜>"),
        ("deepseek-ai-DeepSeek-V3.1", None, "<｜tool▁calls▁begin.*calls▁end｜>"),
        ("Qwen3-Coder", None, "<function=weather.*</function>"),
    ],
)
def test_a_call_as_jinja2_renders_it_comes_back(
    serve, model_that_says, published, template, writer, span
):
    arguments = {"city": "print('Zürich')"}
    call = {"id": "abc123XYZ", "type": "function"}
    call["function"] = {"name": "weather", "arguments": arguments}
    messages = [user("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    variables = {"messages": messages, "bos_token": "", "eos_token": ""}
    text = re.search(span, jinja2_text(published(writer or template), variables), re.S)[0]
    with serve(model=model_that_says(f"Let me see.\n{text}", published(template) + "@say@")) as it:
        reply = reply_to(it, {"messages": [user("Hi")], "tools": TOOLS})
    assert (reply["content"], calls_of(reply)) == ("Let me see.", [("weather", arguments)])


@pytest.mark.parametrize("strings", [False, True], ids=["objects", "strings, as DeepSeek's own"])
def test_deepseek_v31_is_prompted_in_its_own_format(serve, model_that_says, published, strings):
    """The description's layout is the model card's, and the rest is the template's."""
    source, separator = published("deepseek-ai-DeepSeek-V3.1"), "<｜tool▁sep｜>"
    call = {"id": "a", "type": "function"}
    call["function"] = {"name": "weather", "arguments": {"city": "</think> Zürich"}}
    messages = [user("Hi"), {"role": "assistant", "content": "So.", "tool_calls": [call, call]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": text} for text in ["Hot", "Dry"]]
    function = {"name": "weather", "description": "Of a city", "parameters": {"type": "object"}}
    request = {"messages": [{"role": "system", "content": "Be brief."}, *messages]}
    request["tools"] = [{"type": "function", "function": function}]
    template = source.replace(" | tojson", "") if strings else source

    def prompt_tokens(server):
        return server.json(CHAT, request | {"max_tokens": 1})["usage"]["prompt_tokens"]

    with serve(model=model_that_says(["Fine"], template, [separator])) as server:
        prompt = prompt_of(server, **request)
        count = prompt_tokens(server)
        assert count == len(server.json("/tokenize", {"content": prompt})["tokens"])
        function["description"] += separator  # The client's own stays text.
        assert prompt_tokens(server) > count + 1
    system, turns = prompt.split("<｜User｜>")
    assert (
        "Be brief.\n\n## Tools\nYou have access to the following tools:\n\n### weather\n"
        'Description: Of a city\n\nParameters: {"type": "object"}\n\nIMPORTANT: '
    ) in system
    variables = {"messages": messages, "bos_token": "", "add_generation_prompt": True}
    assert "<｜User｜>" + turns == jinja2_text(source, variables)


# Like Nemotron Nano v2's, whose vocabulary has no token for any of these markers.
SPELLED_TEMPLATE = """
{%- if tools %}Call in <TOOLCALL>: {{ tools | tojson }}{% endif %}{{ messages[0].content }}
{{- '<think></think>' if enable_thinking is false else '<think>\n' }}"""
SPELLED_CALL = ["<TOOL", 'CALL>[{"name": "weather", "arguments": {"city": "Oslo"}}]</TOOLCALL>']


def test_markers_that_a_model_spells_out(serve, monkeypatch, tmp_path):
    script = ["1 <", " 2", ".</", "think", ">\n\n", "Sure.", *SPELLED_CALL]
    bytewise = server_support.PIECES[:257]
    pieces = map(str.encode, [*server_support.CONTROL, *script])
    monkeypatch.setattr(server_support, "PIECES", [*bytewise, *pieces])
    monkeypatch.setattr(server_support, "WHOLE", [])
    monkeypatch.setattr(server_support, "SCRIPTS", {"\n": script})
    with serve(model=write_scripted_model(tmp_path / "m.gguf"), template=SPELLED_TEMPLATE) as it:
        asked = {"messages": [user("Hi")]}
        reply = reply_to(it, asked | {"tools": TOOLS})
        assert (reply["reasoning_content"], reply["content"]) == ("1 < 2.", "Sure.")
        assert calls_of(reply) == [("weather", {"city": "Oslo"})]
        assert reply_to(it, asked | {"reasoning_format": "none"})["content"].endswith(
            "".join(script)
        )
        for budget, reasoning in [(2, "1 < 2"), (3, "1 < 2.")]:
            reply = reply_to(it, asked | {"thinking_budget_tokens": budget, "max_tokens": 12})
            assert reply["reasoning_content"] == reasoning and set(reply["content"]) == {"a"}
        reply = reply_to(it, asked | {"grammar": 'root ::= "Rain"'})
        assert (reply["reasoning_content"], reply["content"]) == ("1 < 2.", "Rain")
        assert "reasoning_content" not in reply_to(it, asked | {"enable_thinking": False})


HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|constrain|>"]
ANALYSIS = ["<|channel|>", "analysis", "<|message|>", "Look it up", "<|end|>", "<|start|>"]
ASKED = {"messages": [user("Hi")], "tools": TOOLS}


@pytest.fixture
def gpt_oss(serve, model_that_says, published):
    """Serves a model that reasons, and then writes these tokens."""
    template = published("openai-gpt-oss-120b") + "@say@"
    return lambda *rest: serve(model=model_that_says([*ANALYSIS, *rest], template, HARMONY))


def test_harmonys_channels_part_reasoning_from_content(gpt_oss):
    with gpt_oss("assistant<|channel|>final<|message|>", "Sunny") as it:
        for fields in [{}, {"tool_choice": "none"}, {"tool_choice": "auto", "tools": []}]:
            reply = reply_to(it, ASKED | fields)
            assert (reply["reasoning_content"], reply["content"]) == ("Look it up", "Sunny")
        whole = reply_to(it, ASKED | {"reasoning_format": "none"})
        assert whole["content"] == "<think>Look it up</think>Sunny"
        held = reply_to(it, {"messages": [user("Hi")], "grammar": 'root ::= "Rain"'})
        assert (held["reasoning_content"], held["content"]) == ("Look it up", "Rain")
        brief = reply_to(it, ASKED | {"thinking_budget_tokens": 0})
        assert (brief.get("reasoning_content", ""), brief["content"]) == ("", "Sunny")


def test_a_harmony_message_to_a_tool_is_a_call(gpt_oss):
    header = ["assistant<|channel|>commentary to=functions.weather ", "<|constrain|>"]
    with gpt_oss(*header, "json<|message|>", '{"city": "Oslo"}') as it:
        for choice in ["auto", "required"]:
            reply = reply_to(it, ASKED | {"tool_choice": choice})
            assert (reply["reasoning_content"], reply["content"] or "") == ("Look it up", "")
            assert calls_of(reply) == [("weather", {"city": "Oslo"})]
        # The template takes a text or reasoning before a call, and a client may send both.
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Dry"}
        prompt = prompt_of(it, [user("Hi"), reply | {"content": "Wait."}, result], tools=TOOLS)
        assert "<|message|>Look it up\n\nWait.<|end|>" in prompt


def test_gpt_oss_is_kept_from_reasoning_by_an_empty_analysis(serve, published):
    with serve(template=published("openai-gpt-oss-120b")) as it:
        assert prompt_of(it, reasoning_effort="none").endswith(
            "assistant<|channel|>analysis<|message|><|end|><|start|>assistant"
        )


def test_gemma4_reasons_and_calls(serve, model_that_says, published):
    thought = ["<|channel>", "thought", "\n", "Look it up", "<channel|>"]
    call = ["<|tool_call>", "call:weather{city:", '<|"|>', 'Oslo<|"|>}', "<tool_call|>"]
    markers = [piece for piece in thought + call if piece.startswith("<")]
    template = published("google-gemma-4-31B-it") + "@say@"
    with serve(model=model_that_says(thought + call, template, markers)) as it:
        for choice in ["auto", "required"]:
            reply = reply_to(it, ASKED | {"tool_choice": choice, "reasoning_effort": "high"})
            assert reply["reasoning_content"] == "Look it up"
            assert calls_of(reply) == [("weather", {"city": "Oslo"})]


def test_xml_arguments_take_their_types_from_the_schema(serve, model_that_says, published):
    schemas = {
        "reference": ({"$ref": "#/$defs/code"}, "7"),
        "every": ({"allOf": [{"$ref": "#/$defs/code"}]}, "true"),
        "optional": ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "1.5"),
        "constant": ({"const": "1"}, "1"),
        "mixed": ({"enum": ["1", 2]}, 2),
        "implied": ({"pattern": "^[0-9]+$"}, "12"),
        "listed": ({"type": ["string", "integer"]}, 3),
    }
    properties = {name: schema for name, (schema, _) in schemas.items()}
    arguments = {name: value for name, (_, value) in schemas.items()} | {"other": "4"}
    record = {"properties": properties, "additionalProperties": {"type": "string"}}
    schema = {"$ref": "#/$defs/record", "$defs": {"code": {"type": "string"}, "record": record}}
    text = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    model = model_that_says(f"<function=f>\n{text}</function>", published("Qwen3-Coder") + "@say@")
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with serve(model=model) as it:
        reply = reply_to(it, {"messages": [user("Hi")], "tools": [tool]})
    assert calls_of(reply) == [("f", arguments)]


def test_an_effort_becomes_the_nearest_that_the_template_takes(serve):
    levels = {"none": "off", "minimal": "low", "low": "low", "medium": "medium"}
    levels |= {"high": "xhigh", "max": "xhigh", "default": "xhigh"}
    with serve(template=EFFORT_TEMPLATE) as server:
        for asked, given in levels.items():
            for fields in [
                {"reasoning_effort": asked},
                {"reasoning": {"effort": asked}},
                {"output_config": {"effort": asked}},
            ]:
                assert prompt_of(server, **fields) == f"{given} Hi", fields
        assert prompt_of(server, chat_template_kwargs={"reasoning_effort": "minimal"}) == "low Hi"
        assert prompt_of(server, thinking_budget_tokens=9) == "xhigh 9 Hi"
        disabled = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
        assert prompt_of(server, **disabled) == "off Hi"
        assert "xhigh" in server.refusal(CHAT, {"messages": [user("")], "reasoning_effort": "lo"})

        body = {"messages": [user("Hi")], "input": "Hi", "max_tokens": 1}
        low = {"output_config": {"effort": "low"}}
        assert server.json(f"{MESSAGES}/count_tokens", body | low)["input_tokens"] == len("low Hi")
        usage = server.json(RESPONSES, body | {"reasoning": {"effort": "low"}})["usage"]
        assert usage["input_tokens"] == len("low Hi")


@pytest.mark.parametrize(
    ("flags", "env", "prompt"),
    [
        ([], {"LLAMA_ARG_REASONING": "off"}, "off Hi"),
        (["--reasoning", "auto"], {"LLAMA_ARG_REASONING": "off"}, "xhigh Hi"),
        (["--chat-template-kwargs", '{"thinking_budget": 1}', "-rea", "off"], {}, "off 1 Hi"),
        ([], {"LLAMA_ARG_REASONING_EFFORT": "minimal"}, "low Hi"),
    ],
)
def test_reasoning_flags_set_the_default(serve, flags, env, prompt):
    with serve(*flags, template=EFFORT_TEMPLATE, env=env) as server:
        assert prompt_of(server) == prompt
        assert prompt_of(server, reasoning_effort="medium").startswith("medium")


def test_reasoning_is_turned_off_where_the_template_has_no_switch(serve):
    with serve("--reasoning", "off", template="{{ messages[0].content }}<think>") as server:
        assert prompt_of(server) == "Hi<think>\n</think>\n\n"
        assert prompt_of(server, enable_thinking=True) == "Hi<think>"


def test_a_thinking_budget_closes_the_reasoning(server):
    assert reply_to(server, cued("@think@", thinking_budget_tokens=1))["reasoning_content"] == "Add"


def test_llama_knows_the_date(serve, published):
    with serve(template=published("meta-llama-Llama-3.1-8B-Instruct")) as server:
        days = [time.strftime("%d %b %Y")]
        prompt = prompt_of(server)
    assert re.search("Today Date: (.*)", prompt)[1] in [*days, time.strftime("%d %b %Y")]


def test_unfinished_reasoning_is_continued(server):
    messages = [user("Hi"), {"role": "assistant", "reasoning_content": "So @count@"}]
    assert prompt_of(server, messages).endswith("assistant\n<think>So @count@")
    reply = reply_to(server, {"messages": messages})
    assert (reply.get("reasoning_content"), reply["content"]) == ("one two", "")


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
        (CHAT, {"audio": {"voice": "alloy", "format": "wav"}}, "audio"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"function_call": {"name": "f"}}, "function_call"),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": {}}, "response_format"),
        (RESPONSES, {"prompt": {"id": "p"}}, "prompt"),
        (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include[0]"),
        (MESSAGES, {"mcp_servers": [{"name": "s"}]}, "mcp_servers"),
    ],
)
def test_what_the_server_cannot_do_is_refused(server, path, fields, name):
    assert f"`{name}`" in server.refusal(path, cued("@count@", input="Hi") | fields)


@pytest.mark.parametrize(
    "fields", [{"response_format": {}}, {"modalities": ["text"]}, {"functions": []}]
)
def test_a_field_that_asks_for_nothing_is_taken(server, fields):
    assert reply_to(server, cued("@count@", **fields))["content"] == "one two"


def test_a_model_without_a_template_chats_in_chatml(kamerton, serve, model_that_says):
    model = model_that_says("unused", template="")
    with serve(model=model) as server:
        assert prompt_of(server) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        body = {"messages": [user("Hi")], "grammar": 'root ::= "Yes<|im_end|>More"'}
        assert reply_to(server, body)["content"] == "Yes"
        assert server.log.count("ChatML") == 1
    result = kamerton("run", "-m", model, "-cnv", "-p", "Hi", "-n", 2, "--temp", 0)
    assert result.stdout.strip() == "aa" and "ChatML" in result.stderr


def test_an_agents_ids_suit_mistral(serve, published):
    call = {"id": "toolu_01A09q90qw90", "function": {"name": "weather", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Rain"})
    with serve(template=published("mistralai-Mistral-Nemo-Instruct-2407")) as server:
        prompt = prompt_of(server, messages, tools=TOOLS)
    assert re.search(r'AVAILABLE_TOOLS.*"id": "(\w{9})".*Rain.*"call_id": "\1"', prompt)


LEFT_OUT = '[A part of type "{}" is left out, because the model reads only text.]'
SEARCH_RESULT = {"type": "search_result", "title": "T", "source": "S"}


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}, "T\nD"),
        ({"type": "document", "source": {"type": "base64"}}, LEFT_OUT.format("document")),
        (SEARCH_RESULT | {"content": [{"type": "text", "text": "C"}]}, "T\nS\nC"),
        ({"type": "tool_reference", "tool_name": "now"}, "The tool now is available."),
        ({"type": "image", "source": {"type": "base64", "data": ""}}, LEFT_OUT.format("image")),
        ({"rows": 3}, '{"rows":3}'),
    ],
)
def test_a_tools_result_becomes_text(server, part, text):
    def result(content):
        return [user("Hi"), {"role": "tool", "tool_call_id": "c", "content": content}]

    assert prompt_of(server, result([part])) == prompt_of(server, result(text))

    def length(path, content):
        block = {"type": "tool_result", "tool_use_id": "c", "content": content}
        item = {"type": "function_call_output", "call_id": "c", "output": content}
        body = {"messages": [user([block])], "input": [item], "max_tokens": 1}
        timings = server.json(path, body)["timings"]
        return timings["cache_n"] + timings["prompt_n"]

    for path in [MESSAGES, RESPONSES]:
        assert length(path, [part]) == length(path, text)


def test_only_allowed_tools_are_called(server):
    def reply(mode, tool):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}
        return reply_to(server, cued("@call@", tools=[*TOOLS, NOW], tool_choice=choice))

    assert calls_of(reply("auto", TOOLS[0])) == [("weather", {"city": 'Pa"ris'})]
    for mode in ["auto", "required"]:
        names = {call["function"]["name"] for call in reply(mode, NOW)["tool_calls"]}
        assert names == {"now"}

    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "absent"}]}
    body = cued("@count@", input="Hi", tools=[{"type": "function"} | WEATHER], tool_choice=choice)
    assert "absent" in server.refusal(RESPONSES, body)


@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {}])
def test_a_keyword_that_cannot_be_enforced_leaves_the_others(server, choice):
    properties = {"city": {"const": "Oslo"}, "days": {"multipleOf": 3, "not": {"const": 6}}}
    schema = {"properties": properties, "required": ["city"], "minProperties": 2}
    function = {"name": "weather", "parameters": schema, "strict": not choice}
    body = cued("@call@", tools=[{"type": "function", "function": function}], **choice)
    assert '"Oslo"' in reply_to(server, body)["tool_calls"][0]["function"]["arguments"]


def test_a_custom_tool_takes_free_text(serve, model_that_says):
    patch = '*** Begin Patch\n+"é"'
    call = json.dumps({"name": "patch", "arguments": {"input": patch}})
    cue = {"chat_template_kwargs": {"cue": "@say@"}}
    with serve(model=model_that_says(f"<tool_call>\n{call}\n</tool_call>")) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
        tools = [{"type": "custom", "name": "patch", "format": grammar}]
        with client.responses.stream(model="m", input="Hi", tools=tools, extra_body=cue) as stream:
            deltas = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
            (item,) = stream.get_final_response().output
        assert (item.type, item.input, "".join(deltas)) == ("custom_tool_call", patch, patch)
        output = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
        history = [user("Hi"), item.to_dict(), output]
        assert client.responses.create(model="m", input=history, tools=tools, extra_body=cue).output

        tools = [{"type": "custom", "custom": {"name": "patch"}}]
        message = reply_to(server, cued("@say@", tools=tools))
        assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": patch}
        assert json.dumps({"input": patch}, ensure_ascii=False) in prompt_of(
            server, [user("Hi"), message]
        )
        chunks = server.events(CHAT, cued("@say@", tools=tools))[:-1]
        calls = [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", [])]
        assert [call["custom"]["input"] for call in calls] == [patch]


def test_a_sampler_that_is_off_is_taken(kamerton, scripted):
    def run(*flags, **options):
        command = [
            "run",
            "-m",
            scripted,
            "-no-cnv",
            "-p",
            "@count@",
            "--no-display-prompt",
            "-n",
            9,
        ]
        return kamerton(*command, *flags, **options).stdout.strip()

    off = ["--mirostat", 0, "--mirostat-lr", 0.1, "--typical", 1, "--top-n-sigma", 0]
    off += ["--xtc-probability", 0, "--dry-multiplier", 0, "--dynatemp-range", 0]
    assert run(*off, "--samplers", "top_k;top_p;min_p;temperature;dry;typ_p;xtc") == "one two"
    hot = ["--temp", 1000, "--seed", 1, "--min-p", 0, "--top-p", 1]
    assert run(*hot) != run(*hot, "--sampling-seq", "kp") == "one two"
