"""Grammars made from schemas against the `jsonschema` package."""

import itertools
import json
import re
from datetime import datetime

import pytest
from jsonschema import Draft4Validator, Draft202012Validator, FormatChecker
from text_support import bind_driver

FORMATS = FormatChecker(["date", "email", "ipv4", "uuid"])
FORMATS.checks("date-time", ValueError)(datetime.fromisoformat)

INTEGER = {"type": "integer"}
STRING = {"type": "string"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def string(**keywords):
    return STRING | keywords


TREE = record(["v"], v=INTEGER, kids={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})
PETS = [record(["kind"], kind={"const": "cat"}, age=INTEGER), record(kind={"enum": ["dog", 1]})]

# With lookahead, as Zod writes it beside the format.
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[\w.+-]+@([A-Za-z0-9-]+\.)+[A-Za-z]{2,}$"

# Each schema comes with values of which it must take exactly the valid ones.
CASES = [
    ({}, [None, True, -1.5e-7, 'é"\\\n😀', [[], {}], {"a": {"": [1]}}]),
    ({"type": ["boolean", "null"]}, [True, None, 0]),
    (string(minLength=2, maxLength=3), ["a", "é\n", "\"\\\x01", "abcd"]),
    (string(maxLength=10**12), ["", "a" * 500]),
    (string(pattern=r'^[A-Z]{2}-\d+(\.\d)?["\\\n]$'), ['AB-1"', "AB-1.5\n", "AB-\\", "A-1\\"]),
    (string(pattern="^a|(?:b+?c)$|[é9]"), ["ax", "xbbc", "xéx", "xa", "bcx"]),
    (string(pattern="^x[^a-z]*$", minLength=3, maxLength=4), ["x1", "x12", "x1\t3", "x1234"]),
    (string(format="date"), ["2024-02-29", "2023-02-29", "1900-02-29", "2000-02-29", "2025-04-31"]),
    (string(format="date-time"), ["2025-12-31T23:59:59.5+01:00", "2025-12-31T25:00:00Z"]),
    (string(format="uuid"), ["123e4567-e89b-12d3-a456-426614174000", "123e4567"]),
    (string(format="email"), ["a.b@example.org", "a"]),
    (string(format="ipv4"), ["192.0.2.255", "192.0.2.256", "192.0.2.01"]),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0, 0.001, 0.999, 1, 1.0]),
    ({"type": "number", "exclusiveMinimum": 1e15, "maximum": 1e15 + 1}, [10**15, 10**15 + 1]),
    ({"type": "integer", "minimum": -1e30, "maximum": 2**64 - 1}, [-5, 2**64 - 1, 2**64, 1.5]),
    ({"enum": ["é", 1.5, None, [1, {"a": "b"}], {}]}, ["é", 1.5, None, [1, {"a": "b"}], {}, 1]),
    ({"enum": ["a", "bc", 1, 5, None], "type": ["string", "integer"], "minLength": 2, "maximum": 1},
     ["a", "bc", 1, 5, None]),
    ({"items": INTEGER, "minItems": 2, "maxItems": 3}, [[1] * n for n in range(5)]),
    ({"type": "array", "maxItems": 0}, [[], [1]]),
    ({"prefixItems": [INTEGER, STRING, {"const": 0}], "items": False, "minItems": 2},
     [[1], [1, "a"], [1, "a", 0], [1, "a", 0, 0], ["a", 1]]),
    (record(["b"], a=INTEGER, b=STRING, c=False, d={}),
     [{}, {"b": ""}, {"a": 1, "b": "", "d": 1}, {"a": 1}, {"b": "", "c": 1}, {"b": 1}]),
    (record(a=INTEGER, **{'"é\n': INTEGER}), [{}, {"a": 1}, {'"é\n': 1}, {"a": 1, '"é\n': 1}]),
    (record(["z"], a=INTEGER, ab=INTEGER) | {"additionalProperties": {"type": "null"}},
     [{"z": None, key: None} for key in ("", "a", "ab", "abc", "b")] + [{"a": 1}]),
    (TREE, [{"v": 1, "kids": [{"v": 2, "kids": []}]}, {"v": 1, "kids": [{}]}]),
    ({"$defs": {"a/b c": INTEGER}, "$ref": "#/$defs/a~1b%20c", "minimum": 3, "title": "T"}, [2, 3]),
    ({"allOf": [record(a={"minimum": 1}), record(["a"], a=INTEGER | {"maximum": 2}, b=STRING)]},
     [{}, {"a": 0}, {"a": 1}, {"a": 2, "b": ""}, {"a": 3}]),
    (record(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
     [{}, {"a": 1}, {"b": 1}, {"a": 1, "b": 1}]),
    ({"oneOf": [*PETS, STRING]}, [{"kind": "cat", "age": 1}, {"kind": 1}, {}, "", {"kind": 2}]),
    (string(format="date", pattern="^20"), ["2024-02-29", "2023-02-29", "1999-01-01", "20"]),
    (string(format="email", pattern=ZOD_EMAIL), ["a.b@example.org", "a@b", "a..b@example.org"]),
    (string(format="email", maxLength=254), ["first.last@example.org", "a"]),
    (string(format="email", minLength=6, maxLength=8), ["a@b.c", "ab@c.de", "abc@de.fg"]),
    (string(format="slug", pattern="^a+$"), ["aa", "b"]),
    (string(pattern=r"^(?=.*\d)(?!.*x$)\w{2,4}$"), ["a1", "ab", "1x", "x1", "1"]),
    (string(pattern="^a+b+$", maxLength=3), ["ab", "abb", "aabb"]),
    (string(pattern="^(a|aa){5,6}$"), ["a" * n for n in range(4, 14)]),
    (string(pattern="^(a|aa){2,4}b(c+d?){3,}$"), [f"{'a' * n}b{'c' * (n % 5)}" for n in range(11)]),
    (string(pattern="^(a{2,3}b?){2,3}$"),
     [start + "a" * n for start in ("aab", "aaab", "a") for n in range(11)]),
    ({"allOf": [string(pattern="a"), {"pattern": "b"}]}, ["ab", "xbxa", "aa"]),
    ({"enum": ["ab", "b", 4, 5], "pattern": "^a", "multipleOf": 2}, ["ab", "b", 4, 5]),
    ({"anyOf": [{"not": {}}, {"enum": [1, None], "not": {"type": "null"}}]}, [1, None, 2]),
    ({"type": "number", "multipleOf": 1}, [2, 2.5]),
    # None of these other keywords can fail.
    (string(uniqueItems=True, multipleOf=3, minProperties=1, contentMediaType="a/b"), ["a", 1]),
    (INTEGER | {"format": "date", "example": 1, "nullable": True, "if": STRING}, [1, None]),
    ({"items": INTEGER, "maxItems": 1, "uniqueItems": True, "unevaluatedItems": False},
     [[1], [1, 1]]),
    (record(["a"], a=INTEGER | {"$id": "a"}) | {"minProperties": 1, "maxProperties": 1,
      "dependentRequired": {"b": ["c"]}, "unevaluatedProperties": False, "propertyNames": STRING},
     [{"a": 1}, {}]),
]  # fmt: skip


