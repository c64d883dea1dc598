"""Gemma 4's assistant and the MTP heads, with every parameter random, against their oracles.

Wrong wiring changes no text, so these compare the drafts themselves.
"""

import copy
import functools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from commands_support import refusal, rewrite, run_script
from families_support import (
    COMMON,
    GEMMA4,
    GEMMA4_SMALL,
    VOCABULARY,
    randomise,
    save_model,
    save_tokenizer,
)
from llama_server_support import LlamaServer
from mock_hub import REPOSITORY, MockHub
from safetensors.numpy import load_file, save_file
from server_support import Server, wait_until
from test_mtp_acceptance import THREE_DRAFTS
from test_speculation import FORCED, GREEDY, drafts_of, keep_tensors

ROUNDS = 4
DEPTH = 3
ALL_LAYERS = 999
# Within a window; and beyond it, with drafts that cross a page's edge.
TEXTS = [np.random.default_rng(n).integers(1, VOCABULARY, n).tolist() for n in (9, 66, 130)]
ASSISTANT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "final_logit_softcapping": None,
}
# By the model that it drafts for. A small one's has clusters of tokens, here with none left out.
ASSISTANTS = {
    "gemma4": (GEMMA4, {}),
    "gemma4 small": (
        GEMMA4_SMALL | {"num_attention_heads": 2},
        {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 8},
    ),
}

# By model: how its checkpoint names the parts of `transformers`' head.
AS_LAST_LAYER = {"mtp_block.": "", "post_norm": "shared_head.norm", "^": "model.layers.3."}
HEADS = {
    "glm4moe": AS_LAST_LAYER,
    "deepseek2": AS_LAST_LAYER,
    "deepseek v3": AS_LAST_LAYER,
    "qwen4exp": {
        "mtp_block": "layers.0",
        "^e_proj": "fc_embedding",
        "^h_proj": "fc_hidden",
        "^enorm": "pre_fc_norm_embedding",
        "^hnorm": "pre_fc_norm_hidden",
        "^": "mtp.",
    },
}
NEMOTRONS = ["nemotron_h_moe", "nemotron with latent experts"]
NAMES = [*ASSISTANTS, *HEADS, *NEMOTRONS]


@dataclass(frozen=True)
class Drafted:
    model: Path
    head: list  # Its file, if it has its own.
    guess: object  # From a text to the logits of the drafts that follow it.

    @property
    def flags(self):
        return ["-m", self.model, *(["-md", *self.head] if self.head else [])]


