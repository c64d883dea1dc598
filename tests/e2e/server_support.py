"""A running `kamerton serve`, and a model whose replies are known in advance."""

import http.client
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from formats_support import finish_gguf

CHAT = "/v1/chat/completions"
PATIENCE = 120

# ChatML with Hermes tool calls. It takes only a leading system message, as many templates do.
TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\nCall these inside <tool_call></tool_call>:\n' }}
{{- tools | tojson }}{{ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}
{%- endif %}
{{- '<|im_start|>' + m.role + (' ' + m.name if m.name else '') + '\n' }}
{%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{{ cue }}{% endif %}"""

# After a cue, the scripted model writes these tokens and ends. After anything else it writes "a"
# without end.
SCRIPTS = {
    "@count@": ["one", " two"],
    "@ask@": ["Why", "?\n", "So"],
    "@bytes@": [b"\xe9", b"\x9f", b"\xb3", b"\xff"],
    "@think@": ["<think>", "Add", " </", "think>", " them", "</think>", "It is", " four"],
    "@call@": [
        "Looking.",
        "<tool_call>",
        '\n{"name": "weather", "arguments": {"city": "',
        'Pa\\"',
        'ris"}}\n',
        "</tool_call>",
    ],
    "<|fim_middle|>": ["fil", "led"],
}
CONTROL = ["<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
WHOLE = [cue for cue in SCRIPTS if cue not in CONTROL]
WHOLE += ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


def as_bytes(piece):
    return piece.encode() if isinstance(piece, str) else piece


PIECES = [bytes([byte]) for byte in range(256)] + [b"th"]
PIECES += map(as_bytes, itertools.chain(CONTROL, WHOLE, *SCRIPTS.values()))
PIECES = list(dict.fromkeys(PIECES))


def token(piece):
    return PIECES.index(as_bytes(piece))


def write_scripted_model(path):
    """Embeddings are one-hot and the one layer adds nothing, so the output matrix is a table of
    which token follows which."""
    width, inner = 320, 64
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(b) if b in visible else chr(256 + hidden.index(b)) for b in range(256)]
    kinds = {token(piece): 3 for piece in CONTROL} | {token(piece): 4 for piece in WHOLE}

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1 << 20)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_key_length(inner)
    writer.add_value_length(inner)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["".join(letters[byte] for byte in piece) for piece in PIECES])
    writer.add_token_types([kinds.get(index, 1) for index in range(len(PIECES))])
    writer.add_token_merges(["t h"])
    writer.add_eos_token_id(token("<|im_end|>"))
    writer.add_add_bos_token(False)
    for key, piece in zip(["pre", "suf", "mid"], CONTROL[2:], strict=True):
        writer.add_uint32(f"tokenizer.ggml.fim_{key}_token_id", token(piece))
    writer.add_chat_template(TEMPLATE)

    following = np.full(len(PIECES), token("a"))
    for cue, script in SCRIPTS.items():
        for before, after in itertools.pairwise([cue, *script, "<|im_end|>"]):
            following[token(before)] = token(after)
    output = np.zeros((len(PIECES), width))
    output[following, np.arange(len(PIECES))] = 1
    tensors = {"token_embd": np.eye(len(PIECES), width), "output": output}
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        tensors[name] = np.ones(width)
    for name in ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]:
        tensors[f"blk.0.{name}"] = np.zeros((inner, width))
    for name in ["attn_output", "ffn_down"]:
        tensors[f"blk.0.{name}"] = np.zeros((width, inner))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    finish_gguf(writer)
    return path


def user(text):
    return {"role": "user", "content": text}


def cued(cue, **fields):
    """A chat request that makes the scripted model follow that cue."""
    return {"messages": [user("Hi")], "chat_template_kwargs": {"cue": cue}} | fields


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body.decode())

    def events(self):
        """The data of each server-sent event."""
        lines = re.findall(r"^data: (.*)\n\n", self.body.decode(), re.MULTILINE)
        return [line if line == "[DONE]" else json.loads(line) for line in lines]


class Server:
    """A context manager. On leaving it, the server must stop with that exit status."""

    def __init__(self, program, *arguments, env=None, status=0):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._status = status
        words = [] if program.path.name.endswith("-server") else ["serve"]
        self.process = subprocess.Popen(
            [program.path, *words, "--port", "0", "-t", "1", *map(str, arguments)],
            stderr=self._log,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        )

    def __enter__(self):
        def ready():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on https?://.*:(\d+)(/.*)?\n", self.log)

        self.port = int(wait_until(ready)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, kind, *_):
        try:
            self.process.terminate()
            assert kind or self.process.wait(PATIENCE) == self._status, self.log[-8000:]
        finally:
            self.process.kill()
            self.process.wait()
            self._log.close()

    def kill(self):
        self._status = -signal.SIGKILL
        self.process.kill()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def start(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection. A body that is not bytes goes as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def send(self, *arguments, **options):
        connection = self.start(*arguments, **options)
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def json(self, path, body=None):
        answer = self.send(path, body)
        assert answer.status == 200, answer.body
        return answer.json()

    def events(self, path, body):
        answer = self.send(path, body | {"stream": True})
        assert answer.headers["Content-Type"] == "text/event-stream", answer.body
        return answer.events()

    def refusal(self, path, body, status=400, **options):
        """The message of an error, which must have that status."""
        answer = self.send(path, body, **options)
        assert answer.status == status, answer.body
        return answer.json()["error"]["message"]

    def metric(self, name):
        text = self.send("/metrics").body.decode()
        return float(re.search(rf"^\w+:{name} (.*)$", text, re.MULTILINE)[1])
