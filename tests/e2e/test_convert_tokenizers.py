"""Converted vocabularies, run by llama.cpp, against the libraries that made them."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from families_support import save_model
from formats_support import TEMPLATE, TEXT, edit_json, read_gguf, refusal, write_checkpoint
from text_support import ask
from tokenizers import normalizers, pre_tokenizers, processors

SAMPLE = "the fork's  tuned at 44012 hertz,\n\nand naïve 音叉 rings 🎵"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROL, USER_DEFINED, UNUSED = 3, 4, 5


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", num_hidden_layers=1, vocab_size=320)


@pytest.fixture
def convert(built, folder, tmp_path):
    """Returns the `tokenizer.` keys, without that prefix."""

    def run():
        built("hub_driver")("convert", folder, tmp_path / "out.gguf", "F16")
        keys = read_gguf(tmp_path / "out.gguf")[0]
        return {k.removeprefix("tokenizer.").removeprefix("ggml."): v for k, v in keys.items()}

    return run


@pytest.fixture
def peer_ids(llama_cpp, tmp_path):
    """The sample's tokens, by the vocabulary that was converted last."""
    arguments = ("-m", tmp_path / "out.gguf", "--ids", "--stdin", "--log-disable")
    return lambda: json.loads(llama_cpp("llama-tokenize")(*arguments, input=SAMPLE).stdout)


@pytest.fixture
def our_ids(built, tmp_path):
    def run(texts):
        answers = ask(built("tokenizer_driver"), tmp_path / "out.gguf", texts)
        return [answer["ids"] for answer in answers]

    return run


def split_by(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, as_bytes])


