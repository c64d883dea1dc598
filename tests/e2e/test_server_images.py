"""Images through each dialect and its official package, and in the prompt cache."""

import base64
import json
import random

import ollama
import pytest
from seeing_support import (  # noqa: F401
    IMAGE_TOKENS,
    data_url,
    image_part,
    in_base64,
    picture,
    seeing,
    text_part,
)
from server_support import CHAT, Server, user
from test_server_sdks import anthropic_client, openai_client

RED, BLUE = picture("red"), picture("blue", "JPEG")


def serving(kamerton, files, *flags, **options):
    model, projector = files
    flags = ["-c", 2048, "--metrics", "--temp", 0, "-n", 2, *flags]
    return Server(kamerton, "-m", model, "-mm", projector, *flags, **options)


@pytest.fixture(scope="module")
def server(kamerton, seeing):  # noqa: F811
    with serving(kamerton, seeing, "--no-disk-cache") as running:
        yield running


def anthropic_image(file):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(file)}
    return {"type": "image", "source": source}


def responses_image(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def rendered(server, messages):
    return server.json("/apply-template", {"messages": messages})["prompt"]


def test_every_dialect_makes_the_same_prompt(server):
    """Only the same images in the same places would find all of the first prompt in the cache."""
    encoded = server.metric("encoded_spans_total")
    first, second = picture("teal"), picture("gold", "WEBP")
    openai, anthropic = openai_client(server), anthropic_client(server)
    question = [user([image_part(first), image_part(second), text_part("Which?")])]
    count = openai.chat.completions.create(model="any", messages=question).usage.prompt_tokens
    bare = openai.chat.completions.create(model="any", messages=[user("Which?")])
    assert count == bare.usage.prompt_tokens + 2 * IMAGE_TOKENS
    assert server.json(f"{CHAT}/input_tokens", {"messages": question})["input_tokens"] == count

    parts = [*map(responses_image, [first, second]), {"type": "input_text", "text": "Which?"}]
    request = {"model": "any", "input": [user(parts)]}
    assert openai.responses.create(**request).usage.input_tokens_details.cached_tokens == count - 1
    assert openai.responses.input_tokens.count(**request).input_tokens == count

    parts = [*map(anthropic_image, [first, second]), text_part("Which?")]
    request = {"model": "any", "messages": [user(parts)]}
    usage = anthropic.messages.create(**request, max_tokens=2).usage
    assert usage.cache_read_input_tokens == count - 1
    assert anthropic.messages.count_tokens(**request).input_tokens == count

    client = ollama.Client(server.url)
    cached = server.metric("cached_tokens_total")
    client.chat("any", [user("Which?") | {"images": [first, second]}])
    client.generate("any", "Which?", images=[first, second])
    assert server.metric("cached_tokens_total") == cached + 2 * (count - 1)
    assert server.metric("encoded_spans_total") == encoded + 2


def test_a_tools_result_shows_its_image_in_every_dialect(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    content = [text_part("Seen:"), image_part(RED), text_part("No more")]
    messages = [
        user("Look"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": content},
    ]
    assert "tool look\nSeen:<image>No more<|im_end|>" in rendered(server, messages)
    openai = openai_client(server)
    count = openai.chat.completions.create(model="any", messages=messages).usage.prompt_tokens

    content[1] = responses_image(RED)
    items = [
        user("Look"),
        {"type": "function_call", "call_id": "1", **call["function"]},
        {"type": "function_call_output", "call_id": "1", "output": content},
    ]
    usage = openai.responses.create(model="any", input=items).usage
    assert usage.input_tokens_details.cached_tokens == count - 1

    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    for image in [anthropic_image(RED), {"type": "image", "data": in_base64(RED)}]:
        content[1] = image
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        turns = [user("Look"), {"role": "assistant", "content": [use]}, user([result])]
        reply = anthropic_client(server).messages.create(model="any", messages=turns, max_tokens=2)
        assert reply.usage.cache_read_input_tokens == count - 1

    # The client did not choose these, and could not go on without them.
    for image, reason in [(image_part(b"<svg/>"), "no JPEG"), ({"type": "image"}, "no data")]:
        content[1] = image
        assert reason in rendered(server, messages)


def test_text_that_spells_the_placeholder_stays_text(server):
    def count(text):
        body = {"messages": [user([text_part(text), image_part(RED)])]}
        return server.json(CHAT, body)["usage"]["prompt_tokens"]

    assert count("<image>") == count("") + len("<image>")


def test_base64_is_taken_as_clients_write_it(server):
    # What follows the picture makes this long enough to go around the JSON parser.
    file = picture("olive") + random.Random(0).randbytes(20_000 - len(picture("olive")))
    plain = in_base64(file)
    spellings = [plain, plain.rstrip("="), base64.encodebytes(file).decode()]
    spellings += [base64.urlsafe_b64encode(file).decode(), f"data:;base64,{plain}"]
    encoded = server.metric("encoded_spans_total")
    for text in spellings:
        body = json.dumps({"messages": [user([{"type": "image_url", "image_url": text}])]})
        server.json(CHAT, body.encode())
    server.json(CHAT, body.replace("/", "\\/").encode())
    assert server.metric("encoded_spans_total") == encoded + 1
    assert f"at byte {len(body) + 1}" in server.refusal(CHAT, body.encode() + b"}")


def test_an_image_must_be_sound_data(server, tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    requests = server.metric("requests_total")
    places = [f"{server.url}/icon.svg", (tmp_path / "red.png").as_uri(), str(tmp_path / "red.png")]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in [*places, "data:,x"]]
    parts += [{"type": "image", "source": {"type": "url", "url": places[0]}}]
    parts += [{"type": "input_image", "file_id": "file-1"}]
    cases = [(part, "fetches no URL") for part in parts]
    cases += [
        (image_part(RED[:-20]), "is a PNG image that is cut off"),
        (image_part(b"%PDF-1.7"), "is a PDF document"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "only text and images"),
    ]
    for part, complaint in cases:
        message = server.refusal(CHAT, {"messages": [user([text_part("A"), part])], "stream": True})
        assert "`messages[0].content[1]`" in message and complaint in message
    assert server.metric("requests_total") == requests
    with pytest.raises(ollama.ResponseError, match="`images` cannot be used with `raw`"):
        ollama.Client(server.url).generate("any", "Hi", images=[RED], raw=True)


def test_a_completion_takes_images_where_its_markers_are(server, scripted_server):
    """Only the same images in the same places would find all of the chat's prompt in the cache."""
    files = [picture("navy"), picture("pink", "GIF")]
    messages = [
        user([text_part("Is"), image_part(files[0]), text_part("as"), image_part(files[1])])
    ]
    count = server.json(CHAT, {"messages": messages})["usage"]["prompt_tokens"]
    text = rendered(server, messages).replace("<image>", server.json("/props")["media_marker"])
    prompt = {"prompt_string": text, "multimodal_data": list(map(in_base64, files))}
    assert server.json("/completion", {"prompt": prompt})["tokens_cached"] == count - 1
    replies = server.json("/completion", {"prompt": ["Hi", {"prompt_string": "Hi"}, prompt]})
    assert [reply["tokens_evaluated"] for reply in replies] == [2, 2, count]
    assert server.json("/v1/completions", {"prompt": prompt})["usage"]["prompt_tokens"] == count

    for change, complaint in [
        ({"prompt_string": "<__media__>"}, "but has 1 for 2"),
        ({"prompt_string": None}, "`prompt.prompt_string`"),
        ({"multimodal_data": [server.url, ""]}, "fetches no URL"),
        ({"multimodal_data": ["AAAA"] * 2}, "`prompt.multimodal_data[0]` is in an unknown format"),
    ]:
        assert complaint in server.refusal("/completion", {"prompt": prompt | change})
    assert "`echo`" in server.refusal("/v1/completions", {"prompt": prompt, "echo": True})
    assert "--mmproj" in scripted_server.refusal("/completion", {"prompt": prompt})


def test_clients_are_told_what_a_model_takes(server, scripted_server):
    for running, sees in [(server, True), (scripted_server, False)]:
        assert running.json("/props")["modalities"] == {"vision": sees, "audio": False}
        [model] = running.json("/v1/models")["data"]
        assert model["architecture"]["input_modalities"] == ["text"] + ["image"] * sees
        assert model["architecture"]["output_modalities"] == ["text"]
        assert ("vision" in ollama.Client(running.url).show("any").capabilities) == sees
    assert "--mmproj" in scripted_server.refusal(CHAT, {"messages": [user([image_part(RED)])]})


def test_the_cache_goes_by_an_images_content(kamerton, seeing, tmp_path):  # noqa: F811
    def ask(server, file):
        parts = [text_part("x" * 100), image_part(file), text_part("y" * 100)]
        reply = server.json(CHAT, {"messages": [user(parts)], "logprobs": True})
        score = reply["choices"][0]["logprobs"]["content"][0]["logprob"]
        return reply["timings"]["cache_n"], reply["usage"]["prompt_tokens"], score

    before = 1 + len("user\n") + 100 + len("<fake_token_around_image><global-img>")
    env = {"XDG_CACHE_HOME": tmp_path, "XDG_STATE_HOME": tmp_path / "state"}
    with serving(kamerton, seeing, env=env) as server:
        _, count, red = ask(server, RED)
        cached, _, blue = ask(server, BLUE)
        assert 100 < cached <= before and abs(blue - red) > 1e-3
        assert ask(server, RED) == (count - 1, count, pytest.approx(red, abs=1e-4))
        assert server.metric("encoded_spans_total") == 2
    with serving(kamerton, seeing, env=env) as server:
        for file, score in [(BLUE, blue), (RED, red)]:
            assert ask(server, file) == (count - 1, count, pytest.approx(score, abs=1e-4))
        assert server.metric("encoded_spans_total") == 0
        assert ask(server, picture("green"))[0] <= before
        assert server.metric("encoded_spans_total") == 1