def save_assistant(folder, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    layers, settings = ASSISTANTS[name]
    config = AutoConfig.for_model(
        "gemma4_assistant",
        text_config=json.loads(json.dumps(COMMON | layers | ASSISTANT)),
        backbone_hidden_size=COMMON["hidden_size"],
        **settings,
    )
    assistant = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    clusters, assistant.masked_embedding = assistant.masked_embedding, None
    randomise(assistant.model)
    for projection in (assistant.pre_projection, assistant.post_projection):
        projection.weight.data.normal_(0, projection.in_features**-0.5)
    if clusters:
        clusters.token_ordering.copy_(torch.randperm(VOCABULARY))
        assistant.masked_embedding = clusters
    assistant.save_pretrained(folder)
    save_tokenizer(folder, word_piece=False)
    return assistant


def guess_with_assistant(model, assistant, text):
    """As assisted generation does, after a step that has decoded the last token but one."""
    import torch
    from transformers import GenerationConfig
    from transformers.generation import candidate_generator

    assistant.generation_config.num_assistant_tokens = DEPTH
    generator = candidate_generator.SinglePositionMultiTokenCandidateGenerator(
        assistant, model.get_input_embeddings(), GenerationConfig(max_length=1000)
    )
    tokens = torch.tensor([text])
    cache = model(tokens[:, :-2], use_cache=True).past_key_values
    step = model(tokens[:, -2:-1], past_key_values=cache, **generator.model_kwargs_overrides)
    return generator.get_candidates(tokens, {}, step, False, 0)[1][0]


def save_head(folder, model, renames):
    """Adds it to the model's checkpoint."""
    from transformers.modeling_layers import MtpModel

    model = copy.deepcopy(model)
    config = model.config
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = getattr(config, "layer_types", None) and config.layer_types[-1:]
    if hasattr(config, "indexer_budget"):
        config.indexer_budget = 256  # Kamerton's head sees every token.
    head = MtpModel(model, 1).eval()
    layer = head.layers[0]
    layer.config = config
    randomise(layer)
    weights = folder / "model.safetensors"
    tensors = load_file(weights)
    for name, values in layer.state_dict().items():
        renamed = functools.reduce(lambda text, pair: re.sub(*pair, text), renames.items(), name)
        tensors[renamed] = values.numpy()
    save_file(tensors, weights)
    return head


def guess_with_head(model, head, text):
    """As in llama.cpp, the head runs at position 0 too, on a state of zeros."""
    import torch

    layer = head.layers[0]
    # With several streams, the state is those, and not what the output matrix reads.
    mixer = getattr(layer, "hyper_connection_mixer", None)
    seen = []
    hook = layer.mtp_block.register_forward_hook(lambda _, inputs, output: seen.append(output))
    tokens = torch.tensor([text])
    outputs = model(tokens[:, :-1], output_hidden_states=True, tie_last_hidden_states=not mixer)
    states = torch.nn.functional.pad(outputs.hidden_states[-1], (0, 0, 1, 0))
    logits = []
    for _ in range(DEPTH):
        positions = torch.arange(tokens.shape[1])[None]
        positions = positions.expand(4, 1, -1) if mixer else positions
        result = head.forward_layer(0, states, positions, None, input_ids=tokens)
        logits.append(head.shared_head(result[0, -1]))
        tokens = torch.cat([tokens, logits[-1].argmax()[None, None]], dim=1)
        states = torch.cat([states, (seen[-1] if mixer else result)[:, -1:]], dim=1)
    hook.remove()
    return torch.stack(logits)


def save_nemotron_head(folder, model):
    """`transformers` has the head's blocks and norms, but no head. The names are NVIDIA's."""
    import torch

    blocks = copy.deepcopy(model.model.layers[-2:])
    attention, experts = blocks
    width = model.config.hidden_size
    attention.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
    attention.enorm, attention.hnorm, experts.final_layernorm = (
        copy.deepcopy(attention.norm) for _ in range(3)
    )
    blocks.config = model.config
    randomise(blocks)
    tensors = {f"mtp.layers.{name}": values.numpy() for name, values in blocks.state_dict().items()}
    for part in ["up_proj", "down_proj"]:
        for expert, values in enumerate(tensors.pop(f"mtp.layers.1.mixer.experts.{part}")):
            tensors[f"mtp.layers.1.mixer.experts.{expert}.{part}.weight"] = values
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | tensors, weights)
    return blocks


def guess_with_nemotron_head(model, blocks, text):
    import torch

    attention, experts = blocks
    tokens = torch.tensor([text])
    states = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
    states = torch.nn.functional.pad(states, (0, 0, 1, 0))
    logits = []
    for _ in range(DEPTH):
        inputs = [attention.enorm(model.get_input_embeddings()(tokens)), attention.hnorm(states)]
        result = experts.final_layernorm(
            experts(attention(attention.eh_proj(torch.cat(inputs, 2))))
        )
        logits.append(model.lm_head(result[0, -1]))
        tokens = torch.cat([tokens, logits[-1].argmax()[None, None]], dim=1)
        states = torch.cat([states, result[:, -1:]], dim=1)
    return torch.stack(logits)


def centre_heads_stream(tensors):
    """Makes the mean of what Nemotron's head adds to its stream 0, in every row."""
    latent = "blk.5.ffn_latent_up.weight" in tensors
    routed = "ffn_latent_up" if latent else "ffn_down_exps"
    for stem in ["nextn.eh_proj", "attn_output", routed, "ffn_down_shexp"]:
        values = tensors[f"blk.5.{stem}.weight"]
        values -= values.mean(-2, keepdims=True)


