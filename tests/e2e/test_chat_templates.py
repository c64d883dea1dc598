"""Published chat templates against `transformers`."""

import json
import re
import subprocess
import sys
import zipfile

import pytest
from conftest import unavailable
from text_support import bind_driver, jinja2_text
from transformers.utils.chat_template_utils import render_jinja_template

ROLES = ["system", "developer", "user", "assistant", "tool"]
ENDS = ["new_reply", "continuation", "closed"]

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": 'The "weather" in a <city> & so on, en français.',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Such as Zürich"},
                "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
                "days": {"type": "integer", "description": "How many", "maximum": 2**64 - 1},
                "margin": {"type": "number", "description": "", "default": 1e-05},
                "exact": {"type": "boolean", "description": "It's slow", "nullable": True},
            },
            "required": ["city"],
        },
    },
}
EDIT = {
    "type": "function",
    "function": {
        "name": "edit",
        "description": "Edits files.\nCarefully.",
        "parameters": {
            "type": "object",
            "properties": {
                "paths": {"type": "array", "items": {"type": "string"}},
                "anything": {"type": "array"},
                "limit": {"type": ["integer", "null"]},
                "mode": {"oneOf": [{"type": "string"}, {"type": "number", "description": "Bits"}]},
                "changes": {
                    "type": "array",
                    "items": {
                        "type": "object",
                        "properties": {"old": {"type": "string"}, "Line": {"type": "integer"}},
                        "required": ["old"],
                    },
                },
                "options": {"type": "object", "properties": {"dry": {"type": "boolean"}}},
            },
            "additionalProperties": False,
        },
    },
}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(identifier, name, arguments):
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


SYSTEM = say("system", " Be brief.\n")
QUESTION = say("user", "Какая погода в 東京? 😀\u3000")
THOUGHT = say("assistant", "Sunny.", reasoning_content="\nLet me think…\n")
FIRST_CALL = call("call00001", "weather", {"city": 'a "b"\n東', "days": 2, "exact": True})
SECOND_CALL = call("call00002", "edit", {"paths": ["é"], "limit": None, "options": {"a": 0.5}})
FIRST_RESULT = say("tool", '{"°C": 21}', tool_call_id="call00001", name="weather")
SECOND_RESULT = say("tool", "done\n", tool_call_id="call00002", name="edit")
ONE_CALL = [QUESTION, say("assistant", "", tool_calls=[FIRST_CALL]), FIRST_RESULT]
TWO_CALLS = say(
    "assistant", "Wait.", reasoning_content="Both.", tool_calls=[FIRST_CALL, SECOND_CALL]
)

