"""Token ids against the published sets and the `tokenizers` package."""

import json
import random

import gguf
import pytest
from commands_support import rewrite
from formats_support import edit_json, read_gguf, write_checkpoint
from server_support import Server, token
from text_support import ask
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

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


def load(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def assert_agrees(driver, model, oracle, more_texts=()):
    texts = [*AWKWARD, *random_texts(), *more_texts]
    for text, answer in zip(texts, ask(driver, model, texts), strict=True):
        ids = oracle.encode(text, add_special_tokens=False).ids
        assert answer == {"ids": ids, "decoded": oracle.decode(ids, skip_special_tokens=False)}, (
            text
        )


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "bert-bge"])
def test_published_ids(built, shared_data, name):
    model = shared_data / "tokenizers" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    listed = model.with_suffix(".gguf.inp").read_bytes().decode()
    texts = listed.removesuffix(separator).split(separator)
    lines = model.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    answers = ask(built("tokenizer_driver"), model, texts)
    assert [answer["ids"] for answer in answers] == [list(map(int, line.split())) for line in lines]


def test_phi3s_markers_take_the_space_after_them(built, llama_cpp, shared_data, tmp_path):
    """Phi-3's vocabulary is Llama 2's, with markers added."""
    llama = shared_data / "tokenizers" / "ggml-vocab-llama-spm.gguf"
    keys = read_gguf(llama)[0]
    markers = ["<|endoftext|>", "<|assistant|>", "<|end|>", "<|user|>"]
    control = gguf.TokenType.CONTROL.value
    added = {"tokens": markers, "scores": [0.0] * 4, "token_type": [control] * 4}
    lists = {f"tokenizer.ggml.{k}": keys[f"tokenizer.ggml.{k}"] + more for k, more in added.items()}
    model = tmp_path / "phi3.gguf"
    rewrite(llama, model, {"general.architecture": "phi3", "general.name": "Phi3"} | lists)
    text = "<s> a<|user|>\n Hi <|end|>\n<|assistant|>\n<|endoftext|> b</s> c"
    flags = ("-m", model, "--ids", "--stdin", "--no-bos", "--no-escape", "--log-disable")
    expected = json.loads(llama_cpp("llama-tokenize")(*flags, input=text).stdout)
    assert ask(built("tokenizer_driver"), model, [text])[0]["ids"] == expected


def test_gpt2_agrees_with_tokenizers(built, shared_data, download):
    folder = download("openai-community/gpt2", ["tokenizer.json"])
    model = shared_data / "tokenizers" / "ggml-vocab-gpt-2.gguf"
    assert_agrees(built("tokenizer_driver"), model, load(folder))


def test_smollm2_agrees_with_tokenizers(built, smollm2, smollm2_dir):
    assert_agrees(built("tokenizer_driver"), smollm2("F16"), load(smollm2_dir))


def train_greedily(texts, size):
    """A BPE model trained on unsplit text, so that a word boundary in a wrong place changes ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@pytest.fixture(scope="module")
def greedy_model():
    return train_greedily(random_texts(), 8000)


def family_oracle(name, vocabulary, merges):
    import transformers
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    if name.startswith("qwen"):
        family = transformers.Qwen2Tokenizer if name == "qwen2" else transformers.Qwen3_5Tokenizer
        no_specials = dict.fromkeys(["unk_token", "eos_token", "pad_token"])
        return family(vocab=vocabulary, merges=merges, **no_specials).backend_tokenizer
    oracle = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name != "dbrx"))
    words = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[name]), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    oracle.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    oracle.decoder = decoders.ByteLevel()
    return oracle


def write_vocabulary(path, name, vocabulary, merges):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe", "dbrx", "tekken", "gpt-4o"])
def test_pre_tokenizers_agree_with_transformers(built, greedy_model, tmp_path, name):
    model = write_vocabulary(tmp_path / "vocabulary.gguf", name, *greedy_model)
    assert_agrees(built("tokenizer_driver"), model, family_oracle(name, *greedy_model))


def test_command_rs_plain_emoji_do_not_displace_their_twins(built, greedy_model, tmp_path):
    """Its vocabulary lists them as plain text, before the same bytes in the usual spelling."""
    from transformers import CohereTokenizer

    words, merges = greedy_model
    plain = ["\u200d", "😀", "❤"]
    assert "âĢį" in words  # The joiner's bytes.
    vocabulary = {word: index for index, word in enumerate([*plain, *sorted(words, key=words.get)])}
    roles = ["unk", "bos", "eos", "pad", "cls", "sep", "mask"]
    no_specials = {f"{role}_token": None for role in roles}
    oracle = CohereTokenizer(vocab=vocabulary, merges=merges, **no_specials).backend_tokenizer
    model = write_vocabulary(tmp_path / "vocabulary.gguf", "command-r", vocabulary, merges)
    assert_agrees(built("tokenizer_driver"), model, oracle)


PEER_NAMES = """
    gigachat a.x-4.0 mellum trillion roberta-bpe modern-bert jina-es jina-de jina-v1-en jina-v2-es
    jina-v2-de jina-v2-code command-r minerva-7b mellum2 midm-2.0 jina-v5-nano f2llmv2 stablelm2
    hunyuan megrez kormo solar-open grok-2 bailingmoe bailingmoe2 llada-moe minicpm5 seed-coder
    ufakzeka poro-chat bloom gpt3-finnish viking granite-embed-multi-97m kanana2 talkie minimax-m2
    deepseek-v3 hunyuan-dense joyai-llm glm4 default
