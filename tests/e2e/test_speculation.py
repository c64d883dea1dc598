"""Speculative decoding, as the commands and the server offer it."""

import re

import pytest
from commands_support import refusal, rewrite, run_script
from mock_hub import REPOSITORY, MockHub
from server_support import Server

FORCED = "--spec-draft-n-max 3 --spec-draft-n-min 3"
GREEDY = ["--temp", 0, "-n", 32, "-no-cnv"]


def in_head(name):
    return name.startswith("blk.3.")


def keep_tensors(wanted):
    def edit(tensors):
        for name in [name for name in tensors if not wanted(name)]:
            del tensors[name]

    return edit


def drafts_of(result):
    """The accepted and the drafted tokens in the last line of `run`."""
    found = re.search(r"drafts: (\d+) of (\d+) accepted\]", result.stderr)
    return (int(found[1]), int(found[2])) if found else (0, 0)


@pytest.fixture
def run(kamerton, trained_head):
    path, prompts = trained_head

    def run(*flags, model=path, check=True):
        source = ["-m", model] if model else []
        return kamerton("run", *source, "-p", prompts[0], *GREEDY, *flags, check=check)

    return run


@pytest.mark.real_model
@pytest.mark.parametrize("drafter", ["context", "model"])
def test_a_real_models_replies_do_not_change(kamerton, smollm2, drafter):
    drafting = f"-md {smollm2('Q4_0')} {FORCED}" if drafter == "model" else ""
    sizes = ["--requests=16", "--tokens=24", f"--drafting={drafting}"]
    lines = run_script("bench/identity.py", kamerton.path, smollm2("Q4_K_M"), *sizes)
    assert lines[0][:3] == ["0", "of", "16"]


def test_a_hybrid_with_experts_and_a_head_replies_as_without(kamerton, tmp_path):
    model = tmp_path / "model.gguf"
    shape = ["--layers=4", "--vocab=2048", "--mtp"]
    run_script("scripts/synth_gguf.py", "qwen3.5-35b-a3b", "Q4_K_M", model, *shape)
    # Its own weights are the one draft model that agrees with random ones.
    sizes = ["--requests=8", "--tokens=16", f"--drafting=-md {model} {FORCED}"]
    assert run_script("bench/identity.py", kamerton.path, model, *sizes)[0][:3] == ["0", "of", "8"]


def test_the_head_drafts_unasked_and_changes_no_text(run):
    plain, drafted = run("--spec-type", "none"), run(*FORCED.split())
    assert drafted.stdout == plain.stdout == run().stdout
    assert drafts_of(plain) == (0, 0)
    accepted, count = drafts_of(drafted)
    assert count / 2 < accepted <= count
    assert "left out" not in drafted.stderr


def test_opencl_verifies_the_heads_drafts(opencl, run):
    plain, drafted = (
        run("-dev", "OpenCL0", *flags.split()) for flags in ["--spec-type none", FORCED]
    )
    assert drafted.stdout == plain.stdout
    accepted, count = drafts_of(drafted)
    assert count / 2 < accepted <= count


@pytest.fixture
def apart(trained_head, tmp_path):
    """The model without its head, and the head alone."""
    path, _ = trained_head
    keys = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": None}
    trunk = rewrite(path, tmp_path / "t.gguf", keys, keep_tensors(lambda name: not in_head(name)))
    return trunk, rewrite(path, tmp_path / "mtp-t.gguf", edit_tensors=keep_tensors(in_head))