@pytest.fixture(scope="module")
def drafted(kamerton, tmp_path_factory):
    def convert(folder):
        kamerton("convert", folder, folder / "model.gguf", "F32")
        return folder / "model.gguf"

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("model")
        # llama.cpp takes n-grams only if they are as wide as the model.
        changes = {"ple_embed_dim": COMMON["hidden_size"]} if name == "qwen4exp" else {}
        model = save_model(folder, name, changes)
        if name in HEADS:
            guess = functools.partial(guess_with_head, model, save_head(folder, model, HEADS[name]))
            return Drafted(convert(folder), [], guess)
        if name in NEMOTRONS:
            blocks = save_nemotron_head(folder, model)
            guess = functools.partial(guess_with_nemotron_head, model, blocks)
            return Drafted(convert(folder), [], guess)
        own = tmp_path_factory.mktemp("assistant")
        guess = functools.partial(guess_with_assistant, model, save_assistant(own, name))
        return Drafted(convert(folder), [convert(own)], guess)

    return make


@functools.cache
def expected_drafts(guess):
    """As the driver prints them."""
    import torch

    with torch.no_grad():
        rounds = [
            torch.stack([guess(text[: len(text) - left]) for text in TEXTS], dim=1)
            for left in reversed(range(ROUNDS))
        ]
    logits = torch.cat(rounds).flatten(0, 1)
    return torch.stack([logits.argmax(1), logits.amax(1), logits.logsumexp(1)], dim=1).numpy()


def own_drafts(built, case, device, texts, rounds, layers=ALL_LAYERS):
    lines = "\n".join(" ".join(map(str, text)) for text in texts)
    result = built("drafts_driver")(case.model, device, layers, rounds, *case.head, input=lines)
    return np.loadtxt(result.stdout.splitlines())


def assert_drafts_match(built, case, device, layers=ALL_LAYERS):
    drafts = own_drafts(built, case, device, TEXTS, ROUNDS, layers)
    expected = expected_drafts(case.guess)
    print(f"the largest difference is {np.abs(drafts - expected).max():.1e}")
    assert len(set(expected[:, 0])) > len(TEXTS) * ROUNDS
    np.testing.assert_allclose(drafts, expected, rtol=1e-3)


@pytest.mark.parametrize("device", ["reference", "CPU"])
@pytest.mark.parametrize("name", NAMES)
def test_drafts_match_transformers(built, drafted, name, device):
    assert_drafts_match(built, drafted(name), device)


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("name", ["gemma4 small", "deepseek v3", "qwen4exp", NEMOTRONS[1]])
def test_a_model_that_is_split_drafts_the_same(built, drafted, name, layers):
    assert_drafts_match(built, drafted(name), "reference", layers)


@pytest.mark.parametrize("name", NAMES)
def test_opencls_drafts_match_transformers(opencl, built, drafted, name):
    assert_drafts_match(built, drafted(name), "OpenCL0")


@pytest.mark.parametrize("name", NAMES)
def test_llama_cpp_makes_the_same_drafts_from_a_converted_file(
    built, llama_cpp, drafted, tmp_path, name
):
    """Within a window, since llama.cpp's assistant sees one key fewer of a full one."""
    case = drafted(name)
    if name in NEMOTRONS:  # llama.cpp subtracts the mean in the head's last norm.
        case = replace(
            case, model=rewrite(case.model, tmp_path / "m.gguf", {}, centre_heads_stream)
        )

    def peer(prompt):
        # A server's later requests would start their heads from an earlier one's state.
        body = {"prompt": prompt, "n_predict": DEPTH + 2, "temperature": 0, "return_tokens": True}
        body["ignore_eos"] = True
        with LlamaServer(llama_cpp("llama-server"), *case.flags, *THREE_DRAFTS, "-v") as server:
            first = server.json("/completion", body)["tokens"][0]
            wait_until(lambda: "stop processing" in server.log)
            drafts = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", server.log)
        return [*prompt, first], [int(token) for token in drafts[:DEPTH]]

    texts, theirs = zip(*(peer(text[:20]) for text in TEXTS), strict=True)
    ours = own_drafts(built, case, "CPU", texts, 1)[:, 0].reshape(DEPTH, -1).T
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", NAMES)
def test_drafts_change_no_reply_and_cost_no_cached_token(kamerton, drafted, name):
    case = drafted(name)
    # One token leaves nothing cached. The last two share a part of the one before, and all of it.
    prompts = [[5], TEXTS[2], TEXTS[2][:100] + TEXTS[0], TEXTS[2]]

    def complete(*flags):
        body = {"n_predict": 40, "ignore_eos": True, "seed": 1, "n_probs": 1}
        with Server(kamerton, *flags, "--no-disk-cache") as server:
            replies = [server.json("/completion", body | {"prompt": each}) for each in prompts]
        drafts = [reply["timings"].get("draft_n", 0) for reply in replies]
        return drafts, [(r["completion_probabilities"], r["timings"]["cache_n"]) for r in replies]

    counts, replies = complete(*case.flags, *FORCED.split())
    assert min(counts) > 80
    assert replies[-1][1] == len(TEXTS[2]) - 1
    assert complete("-m", case.model, "--spec-type", "none") == ([0] * len(prompts), replies)


