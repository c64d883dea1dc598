"""A trained MTP head's drafts, in Kamerton and in llama.cpp.

Wrong wiring changes no text, so it shows only in the share of drafts that are accepted.
"""

import pytest
from llama_server_support import LlamaServer
from server_support import Server

# The head is trained on texts that leave room for 32 tokens after a prompt.
REQUEST = {"n_predict": 32, "temperature": 0, "cache_prompt": False}
# llama.cpp then drafts three tokens in every step, or fewer so as not to pass the reply's end.
THREE_DRAFTS = ["--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0]


def complete(server, prompts):
    return [server.json("/completion", REQUEST | {"prompt": prompt}) for prompt in prompts]


def accepted_share(replies):
    drafted = sum(reply["timings"]["draft_n"] for reply in replies)
    accepted = sum(reply["timings"]["draft_n_accepted"] for reply in replies)
    print(f"{accepted} of {drafted} drafts accepted: {accepted / drafted:.1%}")
    assert drafted >= 2000
    return accepted / drafted


@pytest.fixture(scope="module")
def peer_replies(llama_cpp, trained_head):
    path, prompts = trained_head
    with LlamaServer(llama_cpp("llama-server"), "-m", path, *THREE_DRAFTS) as server:
        return complete(server, prompts)


def test_llama_cpp_accepts_most_drafts_of_a_converted_head(peer_replies):
    assert 0.6 < accepted_share(peer_replies) < 0.95
    # Any head would predict a short loop.
    texts = [reply["content"] for reply in peer_replies]
    assert sum(len(set(text)) for text in texts) > len("".join(texts)) / 2


def test_kamerton_accepts_the_same_share(kamerton, trained_head, peer_replies):
    path, prompts = trained_head
    flags = [*THREE_DRAFTS, "--spec-draft-n-min", 3, "--no-disk-cache"]
    with Server(kamerton, "-m", path, *flags) as server:
        share = accepted_share(complete(server, prompts))
    assert share > 0.5
    assert share == pytest.approx(accepted_share(peer_replies), abs=0.02)
