"""GBNF and the matcher against Python's `re` and languages that are easy to decide."""

import itertools
import json
import random
import re

import pytest
from text_support import bind_driver


@pytest.fixture(scope="module")
def driver(built, shared_data):
    return bind_driver(built, shared_data, "grammar_driver", "gpt-2")


def words(letters, longest):
    return ["".join(w) for n in range(longest + 1) for w in itertools.product(letters, repeat=n)]


def random_expression(generator, depth, rules):
    """The same language as GBNF and as a regular expression. Some parts go into `rules`."""
    if depth == 0:
        atoms = [('"a"', "a"), ('"aé"', "aé"), ('""', ""), ("[aé]", "[aé]"), ("[^a]", "[^a]")]
        return generator.choice([*atoms, (r'"\U0001F600"', "😀"), (".", ".")])
    left, right = (random_expression(generator, generator.randrange(depth), rules) for _ in "lr")
    form = generator.choice(["({}{})", "({}{})", "({}|{})"])
    count = generator.choice(["", "", "?", "*", "+", "{2}", "{0,2}", "{2,}", "{1,3}", "{0}"])
    gbnf, regex = (form.format(*pair) + count for pair in zip(left, right, strict=True))
    if generator.random() < 0.4:
        rules.append(f"r{len(rules)} ::= {gbnf}")
        gbnf = f" r{len(rules) - 1} "
    return gbnf, f"({regex})"


def test_random_grammars_match_what_re_matches(driver):
    generator = random.Random(1)
    texts = words("aé😀", 4)
    requests, regexes = [], []
    for _ in range(150):
        rules = []
        gbnf, regex = random_expression(generator, 3, rules)
        requests.append(
            {"gbnf": "\n".join([f"root ::= {gbnf}", *rules]), "texts": texts, "check_masks": False}
        )
        regexes.append(regex)
    for request, regex, answer in zip(requests, regexes, driver(requests), strict=True):
        assert answer == {"texts": [bool(re.fullmatch(regex, t)) for t in texts]}, request["gbnf"]


def balanced(text):
    return not text or ("ab" in text and balanced(text.replace("ab", "")))


@pytest.mark.parametrize(
    ("gbnf", "decide"),
    [
        ('root ::= ("a" root "b")*', balanced),
        ('root ::= root root | "a" root "b" |', balanced),
        ('root ::= "a" root "a" | "b" root "b" | [ab]?', lambda text: text == text[::-1]),
        ('root ::= other "b" | "a"\nother ::= root', re.compile("ab*").fullmatch),
        ('root ::= "a" root | "b" never | "b"\nnever ::= "a" never', re.compile("a*b").fullmatch),
        ('# one\r\nroot ::= # two\n  "a"{ 1 , 2 }+ |\n  ( "b"\n) ', re.compile("a+|b").fullmatch),
    ],
)
def test_recursion_and_layout(driver, gbnf, decide):
    texts = words("ab", 7)
    assert driver([{"gbnf": gbnf, "texts": texts}]) == [{"texts": [bool(decide(t)) for t in texts]}]


def test_classes_hold_exactly_their_code_points(driver):
    edges = [0, 0x41, 0x7F, 0x7FF, 0x1234, 0xD7FF, 0xE000, 0xFFFF, 0x12345, 0x3FFFF, 0x10FFFF]
    codes = {edge + step for edge in edges for step in (-64, -1, 0, 1, 64)}
    codes = sorted(c for c in codes if 0 <= c < 0xD800 or 0xE000 <= c <= 0x10FFFF)
    ranges = list(itertools.combinations(edges, 2))
    texts = list(map(chr, codes))
    answers = driver(
        [{"gbnf": rf"root ::= [\U{a:08x}-\U{b:08x}]", "texts": texts} for a, b in ranges]
    )
    assert answers == [{"texts": [a <= code <= b for code in codes]} for a, b in ranges]


@pytest.fixture(scope="module")
def pieces(download):
    """The bytes of GPT-2's tokens. The last one, which is left out, ends the text."""
    path = download("openai-community/gpt2", ["tokenizer.json"]) / "tokenizer.json"
    ids = json.loads(path.read_bytes())["model"]["vocab"]
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    table = {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
    spellings = sorted(ids, key=ids.get)[:-1]
    return [bytes(table[letter] for letter in spelling) for spelling in spellings]


@pytest.mark.parametrize("start", [b"", b"ab\xd0", b"a" * 100, b"a" * 295, b"a" * 300])
def test_masks_hold_exactly_the_tokens_that_can_go_on(driver, pieces, start):
    def fits(data):
        return re.fullmatch("[ a-zа-я]{0,300}", data.decode(errors="replace"))

    def viable(data):
        return fits(data) or fits(data + b"\xb0") or fits(data + b"\x80")

    expected = [token for token, piece in enumerate(pieces) if viable(start + piece)]
    expected += [len(pieces)] if start and fits(start) else []
    tokens = [pieces.index(bytes([byte])) for byte in start]
    answers = driver([{"gbnf": "root ::= [ a-zа-я]{1,300}", "masks": [tokens]}])
    assert answers == [{"masks": [expected]}]


def test_deep_and_long_texts(driver):
    nested = ["(" * 20000 + ")" * count for count in (20000, 19999)]
    # More masks than the cache holds.
    counted = ["\x01" * count for count in (12000, 11999)]
    requests = [
        {"gbnf": 'root ::= ("(" root ")")?', "texts": nested},
        {"gbnf": r'root ::= "\x01"{12000}', "texts": counted},
    ]
    assert driver(requests) == [{"texts": [True, False]}] * 2


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ("", "no rule 'root'"),
        ('root ::= a\na ::= "a" b\n\n', "line 2: the rule 'b' is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2: the rule 'root' is defined twice"),
        ('root ::= "a\n\n', "line 1: the string is not closed"),
        ('root = "a"', "expected a rule's name and '::='"),
        ('root ::= ("a"', "expected ')'"),
        ('root ::= "a")', "found ')'"),
        ("root ::= [a", "ends too soon"),
        ("root ::= [z-a]", "out of order"),
        ('root ::= "a"{3,2}', "out of order"),
        ('root ::= "a"{99999999999}', "too large"),
        (r'root ::= "\q"', "backslash"),
        (r'root ::= "\xZZ"', "hexadecimal"),
        (r'root ::= "\UFFFFFFFF"', "U+10FFFF"),
        ('root ::= "a" root', "allows no text"),
        pytest.param("root ::= " + "(" * 9999, "levels deep", id="deep"),
        pytest.param("root ::= " + "." * 50000, "states", id="large"),
        pytest.param(
            f"root ::= [{''.join(map(chr, range(0x10000, 0x20000, 2)))}]", "ranges", id="class"
        ),
        pytest.param("#" * (2**20 + 1), "cut it", id="long"),
    ],
)
def test_bad_grammars_name_their_fault(driver, gbnf, cause):
    assert cause in driver([{"gbnf": gbnf}])[0]["error"]


def test_tokens_are_refused(driver):
    assert "<...>" in driver([{"gbnf": "root ::= <think>"}])[0]["unsupported"]


def test_runaway_ambiguity_is_an_error(driver):
    gbnf = "root ::= (([ab]{1,999}){999,1999}){999,1999} root?"
    assert "too ambiguous" in driver([{"gbnf": gbnf, "texts": ["a" * 5000]}])[0]["error"]