@pytest.fixture(scope="module")
def driver(built, shared_data):
    return bind_driver(built, shared_data, "grammar_driver", "gpt-2")


@pytest.mark.parametrize(("schema", "values"), CASES)
def test_samples_are_valid_and_valid_values_match(driver, schema, values):
    validator = Draft202012Validator(schema, format_checker=FORMATS)
    styles = [{}, {"indent": 2}, {"separators": (",", ":")}]
    texts = [json.dumps(value, ensure_ascii=False, **style) for value in values for style in styles]
    answer = driver([{"schema": json.dumps(schema), "texts": texts, "samples": 40}])[0]
    assert answer.get("texts") == [validator.is_valid(json.loads(text)) for text in texts], answer
    assert len(answer["samples"]) >= 10
    for text in answer["samples"]:
        validator.validate(json.loads(text))


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "keywords", [("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")]
)
def test_bounds_are_exact(driver, kind, keywords):
    bounds = [-120, -9.5, -0.05, 0, 2, 10.25, 99, 1234.1]
    steps = (-1, 0, 1) if kind == "integer" else (-1, -0.001, 0, 0.001, 1)
    near = {
        round(bound + step, 0 if kind == "integer" else 3) for bound in bounds for step in steps
    }
    values = sorted(int(value) if value == int(value) else value for value in near)
    pairs = [(low, high) for low, high in itertools.combinations(bounds, 2) if high - low > 1]
    schemas = [{"type": kind} | dict(zip(keywords, pair, strict=True)) for pair in pairs]
    texts = [json.dumps(value) for value in values]
    answers = driver([{"schema": json.dumps(s), "texts": texts, "samples": 10} for s in schemas])
    for schema, answer in zip(schemas, answers, strict=True):
        valid = Draft202012Validator(schema).is_valid
        assert answer["texts"] == [valid(value) for value in values], schema
        assert all(valid(json.loads(text)) for text in answer["samples"]), schema


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"items": [INTEGER, STRING]}, [[1], [1, "a", None], ["a"], [1, 1]]),
        ({"items": [INTEGER], "additionalItems": STRING}, [[1, "a"], [1, 1]]),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, [1, 2]),
    ],
)
def test_earlier_drafts_keep_their_meaning(driver, schema, values):
    answer = driver([{"schema": json.dumps(schema), "texts": list(map(json.dumps, values))}])[0]
    assert answer.get("texts") == list(map(Draft4Validator(schema).is_valid, values)), answer


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"^(\S+\s*){1,100}$", 100),
        (r"^\w+( \w{1,5000}){9,29}$", 30),
        (r"^(\w+ ?){20,60}$", 60),
        (r"^(\w{1,20}\s?){1,50}$", 50),
        (r"^((\S+ ?){1,7}\n?){1,7}$", 49),
    ],
)
def test_an_ambiguous_pattern_is_followed_to_its_end(driver, pattern, words):
    texts = [json.dumps(" ".join(["temperament"] * count)) for count in (words, words + 1)]
    schema = json.dumps(string(pattern=pattern))
    assert driver([{"schema": schema, "texts": texts}]) == [{"texts": [True, False]}]


