"""What the tests of src/text share: their drivers, and Jinja2 as `transformers` sets it up."""

import functools
import json


def ask(driver, vocabulary, requests):
    """A driver's answer to each request."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    answers = [
        json.loads(line) for line in driver(vocabulary, input=lines.encode()).stdout.splitlines()
    ]
    assert len(answers) == len(requests)
    return answers


def bind_driver(built, shared_data, name, vocabulary="llama-spm"):
    """`ask`, for one driver and one of the public vocabularies."""
    path = shared_data / "tokenizers" / f"ggml-vocab-{vocabulary}.gguf"
    return functools.partial(ask, built(name), path)


def jinja2_text(source, variables):
    """None if Jinja2 rejects the template or the variables."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        return _compile_jinja_template(source).render(**variables)
    except Exception:
        return None