"""


@pytest.fixture(scope="module")
def mixed_text():
    """Less what llama.cpp knowingly gets wrong: NFC, and the case of letters beyond ASCII."""
    parts = " ".join([*AWKWARD[2:4], *AWKWARD[5:7], AWKWARD[11], "你好，世界。 (aB|Cd) é… a/\n/"])
    fragments = [*parts.split(), *parts]
    return "".join(random.Random(2).choices(fragments, k=3000))


@pytest.fixture(scope="module")
def mixed_model(mixed_text):
    """Its last merges are dropped, so that it matters whether a whole word is looked up."""
    vocabulary, merges = train_greedily([mixed_text], 1500)
    return vocabulary, merges[:-300]


@pytest.mark.parametrize("name", PEER_NAMES.split())
def test_pre_tokenizers_agree_with_llama_cpp(
    built, llama_cpp, mixed_model, mixed_text, tmp_path, name
):
    model = write_vocabulary(tmp_path / "vocabulary.gguf", name, *mixed_model)
    flags = ["--ids", "--stdin", "--log-disable", "--no-bos", "--no-escape"]
    peer = llama_cpp("llama-tokenize")("-m", model, *flags, input=mixed_text.encode())
    assert ask(built("tokenizer_driver"), model, [mixed_text])[0]["ids"] == json.loads(peer.stdout)


@pytest.fixture
def convert(kamerton, tmp_path):
    """The GGUF file of a small model with that tokenizer."""

    def run(tokenizer, **special_tokens):
        size = tokenizer.get_vocab_size()
        folder = write_checkpoint(tmp_path / "model", num_hidden_layers=1, vocab_size=size)
        tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", **special_tokens)
        kamerton("convert", folder, tmp_path / "model.gguf", "F16")
        return tmp_path / "model.gguf"

    return run


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe"])
def test_byte_level_families_agree_once_converted(built, convert, greedy_model, name):
    """Qwen3 has Qwen2's rules, and LFM2 has Llama 3's."""
    oracle = family_oracle(name, *greedy_model)
    oracle.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    assert_agrees(built("tokenizer_driver"), convert(oracle), oracle)


def test_gemma_agrees_once_converted(built, convert):
    from transformers import GemmaTokenizer

    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(
        vocab_size=3000,
        limit_alphabet=110,  # The other letters fall back to bytes.
        special_tokens=specials + [f"<0x{byte:02X}>" for byte in range(256)],
        show_progress=False,
    )
    trained.train_from_iterator([text.replace("<|", "") for text in random_texts()], trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    oracle = GemmaTokenizer(vocab=model["vocab"], merges=merges).backend_tokenizer
    oracle.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    chat = "<bos><start_of_turn>user\n hi <end_of_turn>\n"
    assert_agrees(built("tokenizer_driver"), convert(oracle, eos_token="<eos>"), oracle, [chat])


@pytest.mark.parametrize(("lowercase", "strip"), [(True, None), (False, None), (True, False)])
def test_word_piece_agrees_once_converted(built, convert, minilm_dir, lowercase, strip):
    oracle = load(minilm_dir)
    oracle.no_padding()
    oracle.no_truncation()
    oracle.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip)
    model = convert(oracle, cls_token="[CLS]", sep_token="[SEP]", unk_token="[UNK]")
    texts = [*AWKWARD, *random_texts(), "a" * 100, "a" * 101, "is [MASK] ##ing [mask] ▁the ΟΔΟΣ"]
    # Only ids are compared, since this tokenizer loses the text's spaces.
    for text, answer in zip(texts, ask(built("tokenizer_driver"), model, texts), strict=True):
        assert answer["ids"] == oracle.encode(text, add_special_tokens=False).ids, text


def test_infill_ends_at_the_padding_of_a_filled_gap(kamerton, scripted, tmp_path):
    """The model writes "fil" and then "led". Here the first is Qwen2.5-Coder's padding."""
    names = ["tokenizer.ggml.tokens", "tokenizer.ggml.token_type"]
    tokens, kinds = map(read_gguf(scripted)[0].get, names)
    tokens[token("fil")], kinds[token("fil")] = "<|fim_pad|>", 3
    path = rewrite(scripted, tmp_path / "m.gguf", dict(zip(names, [tokens, kinds], strict=True)))
    with Server(kamerton, "-m", path, "-c", 256, "--no-disk-cache") as server:
        request = {"input_prefix": "a", "input_suffix": "b", "temperature": 0, "n_predict": 8}
        assert server.json("/infill", request)["content"] == ""