@pytest.mark.parametrize("shape", ["gemma4-26b-a4b", "glm-4.7-flash", "nemotron-3-nano"])
def test_published_shapes_reply_as_without_drafts(kamerton, tmp_path, shape):
    def generate(path, *flags):
        run_script(
            "scripts/synth_gguf.py", shape, "Q4_K_M", path, "--layers=2", "--vocab=2048", *flags
        )
        return path

    assisted = shape.startswith("gemma4")
    model = generate(tmp_path / "model.gguf", *([] if assisted else ["--mtp"]))
    head = ["-md", generate(tmp_path / "head.gguf", "--assistant")] if assisted else []
    run = functools.partial(kamerton, "run", "-m", model, "-p", "It was", "--no-tune", *GREEDY)
    result = run("--spec-type", "draft-mtp", *head, *FORCED.split())
    assert drafts_of(result)[1] > 60
    assert result.stdout == run("--spec-type", "none").stdout


def test_nemotrons_head_drafts_the_same_from_a_file_of_its_own(kamerton, drafted, tmp_path):
    """The model's lists then have no entry for it."""
    whole = drafted(NEMOTRONS[1]).model
    own = {"block_count": 5, "nextn_predict_layers": None}
    own |= {"attention.head_count_kv": [0, 0, 0, 2, 0], "feed_forward_length": [0, 96, 0, 0, 96]}
    keys = {f"nemotron_h_moe.{key}": value for key, value in own.items()}
    in_head = re.compile(r"blk\.5\.").match
    model = rewrite(whole, tmp_path / "m.gguf", keys, keep_tensors(lambda name: not in_head(name)))
    head = rewrite(whole, tmp_path / "head.gguf", {}, keep_tensors(in_head))
    run = functools.partial(kamerton, "run", "-p", "It was", *GREEDY, *FORCED.split(), "-m")
    apart, together = run(model, "-md", head), run(whole)
    assert drafts_of(apart)[1] > 60
    assert (apart.stdout, drafts_of(apart)) == (together.stdout, drafts_of(together))


def test_a_repositorys_assistant_comes_with_its_model(kamerton, drafted, monkeypatch, tmp_path):
    case = drafted("gemma4 small")
    with MockHub() as hub:
        hub.become_the_hub(monkeypatch, tmp_path)
        hub.files = {"g-F32.gguf": case.model.read_bytes(), "mtp-g.gguf": case.head[0].read_bytes()}
        result = kamerton("run", "-hf", REPOSITORY, "-p", "It was", *GREEDY, *FORCED.split())
    assert drafts_of(result)[1] > 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"embedding_length_out": 96}, "is for a width of 96, and the model has 128"),
        ({"attention.sliding_window": 32}, "is for a window of 32, and the model has 24"),
        ({"attention.head_count_kv": 2}, "is for a KV head count of 2, and the model has 1"),
    ],
)
def test_another_models_assistant_is_refused(kamerton, drafted, tmp_path, keys, message):
    case = drafted("gemma4 small")
    keys = {f"gemma4-assistant.{key}": value for key, value in keys.items()}
    other = rewrite(case.head[0], tmp_path / "other.gguf", keys)
    assert message in refusal(kamerton, "run", "-m", case.model, "-md", other, "-p", "a")


def test_an_assistant_needs_gemma_4(kamerton, drafted, tiny):
    head = drafted("gemma4 small").head[0]
    assert "the family gemma4" in refusal(kamerton, "run", "-m", tiny, "-md", head, "-p", "a")
    assert "a drafter for -md" in refusal(kamerton, "run", "-m", head, "-p", "a")
