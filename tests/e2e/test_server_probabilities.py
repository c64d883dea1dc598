"""Tokens' probabilities, before and after sampling, against llama-server's."""

import pytest
from commands_support import rewrite
from llama_server_support import LlamaServer
from server_support import CHAT, Server, cued, token

BODY = {"prompt": "the fork rings at the fork", "n_predict": 4, "n_probs": 5, "temperature": 0}
CONSTRAINTS = [
    {},
    {"grammar": "root ::= [x-z]+"},
    {"logit_bias": [[70, 30]]},
    {"repeat_penalty": 3, "presence_penalty": 2},
]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """It prefers ASCII, since llama-server does not score a token that ends inside a letter."""

    def keep_ascii(tensors):
        tensors["output.weight"][:2] = tensors["output.weight"][96:] = 0

    return rewrite(tiny, tmp_path_factory.mktemp("ascii") / "model.gguf", edit_tensors=keep_ascii)


@pytest.fixture(scope="module")
def ours(kamerton, model):
    with Server(kamerton, "-m", model, "--no-disk-cache") as server:
        yield server


@pytest.fixture(scope="module")
def theirs(llama_cpp, model):
    with LlamaServer(llama_cpp("llama-server"), "-m", model) as server:
        yield server


def scores(server, body):
    return server.json("/completion", body)["completion_probabilities"]


def by_id(entries, key):
    return {entry["id"]: entry[key] for entry in entries}


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=["plain", "grammar", "bias", "penalty"])
def test_probabilities_are_the_models_own(ours, theirs, constraint):
    found, expected = scores(ours, BODY | constraint), scores(theirs, BODY | constraint)
    assert len(found) == BODY["n_predict"]
    for mine, other in zip(found, expected, strict=True):
        assert (mine["id"], mine["logprob"]) == pytest.approx(
            (other["id"], other["logprob"]), abs=0.02
        )
        likeliest = by_id(other["top_logprobs"], "logprob")
        assert by_id(mine["top_logprobs"], "logprob") == pytest.approx(likeliest, abs=0.02)


@pytest.mark.parametrize("temperature", [0, 0.7, 2])
def test_probabilities_after_sampling(ours, theirs, temperature):
    body = BODY | {"post_sampling_probs": True, "temperature": temperature, "n_predict": 1}
    body |= {"top_k": 4, "top_p": 1, "min_p": 0, "logit_bias": [[70 + n, 20] for n in range(9)]}
    (found,), (expected,) = scores(ours, body), scores(theirs, body)
    likeliest = by_id(found["top_probs"], "prob")
    assert likeliest == pytest.approx(by_id(expected["top_probs"], "prob"), abs=0.01)
    assert found["prob"] == likeliest[found["id"]] and found.keys() == expected.keys()


@pytest.mark.parametrize("constraint", CONSTRAINTS[1:], ids=["grammar", "bias", "penalty"])
def test_asking_for_probabilities_changes_no_token(ours, constraint):
    for top_k in [40, 0]:
        body = BODY | constraint | {"temperature": 9, "top_k": top_k, "seed": 1, "n_predict": 20}
        body |= {"return_tokens": True}
        plain = ours.json("/completion", body | {"n_probs": 0})["tokens"]
        assert ours.json("/completion", body)["tokens"] == plain


@pytest.mark.parametrize("n_probs", [0, 1])
def test_banning_all_that_a_grammar_allows_is_the_clients_mistake(scripted_server, n_probs):
    body = {"prompt": "a", "grammar": 'root ::= "x"', "logit_bias": [["x", False]]}
    assert "ban every token" in scripted_server.refusal("/completion", body | {"n_probs": n_probs})


def test_a_forced_token_has_its_own_probability(scripted_server):
    body = cued("@think@", reasoning_budget=1, logprobs=True, max_tokens=3)
    forced = scripted_server.json(CHAT, body)["choices"][0]["logprobs"]["content"][2]
    # The norm makes the scripted token's logit the root of the model's width, and the others 0.
    assert (forced["id"], forced["logprob"]) == pytest.approx(
        (token("</think>"), -(320**0.5)), abs=0.01
    )