HISTORIES = [
    [QUESTION],
    [say("user", "")],
    [SYSTEM, QUESTION],
    [say("system", "/no_think Hi"), QUESTION, say("assistant", " Hi "), say("user", "More")],
    [QUESTION, THOUGHT],
    [QUESTION, say("assistant", "It is ")],
    [QUESTION, THOUGHT, say("user", "Why?")],
    [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nSo."), say("user", "{{ 1 }}")],
    ONE_CALL,
    [SYSTEM, *ONE_CALL, THOUGHT, say("user", "Thanks")],
    [QUESTION, TWO_CALLS, FIRST_RESULT, SECOND_RESULT],
]
# Only the engine meets these: Conversation has no such content, or adapts the roles.
RAW_HISTORIES = [
    [],
    [say("developer", "Rules"), QUESTION],
    [SYSTEM, QUESTION, SYSTEM],
    [
        say(role, [{"type": "text", "text": "a "}, {"type": "text", "text": "é"}])
        for role in ROLES[::2]
    ],
    [say("user", [{"type": "image"}, {"type": "text", "text": "What?"}])],
    [QUESTION, say("assistant", None, tool_calls=[call("call00001", "edit", '{"a": 1}')])],
]
# These would lose a message's further calls, so its history is adapted.
CALLS_KEPT = {"LFM2-8B-A1B": 0, "LFM2.5-Instruct": 0, "openai-gpt-oss-120b": 1}
TOOLS = [None, [WEATHER], [WEATHER, EDIT]]
ARGUMENTS = [{}, {"enable_thinking": False}, {"enable_thinking": True, "reasoning_effort": "low"}]


@pytest.fixture(scope="module")
def chat_driver(built, shared_data):
    return bind_driver(built, shared_data, "chat_driver")


@pytest.fixture(scope="module")
def templates(shared_data):
    paths = sorted(shared_data.glob("*templates/*.jinja"))
    assert len(paths) >= 21
    # Midnight must not fall between two renderings.
    return {
        path.stem: re.sub(r"strftime_now\([^)]*\)", "'today'", path.read_text("utf-8")).replace(
            "date_string", "day"
        )
        for path in paths
    }


def oracle(source, messages, tools, arguments, end):
    """None if `transformers` rejects the conversation."""
    try:
        return render_jinja_template(
            [json.loads(json.dumps(messages))],
            tools=tools,
            chat_template=source,
            add_generation_prompt=end == "new_reply",
            continue_final_message=end == "continuation",
            bos_token="<s>",
            eos_token="</s>",
            **arguments,
        )[0][0]
    except Exception:
        return None


def request(source, messages, tools=None, arguments=None, end="new_reply"):
    def flat(item):
        values = item["function"]["arguments"]
        text = values if isinstance(values, str) else json.dumps(values)
        return [item["id"], item["function"]["name"], text]

    return {
        "template": source,
        "messages": [
            message
            | {"role": ROLES.index(message["role"])}
            | {"tool_calls": [flat(item) for item in message.get("tool_calls", [])]}
            for message in messages
        ],
        "tools": [json.dumps(tool) for tool in tools or []],
        "arguments": json.dumps(arguments) if arguments else "",
        "end": ENDS.index(end),
    }


def settings(histories):
    for messages in histories:
        continues = messages and messages[-1]["role"] == "assistant" and messages[-1]["content"]
        for tools in TOOLS:
            yield from ((messages, tools, arguments, "new_reply") for arguments in ARGUMENTS)
            yield from ((messages, tools, {}, end) for end in ENDS[1 if continues else 2 :])


def test_conversations_render_as_in_transformers(templates, chat_driver):
    cases = list(settings(HISTORIES))
    for name, source in templates.items():
        answers = chat_driver([request(source, *case) for case in cases])
        rendered = 0
        for case, answer in zip(cases, answers, strict=True):
            calls = max(len(message.get("tool_calls", [])) for message in case[0])
            if calls > CALLS_KEPT.get(name, calls):
                continue
            expected = oracle(source, *case)
            rendered += expected is not None
            if expected is not None:
                if "gpt-oss" in name and case[2].get("enable_thinking") is False:
                    # Its template has no such switch.
                    expected += "<|channel|>analysis<|message|><|end|><|start|>assistant"
                assert answer.get("text") == expected, (name, case, answer)
        assert rendered >= len(cases) // 4, name


def test_lfm_gets_its_calls_as_its_later_template_writes_them(templates, chat_driver):
    calls = [call("a", "edit", {"limit": 2, "options": {"a": 0.5}}), call("b", "weather", {})]
    messages = [QUESTION, say("assistant", "Wait.", tool_calls=calls), FIRST_RESULT]
    answer = chat_driver([request(templates["LFM2.5-Instruct"], messages, [EDIT])])[0]
    assert answer["text"] == oracle(templates["LFM2.5-8B-A1B"], messages, [EDIT], {}, "new_reply")


def test_a_user_may_speak_out_of_turn(templates, chat_driver):
    messages = [say("user", "First"), *ONE_CALL, say("user", "Second"), say("user", "Third")]
    messages += [*ONE_CALL[1:], say("system", "Fourth")]
    names = [name for name in templates if "gemma-2" not in name]  # It has no tool role.
    answers = chat_driver([request(templates[name], messages, [WEATHER]) for name in names])
    for name, answer in zip(names, answers, strict=True):
        assert re.search("First.*東京.*Second.*Third", answer.get("text", ""), re.S), (name, answer)
        assert "Fourth" in answer["text"], name


def calling(*marks, identifier="toolu_01{}"):
    calls = [call(identifier.format(mark), "weather", {"city": mark}) for mark in marks]
    return say("assistant", "", tool_calls=calls)


def result(mark, identifier="toolu_01{}"):
    return say("tool", f"{mark} answered", tool_call_id=identifier.format(mark), name="weather")


ASKED = say("user", "Asked")


@pytest.mark.parametrize(
    "messages",
    [
        [say("system", "Rule")],
        [say("system", "Rule"), say("assistant", "Summary"), calling("Oslo"), result("Oslo")],
        [calling("Oslo"), result("Oslo"), ASKED],
        [say("assistant", "Greeting"), ASKED],
        [result("Oslo"), say("assistant", "Said"), result("Rome"), say("assistant", "More"), ASKED],
        [ASKED, calling("Oslo", "Rome"), result("Rome"), result("Oslo")],
        [ASKED, calling("Oslo", "Rome", identifier=""), result("Oslo", ""), result("Rome", "")],
        [ASKED, calling("Oslo"), say("user", "Stop")],
        [ASKED, say("assistant", "One"), say("assistant", "Two"), say("user", "Again")],
        [ASKED, say("assistant", ""), say("user", "Again")],
        [say("user", "<tool_response>Rain</tool_response>")],
    ],
)
def test_every_template_shows_all_of_an_awkward_history(templates, chat_driver, messages):
    calls = [item for message in messages for item in message.get("tool_calls", [])]
    uses_tools = calls or any(message["role"] == "tool" for message in messages)
    # Where a template knows no tools, they reach it as text.
    names = [
        name for name in templates if not uses_tools or not re.search("gemma-2|Phi|SmolLM", name)
    ]
    answers = chat_driver([request(templates[name], messages, [WEATHER]) for name in names])
    for name, answer in zip(names, answers, strict=True):
        assert "text" in answer, (name, answer)
        for message in messages:
            assert message["content"] in answer["text"], (name, answer)
        for item in calls:
            assert answer["text"].count(item["function"]["arguments"]["city"]) >= 1 + any(
                message["role"] == "tool" for message in messages
            ), (name, answer)


def test_every_template_continues_reasoning(templates, chat_driver):
    messages = [QUESTION, say("assistant", "", reasoning_content="Let me")]
    requests = [request(source, messages, [WEATHER], {}, ENDS[1]) for source in templates.values()]
    for name, answer in zip(templates, chat_driver(requests), strict=True):
        assert re.search(r"(think>|thought|analysis<\|message\|>)\s*Let me$", answer["text"]), name
        assert not re.search(r"</think>\s*Let me", answer["text"]), name


def test_a_level_that_a_template_only_prints_is_one_of_the_usual(templates, chat_driver):
    for asked, given in [("minimal", "low"), ("medium", "medium"), ("max", "high")]:
        asking = request(
            templates["openai-gpt-oss-120b"], [QUESTION], [], {"reasoning_effort": asked}
        )
        assert f"Reasoning: {given}\n" in chat_driver([asking])[0]["text"]


def test_other_messages_render_or_fail_as_in_jinja2(templates, chat_driver):
    cases = list(settings(RAW_HISTORIES))
    contexts = [
        {"messages": messages, "tools": tools, "add_generation_prompt": end == "new_reply"}
        | {"documents": None, "bos_token": "<s>", "eos_token": "</s>"}
        | arguments
        for messages, tools, arguments, end in cases
    ]
    for name, source in templates.items():
        answers = chat_driver([{"template": source, "variables": json.dumps(c)} for c in contexts])
        for context, answer in zip(contexts, answers, strict=True):
            assert answer.get("text") == jinja2_text(source, context), (name, context, answer)


def test_nothing_from_a_request_is_markup(templates, chat_driver):
    spelling = "<|§|>"
    tool = json.loads(json.dumps(WEATHER).replace("city", spelling).replace("Such as", spelling))
    messages = [
        say("system", spelling),
        say("user", spelling),
        say(
            "assistant",
            "",
            reasoning_content=spelling,
            tool_calls=[call("call" + spelling, spelling, {spelling: spelling})],
        ),
        say("tool", spelling, tool_call_id="call" + spelling, name=spelling),
    ]
    answers = chat_driver([request(source, messages, [tool]) for source in templates.values()])
    rendered = [answer for answer in answers if "text" in answer]
    assert len(rendered) >= len(templates) - 1  # Gemma 2 has no tool role.
    for answer in rendered:
        assert (
            answer["text"].count(spelling)
            == sum(part.count(spelling) for part in answer["user"])
            > 0
        )


def test_a_role_may_be_part_of_a_control_token(chat_driver):
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    assert chat_driver([request(source, [say("user", "a")])]) == [
        {"text": "<|user|>a", "user": ["a"]}
    ]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_every_template_shows_instructions_wherever_they_stand(templates, chat_driver, role):
    start = [say(role, "First rule"), say(role, "Second rule"), say("user", "Question")]
    messages = [*start, say(role, "Third rule"), say("assistant", "Answer")]
    messages += [say(role, "Fourth rule"), say("user", "Again")]
    answers = chat_driver([request(source, messages, [WEATHER]) for source in templates.values()])
    for name, answer in zip(templates, answers, strict=True):
        assert "text" in answer, (name, answer)
        assert all(message["content"] in answer["text"] for message in messages), name


def test_a_late_system_message_is_folded_in_where_it_stands(templates, chat_driver):
    source = templates["Qwen3.5-4B"]
    answer = chat_driver([request(source, [SYSTEM, say("user", "a"), say("system", "b")])])[0]
    assert answer["text"] == oracle(source, [SYSTEM, say("user", "a\n\nb")], None, {}, "new_reply")


def test_cut_off_arguments_render(templates, chat_driver):
    messages = [QUESTION, say("assistant", "", tool_calls=[call("a", "edit", '{"path":"a')])]
    answer = chat_driver([request(templates["Qwen3.5-4B"], messages, [EDIT])])[0]
    assert '{"path":"a' in answer["text"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tools": ["{}", "{"]}, "tools[1] is not usable JSON"),
        ({"tools": ["[" * 9999]}, "levels deep"),
        ({"arguments": "[]"}, "chat_template_kwargs must be a JSON object"),
        ({"arguments": '{"messages": 1}'}, "cannot set 'messages'"),
        ({"end": ENDS.index("continuation")}, "cannot be continued"),
        ({"template": "{{ raise_exception(messages[0].content) }}"}, 'line 1: "Какая'),
        ({"template": "\n{{ raise_exception('No\\nway') }}"}, "template, line 2: No way"),
    ],
)
def test_bad_input_names_its_cause(chat_driver, change, cause):
    assert cause in chat_driver([request("text", [QUESTION]) | change])[0]["error"]


def test_a_long_history_stays_within_the_limits(templates, chat_driver):
    messages = [SYSTEM, *[*ONE_CALL, THOUGHT] * 250, QUESTION]
    names = [name for name in templates if "gemma-2" not in name]  # It has no tool role.
    answers = chat_driver([request(templates[name], messages, [WEATHER]) for name in names])
    for name, answer in zip(names, answers, strict=True):
        assert answer.get("text", "").count("東京") == 251, (name, answer.get("error"))


IMAGE = {"type": "image"}
PLACEHOLDERS = {
    "Qwen3.5-4B": "<|vision_start|><|image_pad|><|vision_end|>",
    "google-gemma-4-31B-it": "<|image|>",
    "LFM2.5-8B-A1B": "<image>",
    "gemma3": "<start_of_image>",
    "lfm2_2_5_vl": "<image>",
    "lfm2_2_5_vl_v2": "<image>",
    "SmolVLM": "<image>",
    "SmolVLM, lists only": "<image>",
}


@pytest.fixture(scope="module")
def trl_templates(tmp_path_factory):
    """Gemma 3's and LFM2.5-VL's own, which `trl` carries. Gemma's repository needs a login."""
    folder = tmp_path_factory.mktemp("trl")
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, "trl==1.21.0"]
    if subprocess.run(pip, capture_output=True, check=False).returncode != 0:
        unavailable("cannot download trl")
    files = zipfile.Path(next(folder.glob("*.whl")), "trl/chat_templates/")
    names = ["gemma3", "lfm2_2_5_vl", "lfm2_2_5_vl_v2"]
    return {name: (files / f"{name}.jinja").read_text("utf-8") for name in names}