def test_malformed_json_never_matches(driver):
    texts = ["", "01", "1.", "+1", "[1,]", '{"a"}', '"\n"', r'"\x"', r'"\ud800"', "[] []", "NaN"]
    assert driver([{"schema": "true", "texts": texts}]) == [{"texts": [False] * len(texts)}]


def test_an_escape_cannot_disguise_a_property(driver):
    schema = record(a=INTEGER) | {"additionalProperties": STRING}
    texts = [r'{"\u0061": ""}', r'{"b\u0061": ""}']
    assert driver([{"schema": json.dumps(schema), "texts": texts}]) == [{"texts": [False, True]}]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("time", "23:59:59Z", "23:60:00Z"),
        ("hostname", "a-1.example", "-a.example"),
        ("uri", "https://example.org:8/a%20b?c=d#e", "https://example.org/a b"),
        ("int32", -(2**31), 2**31),
        ("int64", 2**63 - 1, -(2**63) - 1),
    ],
)
def test_other_formats(driver, name, good, bad):
    schema = (STRING if isinstance(good, str) else INTEGER) | {"format": name}
    request = {"schema": json.dumps(schema), "texts": [json.dumps(good), json.dumps(bad)]}
    assert driver([request]) == [{"texts": [True, False]}]


def test_every_keyword_is_enforced_or_refused_by_name(driver):
    enforced = set(re.findall(r'"([$\w]+)":', json.dumps([schema for schema, _ in CASES])))
    refused = [
        {"$dynamicRef": "#a"},
        {"contains": INTEGER},
        {"dependentRequired": {"a": ["b"]}},
        {"dependentSchemas": {"a": False}},
        {"if": INTEGER, "then": False},
        {"maxProperties": 1},
        {"minProperties": 1},
        {"multipleOf": 3},
        {"not": {"const": 1}},
        {"patternProperties": {"a": INTEGER}},
        {"propertyNames": {"maxLength": 1}},
        {"unevaluatedItems": False},
        {"unevaluatedProperties": False},
        {"uniqueItems": True},
    ]
    assert enforced.union(*refused) >= set(Draft202012Validator.VALIDATORS)
    refused += [
        {"format": "phone"},
        {"$ref": "other.json"},
        {"oneOf": [INTEGER, {"type": "number"}]},
        {"oneOf": [record(k={"const": 1}), record(k={"const": 2})]},
        {"oneOf": [{"const": {"a": 1, "b": 2}}, {"const": {"b": 2, "a": 1}}]},
        {"items": INTEGER, "const": [1]},
        {"pattern": "a", "format": "date"},
        {"maxLength": 1, "pattern": "^a+b+$"},
        {"pattern": r"^(\S+\s*){500,900}$"},
        *({"pattern": source} for source in ("(?=a)", r"(a)\1", r"\p{L}", "a$b", "(^a)", "(a")),
    ]
    answers = driver([{"schema": json.dumps(record(a=schema))} for schema in refused])
    for schema, answer in zip(refused, answers, strict=True):
        assert f'"{next(iter(schema))}"' in answer.get("unsupported", ""), (schema, answer)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "an object, true or false"),
        ('{"type": "text"}', '"type" cannot be "text"'),
        ('{"minLength": -1}', '"minLength" cannot be -1'),
        ('{"required": [1]}', '"required" cannot be [1]'),
        ('{"items": 1}', '"items" cannot be'),
        ('{"$ref": "#/nothing"}', "points to nothing"),
        ('{"minimum": 2, "maximum": 1}', "allows no text"),
        (json.dumps(record(["a"], a={"$ref": "#"})), "allows no text"),
        pytest.param("[" * 9999, "levels", id="deep"),
        pytest.param(json.dumps({"allOf": [{"anyOf": [{}, {}]}] * 40}), "combinations", id="wide"),
    ],
)
def test_bad_schemas_name_their_fault(driver, schema, cause):
    assert cause in driver([{"schema": schema}])[0]["error"]
