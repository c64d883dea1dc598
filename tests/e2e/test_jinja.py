"""The Jinja engine against Jinja2, feature by feature, and at its limits."""

import json
from pathlib import Path

import pytest
from text_support import bind_driver, jinja2_text

VARIABLES = {
    "text": "Héllo wörld-fuß 😀",
    "spaced": "\u3000 a b\t\n c\u00a0 ",
    "numbers": [3, 1, 2, 1.5, 1],
    "large": [2**64 - 1, -(10**30), 1e22],
    "table": {"b": [1, {"c": None}], "A": "é\n", "a": True},
    "people": [{"name": "Al", "age": 30, "pet": {"kind": "cat"}}, {"name": "Bo", "age": 41}],
}

# One template a line, with ⏎ for a line break.
CASES = (Path(__file__).parent / "jinja_cases.txt").read_text("utf-8").splitlines()
FIRST_FAULTY_CASE = CASES.index("{{ nothing.x }}")


@pytest.fixture(scope="module")
def render(built, shared_data):
    chat_driver = bind_driver(built, shared_data, "chat_driver")

    def run(source, variables=VARIABLES):
        return chat_driver([{"template": source, "variables": json.dumps(variables)}])[0]

    return run


@pytest.mark.parametrize("case", CASES[:FIRST_FAULTY_CASE])
def test_renders_as_jinja2(render, case):
    for line_break in ("\n", "\r\n") if "⏎" in case else ("\n",):
        source = case.replace("⏎", line_break)
        expected = jinja2_text(source, VARIABLES)
        assert expected is not None
        answer = render(source)
        assert answer.get("text") == expected, answer


@pytest.mark.parametrize("case", CASES[FIRST_FAULTY_CASE:])
def test_fails_where_jinja2_does_and_gives_the_line(render, case):
    source = "a\n{# b\n#}\n" + case
    assert jinja2_text(source, VARIABLES) is None
    assert render(source)["error"].startswith("template, line 4: ")


@pytest.mark.parametrize(
    ("expression", "user"),
    [
        ("'<' + u + '>' ~ u", [" a<|b|> ", " a<|b|> "]),
        ("('<' ~ u)[:3] ~ '>'", [" a"]),
        ("u | trim | upper", ["A<|B|>"]),
        ("u.split('<') | join('<')", [" a", "|b|> "]),
        ("u | replace('a', '<s>')", [" ", "<|b|> "]),
        ("'<x>' | replace('x', u)", [" a<|b|> "]),
        ("{u: [u ~ '\n']} | tojson", [" a<|b|> ", " a<|b|> "]),
        ("[u]", [" a<|b|> "]),
        ("'<{}>'.format(u) ~ '<%s>' % u", [" a<|b|> ", " a<|b|> "]),
        ("u | list | reverse | join", [" >|b|<a "]),
        ("('<\n' ~ u) | indent", [" a<|b|> "]),
        ("strftime_now(u)", [" a<|b|> "]),
    ],
)
def test_the_users_bytes_stay_marked(render, expression, user):
    source = "{% macro m() %}{{ " + expression + " }}{% endmacro %}{% set s %}{{ m() }}{% endset %}"
    assert render(source + "{{ s }}", {"u": " a<|b|> "})["user"] == user


def repeated(step):
    return (
        "{% set n = namespace(v=['a']) %}{% for i in range(90) %}"
        f"{{% set n.v = {step} %}}{{% endfor %}}{{{{ n.v == n.v }}}}"
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        pytest.param("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep", id="macro"),
        pytest.param("{{ " + "(" * 9999 + " }}", "levels deep", id="brackets"),
        pytest.param("{{ " + "not " * 9999 + " }}", "levels deep", id="not"),
        pytest.param("{{ " + "-" * 9999 + " }}", "levels deep", id="minus"),
        pytest.param("{% if 1 %}" * 9999, "levels deep", id="blocks"),
        pytest.param("{{ 1" + "+1" * 9999 + " }}", "operations", id="chain"),
        pytest.param(repeated("[[n.v]]"), "levels deep", id="deep value"),
        pytest.param(repeated("n.v ~ n.v"), "needs more than", id="long text"),
        pytest.param(repeated("[n.v, n.v]"), "steps", id="shared value"),
        pytest.param("{{ range(10 ** 15) }}", "needs more than", id="range"),
        pytest.param("{{ 2 ** 64 }}", "64 bits", id="integer"),
        pytest.param("a" * (2**20 + 1), "at most", id="source"),
    ],
)
def test_limits(render, source, cause):
    assert cause in render(source)["error"]