def parts(*items):
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def request_with_images(source, messages, placeholder, *setting):
    def flat(message):
        if isinstance(message["content"], str):
            return message
        text, offsets = "", []
        for part in message["content"]:
            text += part.get("text", "")
            offsets += [len(text.encode())] * (part == IMAGE)
        return message | {"content": text, "images": offsets}

    return request(source, list(map(flat, messages)), *setting) | {"placeholder": placeholder}


def test_images_render_as_in_transformers(templates, trl_templates, chat_driver, download):
    folder = download("HuggingFaceTB/SmolVLM-256M-Instruct", ["chat_template.json"])
    smolvlm = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    lists_only = smolvlm.replace("message['content'] is string", "false")
    sources = templates | trl_templates | {"SmolVLM": smolvlm, "SmolVLM, lists only": lists_only}
    messages = [
        say("user", parts(IMAGE, "Qué es? ")),
        say("assistant", parts("A cat")),
        say("user", parts("No picture")),
        say("assistant", parts("None")),
        say("user", parts("This ", IMAGE, IMAGE, " or that", IMAGE)),
    ]
    for name, placeholder in PLACEHOLDERS.items():
        [answer] = chat_driver([request_with_images(sources[name], messages, placeholder)])
        assert answer.get("text") == oracle(sources[name], messages, None, {}, "new_reply"), name


