"""Files whose matrices are rotated, as `prism.hadamard.*` describes, against their plain twins."""

# ruff: noqa: F811
import functools

import numpy as np
import pytest
from commands_support import refusal, rewrite
from formats_support import read_gguf
from logits_support import DEVICES, TOKENS, assert_close
from test_dflash import ALONE, drafters  # noqa: F401
from test_speculation import FORCED, GREEDY, drafts_of

pytest_plugins = ["families_fixtures"]

BLOCK = 32
HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / np.sqrt(BLOCK)
# As in Ternary Bonsai 2, which leaves the delta rule's two small matrices alone.
STEMS = ["attn_q", "attn_k", "attn_v", "attn_output", "attn_qkv", "attn_gate", "ssm_out"]
STEMS += ["ffn_gate", "ffn_up", "ffn_down", "output", "token_embd"]
TABLE = "token_embd.weight"


def rotate(source, target, stems=STEMS, signed=True, grouped=True, **changes):
    """Writes W S H for each matrix W. `changes` replace the keys that say so."""
    keys, stored = read_gguf(source)
    names = [name for name in stored if name.endswith(".weight") and name.split(".")[-2] in stems]
    widths = sorted({stored[name].data.shape[-1] for name in names})
    rng = np.random.default_rng(0)
    signs = {width: rng.choice([-1, 1] if signed else [1], width) for width in widths}

    def edit(tensors):
        for name in names:
            values = tensors[name]
            if grouped and name.endswith("ssm_out.weight"):
                key_heads = keys["qwen35.ssm.group_count"]
                each = keys["qwen35.ssm.time_step_rank"] // key_heads
                values = values.reshape(len(values), each, key_heads, -1).swapaxes(1, 2)
            values = values.reshape(tensors[name].shape) * signs[tensors[name].shape[-1]]
            values = values.reshape(-1, BLOCK) @ HADAMARD
            tensors[name] = values.reshape(tensors[name].shape).astype(np.float32)

    tied = "output.weight" not in stored
    settings = {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signed else "identity",
        "sign_widths": widths if signed else None,
        "sign_values": np.concatenate([signs[w] for w in widths]).tolist() if signed else None,
        "weight_names": [name for name in names if name != TABLE],
        "inverse_weight_names": [TABLE] if TABLE in names else None,
        "gdn_v_grouped": grouped,
    }
    added = {f"prism.hadamard.{key}": value for key, value in (settings | changes).items()}
    return rewrite(source, target, added, edit)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen35", {}),
        ("qwen35", {"signed": False, "grouped": False, "stems": STEMS[:-1]}),
        ("llama", {}),
    ],
    ids=["as published", "no signs, order or table", "tied"],
)
def test_a_rotated_model_gives_the_plain_ones_logits(converted, run_steps, tmp_path, name, options):
    model = converted(name)
    path = rotate(model.path, tmp_path / "m.gguf", **options)
    for device in DEVICES:
        ours = run_steps(path, device, [{0: TOKENS[:149]}, {0: TOKENS[149:]}])[0]
        assert_close(device, ours, model.expected(TOKENS))


def test_drafters_read_a_rotated_models_table_and_output(
    kamerton, trained_head, drafters, tmp_path
):
    plain, prompts = trained_head
    rotated = rotate(plain, tmp_path / "m.gguf")
    for flags in [FORCED.split(), ["-md", drafters / "dflash2.gguf", *ALONE]]:
        ours, theirs = (
            kamerton("run", "-m", path, "-p", prompts[0], *GREEDY, *flags)
            for path in [rotated, plain]
        )
        assert (ours.stdout, drafts_of(ours)) == (theirs.stdout, drafts_of(theirs))
        assert drafts_of(ours)[0] > 10


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen35", {"version": 3}, "prism.hadamard.version"),
        ("qwen35", {"transform": "paley"}, "prism.hadamard.transform"),
        ("qwen35", {"axis": "output"}, "prism.hadamard.axis"),
        ("qwen35", {"sign_mode": "seeded"}, "prism.hadamard.sign_mode"),
        ("qwen35", {"offset": 1}, "prism.hadamard.offset"),
        ("qwen35", {"block_size": 48}, "a power of two"),
        ("qwen35", {"block_size": 64}, "blk.0.ffn_down.weight's 160 columns"),
        ("qwen35", {"sign_widths": [128], "sign_values": [1] * 128}, "a list that has 192"),
        ("qwen35", {"sign_widths": [128], "sign_values": [1] * 100}, "sign_widths"),
        ("qwen35", {"sign_widths": [128], "sign_values": [2] * 128}, "a list of 1 and -1"),
        ("qwen35", {"weight_names": ["blk.9.ffn_up.weight"]}, "blk.9.ffn_up.weight"),
        ("qwen35", {"stems": ["attn_k"]}, "blk.3.attn_q.weight"),
        ("qwen35moe", {"stems": ["ffn_down_exps"]}, "ffn_down_exps.weight"),
    ],
)
def test_a_rotation_that_would_run_wrongly_is_refused(
    kamerton, converted, tmp_path, name, options, cause
):
    path = rotate(converted(name).path, tmp_path / "m.gguf", **options)
    assert cause in refusal(kamerton, "run", "-m", path, "-p", "the")


def test_an_adapter_for_a_rotated_model_is_refused(kamerton, converted, tmp_path):
    path = rotate(converted("llama").path, tmp_path / "m.gguf")
    assert "are rotated" in refusal(kamerton, "run", "-m", path, "-p", "the", "--lora", path)