def test_a_repositorys_head_comes_with_its_model(run, apart, monkeypatch, tmp_path):
    trunk, head = (path.read_bytes() for path in apart)
    with MockHub() as hub:
        hub.become_the_hub(monkeypatch, tmp_path)
        hub.files = {"t-Q8_0.gguf": trunk, "mtp-t-Q8_0.gguf": head, "mtp-t-Q4_0.gguf": b"other"}
        plain = run("-hf", REPOSITORY, "--spec-type", "none", model=None)
        assert [name for name, _ in hub.downloads] == ["t-Q8_0.gguf"]
        for flags in [[], ["--offline"]]:
            assert drafts_of(run("-hf", REPOSITORY, *FORCED.split(), *flags, model=None))[0] > 10

        hub.files["mtp-t-Q8_0.gguf"] = head[:1000]
        damaged = run("-hf", REPOSITORY, model=None)
        assert damaged.stdout == plain.stdout
        assert "warning: the model runs without its MTP head" in damaged.stderr


def test_a_head_in_a_file_of_its_own_drafts_the_same(run, apart, tmp_path):
    trunk, head = apart
    joined, whole = run("-md", head, *FORCED.split(), model=trunk), run(*FORCED.split())
    assert (joined.stdout, drafts_of(joined)) == (whole.stdout, drafts_of(whole))

    wide = rewrite(head, tmp_path / "wide.gguf", {"qwen35.embedding_length": 128})
    assert "is 128 wide, and the model 64" in run("-md", wide, model=trunk, check=False).stderr


def test_a_damaged_head_costs_a_warning_unless_it_was_asked_for(run, trained_head, tmp_path):
    lost = "blk.3.nextn.hnorm.weight"
    edit = keep_tensors(lambda name: name != lost)
    damaged = rewrite(trained_head[0], tmp_path / "damaged.gguf", edit_tensors=edit)
    result = run(model=damaged)
    assert result.stdout == run().stdout
    assert re.search(f"warning: the model runs without its MTP head.*{lost}", result.stderr)
    asked = run("--spec-type", "draft-mtp", model=damaged, check=False)
    assert asked.returncode == 1 and lost in asked.stderr


@pytest.mark.real_model
def test_a_draft_model_with_another_vocabulary_is_refused(kamerton, smollm2, trained_head):
    flags = ["-m", smollm2("Q4_0"), "-md", trained_head[0], "-p", "a"]
    assert re.search(r"of \d+ tokens, and the model one of 49152", refusal(kamerton, "run", *flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spec-type draft-simple", "give -md or -hfd"),
        ("--spec-type guess", "one of: none"),
        ("--spec-draft-n-min 4 --spec-draft-n-max 2", "more than --spec-draft-n-max"),
        ("--spec-synth-len 5", "at most 4 tokens a step"),
        ("--spec-synth-rates 0.5,0.6", "never rise"),
        ("-md a -hfd b/c", "give one"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(kamerton, tiny, flags, message):
    assert message in refusal(kamerton, "run", "-m", tiny, "-p", "a", *flags.split())


def test_a_synthetic_length_is_what_a_step_yields_and_metrics_count_it(kamerton, trained_head):
    path, prompts = trained_head
    flags = ["--spec-draft-n-max", 3, "--spec-synth-len", 2.5, "--metrics", "--no-disk-cache"]
    with Server(kamerton, "-m", path, *flags) as server:
        body = {"n_predict": 60, "ignore_eos": True}
        replies = [server.json("/completion", body | {"prompt": text}) for text in prompts[:40]]
        accepted = sum(reply["timings"]["draft_n_accepted"] for reply in replies)
        assert 40 * 59 / (40 * 59 - accepted) == pytest.approx(2.5, abs=0.15)
        metrics = server.send("/metrics").body.decode()
    assert f"llamacpp:spec_decode_num_accepted_tokens_total {accepted}\n" in metrics


def test_bench_times_steps_of_several_rows(kamerton, tiny):
    flags = ["-m", tiny, "-p", 0, "-n", 10, "-r", 1]
    table = kamerton("bench", *flags, "-nd", "0,3").stdout
    assert re.findall(r"tg10[^|]*?(?= *\|)", table) == ["tg10", "tg10 by 4"]
    assert "more than 16 rows" in refusal(kamerton, "bench", *flags, "-nd", 16)