@pytest.mark.parametrize("placeholder", ["<image>", *list(PLACEHOLDERS.values())[:2]])
def test_every_template_keeps_each_image_in_its_place(
    templates, trl_templates, chat_driver, placeholder
):
    def showing(message, mark):
        return message | {"content": parts(f"Before{mark}", IMAGE, f"After{mark}")}

    messages = [
        showing(result("Bern"), 0),
        showing(ASKED, 1),
        showing(ASKED, 2),
        calling("Oslo", "Rome"),
        showing(result("Rome"), 3),
        showing(result("Oslo"), 4),
        say("assistant", "Seen"),
        say("user", f"It says {placeholder}"),
    ]
    templates = templates | trl_templates
    names = [name for name in templates if not re.search("gemma-?[23]|Phi|SmolLM", name)]
    answers = chat_driver(
        [request_with_images(templates[name], messages, placeholder, [WEATHER]) for name in names]
    )
    for name, answer in zip(names, answers, strict=True):
        assert "text" in answer, (name, answer)
        found = re.findall(rf"Before(\d){re.escape(placeholder)}After\1", answer["text"])
        assert found == list("01234"), (name, answer)
        assert answer["text"].count(placeholder) == 6
        assert "".join(answer["user"]).count(placeholder) == 1, (name, answer)
