"""Token ids against the published sets and the `tokenizers` package."""

import random

import pytest
from text_support import ask
from tokenizers import Tokenizer

AWKWARD = [
    "",
    " ",
    "\n\n\n",
    "a  b   c\t\td \n e\r\n\r\n",
    " " * 300 + "x" + " " * 300,
    "I'm he's THEY'RE we'Ll don’t 'tis '''s",
    "1 12 123 1234 3.14159 1,000,000 ½ ² Ⅷ ٣٤ １２ a1b22  3",
    "naïve nai\u0308ve ﬁ Å \u212b İstanbul ǅ ß",
    "Привет, мир! 你好，世界。こんにちは 안녕 مرحبا שלום नमस्ते สวัสดี",
    "👩‍👩‍👧‍👦 🇺🇦 ❤️ 😀😀",
    "\x00\x01\x04\x1c\x1f\x7f\x85\xa0\xad\u180e\u200b\u2028\u2029\u3000\ufeff\ufffd\U0010ffff",
    "def f(x):\n    return {'a': x**2}  # ok\n\n\n\t}\n",
    "<|endoftext|>a<|im_start|>user\n hi <|im_end|> <|im_end <repo_name><|endoftext|>",
    "a" * 5000,
    "=-" * 2000,
]


def random_texts():
    generator = random.Random(1)
    letters = sorted(set("".join(AWKWARD)))
    fragments = [*letters, *" ".join(AWKWARD[:-2]).split(), *[" "] * 60, *["\n"] * 20]
    return ["".join(generator.choices(fragments, k=generator.randint(1, 24))) for _ in range(3000)]


def assert_agrees(driver, model, tokenizer_json):
    oracle = Tokenizer.from_file(str(tokenizer_json))
    texts = AWKWARD + random_texts()
    for text, answer in zip(texts, ask(driver, model, texts), strict=True):
        ids = oracle.encode(text, add_special_tokens=False).ids
        assert answer == {"ids": ids, "decoded": oracle.decode(ids, skip_special_tokens=False)}, (
            text
        )


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_published_ids(built, shared_data, name):
    model = shared_data / "tokenizers" / f"ggml-vocab-{name}.gguf"
    texts = (
        model.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    lines = model.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    answers = ask(built("tokenizer_driver"), model, texts)
    assert [answer["ids"] for answer in answers] == [list(map(int, line.split())) for line in lines]


def test_gpt2_agrees_with_tokenizers(built, shared_data, download):
    folder = download("openai-community/gpt2", ["tokenizer.json"])
    model = shared_data / "tokenizers" / "ggml-vocab-gpt-2.gguf"
    assert_agrees(built("tokenizer_driver"), model, folder / "tokenizer.json")


def test_smollm2_agrees_with_tokenizers(built, smollm2, smollm2_dir):
    assert_agrees(built("tokenizer_driver"), smollm2("F16"), smollm2_dir / "tokenizer.json")