def load_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2", "llama-bpe"])
def test_byte_level_rules_get_their_gguf_name(folder, convert, peer_ids, name):
    tokenizer = load_tokenizer(folder)
    if name == "smollm":
        steps = [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif name == "qwen2":
        tokenizer.pre_tokenizer = split_by(WORDS % r"\p{N}")
        tokenizer.normalizer = normalizers.NFC()
    elif name == "llama-bpe":
        tokenizer.pre_tokenizer = split_by(WORDS % r"\p{N}{1,3}")
        tokenizer.model.ignore_merges = True
        bos = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert convert()["pre"] == name
    assert peer_ids() == tokenizer.encode(SAMPLE).ids


# As published, but for the middle of V2's long list of letters.
DEEPSEEK_SPLITS = {
    "deepseek-llm": [
        "[\r\n]",
        "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\U0001e900-\U0001e943]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
        "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}


@pytest.mark.parametrize("name", DEEPSEEK_SPLITS)
def test_deepseeks_rules_get_their_gguf_name(folder, convert, our_ids, name):
    tokenizer = load_tokenizer(folder)
    steps = [pre_tokenizers.Split(tokenizers.Regex(it), "isolated") for it in DEEPSEEK_SPLITS[name]]
    steps += [pre_tokenizers.Digits(individual_digits=True)] if name == "deepseek-llm" else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert convert()["pre"] == name
    assert our_ids([SAMPLE, TEXT]) == [tokenizer.encode(text).ids for text in [SAMPLE, TEXT]]


def test_unknown_rules_are_refused_rather_than_guessed(built, folder, tmp_path):
    tokenizer = load_tokenizer(folder)
    tokenizer.pre_tokenizer = split_by(WORDS % r"\p{N}{1,2}")
    tokenizer.save(str(folder / "tokenizer.json"))
    arguments = ("convert", folder, tmp_path / "out.gguf", "F16")
    assert "splits text by rules" in refusal(built("hub_driver"), "UnsupportedError", *arguments)


def test_added_tokens_get_their_kinds_and_spare_rows_are_padded(folder, convert):
    tokenizer = load_tokenizer(folder)
    first = tokenizer.get_vocab_size()
    tokenizer.add_tokens(["<think>", "<|fim_prefix|>"])
    tokenizer.add_special_tokens(["[INST]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    keys = convert()
    assert keys["tokens"][first:][:4] == [
        "<think>",
        "<|fim_prefix|>",
        "[INST]",
        f"[PAD{first + 3}]",
    ]
    assert keys["token_type"][first:][:4] == [USER_DEFINED, CONTROL, CONTROL, UNUSED]
    assert (len(keys["tokens"]), keys["eos_token_id"]) == (320, 1)


def test_chat_templates_come_from_the_newest_place_that_has_one(folder, convert):
    assert convert()["chat_template"] == TEMPLATE
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    keys = convert()
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("plain", "tools")
    (folder / "chat_template.jinja").write_text("from the file\n")
    assert convert()["chat_template"] == "from the file\n"


def train_sentence_piece(folder, **changes):
    """Replaces the folder's tokenizer with one that has Llama 2's settings."""
    options = {
        "model_type": "bpe",
        "vocab_size": 310,
        "hard_vocab_limit": False,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "minloglevel": 2,
    } | changes
    model = io.BytesIO()
    train = sentencepiece.SentencePieceTrainer.train
    train(sentence_iterator=iter([TEXT]), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", bos_token={"content": "<s>"}, eos_token="</s>")
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentence_piece_model_converts(folder, convert, peer_ids, prefix):
    oracle = train_sentence_piece(folder, add_dummy_prefix=prefix)
    size = oracle.vocab_size()
    edit_json(folder / "added_tokens.json", **{"▁<PRE>": size})
    keys = convert()
    assert keys["scores"][:size] == [oracle.get_score(token) for token in range(size)]
    assert (keys["tokens"][size], keys["eos_token_id"]) == (" <PRE>", oracle.eos_id())
    assert peer_ids() == oracle.encode(SAMPLE, add_bos=True)


def add_tokenizer_json(folder, source, **metaspace):
    vocab = {source.id_to_piece(token): token for token in range(source.vocab_size())}
    cuts = [(piece[:at], piece[at:]) for piece in vocab for at in range(1, len(piece))]
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    model = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(**metaspace)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def test_sentence_piece_as_only_a_tokenizer_json_converts(folder, convert, peer_ids):
    source = train_sentence_piece(folder)
    (folder / "tokenizer.model").unlink()
    tokenizer = add_tokenizer_json(folder, source, prepend_scheme="first", split=False)
    assert convert()["model"] == "llama"
    assert peer_ids() == tokenizer.encode(SAMPLE).ids == source.encode(SAMPLE, add_bos=True)


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("with_model", [False, True])
def test_metaspace_gives_the_ids_of_tokenizers(folder, convert, our_ids, scheme, split, with_model):
    source = train_sentence_piece(folder, split_by_whitespace=False)
    if not with_model:
        (folder / "tokenizer.model").unlink()
    tokenizer = add_tokenizer_json(folder, source, prepend_scheme=scheme, split=split)
    convert()
    texts = ["a</s>b", "<s>the", "the</s> fork", " the", "  the", "▁the", "<s> </s>", TEXT[:300]]
    assert our_ids(texts) == [tokenizer.encode(t, add_special_tokens=False).ids for t in texts]


def test_added_tokens_take_the_space_that_they_are_told_to(folder, convert, our_ids):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    sides = {"<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<n>": {}}
    tokenizer.add_special_tokens([tokenizers.AddedToken(t, **side) for t, side in sides.items()])
    tokenizer.save(str(folder / "tokenizer.json"))
    convert()
    texts = ["a \n<l> b <r>\u3000\n c <n> d", "<r> <l>", " <l><r> "]
    assert our_ids(texts) == [tokenizer.encode(t, add_special_tokens=False).ids for t in texts]


def test_gemma4_keeps_its_merges(kamerton, our_ids, peer_ids, tmp_path):
    save_model(tmp_path, "gemma4 small")
    tokenizer = add_tokenizer_json(tmp_path, train_sentence_piece(tmp_path))
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    kamerton("convert", tmp_path, tmp_path / "out.gguf")
    assert read_gguf(tmp_path / "out.gguf")[0]["tokenizer.ggml.model"] == "gemma4"
    texts = [SAMPLE, TEXT[:300]]
    assert our_ids(texts) == [tokenizer.encode(t, add_special_tokens=False).ids for t in texts]
    assert peer_ids() == tokenizer.encode(SAMPLE).ids


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"model_type": "unigram"}, "not a BPE"), ({"normalization_rule_name": "nfkc"}, "normalises")],
)
def test_other_sentence_piece_models_are_refused(built, folder, tmp_path, changes, words):
    train_sentence_piece(folder, **changes)
    arguments = ("convert", folder, tmp_path / "out.gguf", "F16")
    assert words in refusal(built("hub_driver"), "UnsupportedError", *arguments)


def test_a_damaged_sentence_piece_model_converts_or_gives_one_line(built, folder, tmp_path):
    sound = train_sentence_piece(folder).serialized_model_proto()
    arguments = ("convert", folder, tmp_path / "out.gguf", "F16", "threads=1")
    for seed in range(40):
        rng = random.Random(seed)
        at = rng.randrange(len(sound) - 100)
        (folder / "tokenizer.model").write_bytes(sound[:at])
        assert "tokenizer.model" in refusal(built("hub_driver"), "FileError", *arguments)
        (folder / "tokenizer.model").write_bytes(sound[:at] + rng.randbytes(2) + sound[at + 2 :])
        errors = built("hub_driver")(*arguments, check=False).stderr.splitlines()
        assert [line.split(":")[0] for line in errors] in ([], ["FileError"], ["UnsupportedError"])


@pytest.mark.parametrize("nfc", [False, True])
@pytest.mark.parametrize(
    "pattern",
    [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s",
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    ],
    ids=["LFM2.5-8B-A1B", "possessive"],
)
def test_another_spelling_of_known_rules_converts(folder, convert, our_ids, pattern, nfc):
    tokenizer = load_tokenizer(folder)
    tokenizer.pre_tokenizer = split_by(pattern)
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    convert()
    texts = [SAMPLE, "IT'S \n \n\tthe  nai\u0308ve\t4 \t"]
    assert our_ids(texts) == [tokenizer.encode(text).ids for text in texts]


def test_a_text_ends_with_the_token_that_the_post_processor_names(folder, convert):
    """Qwen3-Embedding's is not its `eos_token`."""
    tokenizer = load_tokenizer(folder)
    end = processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), end])
    tokenizer.save(str(folder / "tokenizer.json"))
    keys = convert()
    assert keys["add_eos_token"] and [keys["eos_token_id"]] == tokenizer.encode("").ids
    assert keys["tokens"][keys["eot_token_id"]] == "<|im_end|>"


def test_a_frame_that_gguf_cannot_hold_is_refused(built, folder, tmp_path):
    tokenizer = load_tokenizer(folder)
    specials = [("<|endoftext|>", 0), ("<|im_end|>", 1)]
    frame = "$A <|im_end|> <|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(frame, None, specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    arguments = ("convert", folder, tmp_path / "out.gguf", "F16")
    assert "post_processor" in refusal(built("hub_driver"), "UnsupportedError", *arguments)


def test_an_added_token_past_the_last_row_is_left_out(folder, convert):
    """As in Gemma 3 1B, whose three files all name it."""
    plain = convert()
    token = {"content": "<image_soft_token>", "special": True}
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[*added, token | {"id": 320}])
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"320": token})
    edit_json(folder / "added_tokens.json", **{token["content"]: 320})
    assert convert() == plain
