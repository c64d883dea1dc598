#!/usr/bin/env python3
"""Train a tiny Qwen3.5 with its MTP head, and save it as a Hugging Face checkpoint.

A head that an engine wires wrongly changes no text: its drafts are only rejected more often,
which random weights cannot show. This head needs each of its inputs to draft well.

    train_mtp.py checkpoint/ [--seed 1]
    kamerton convert checkpoint/ model.gguf F32

The text is in a made-up language of 64 letters, each a token, and each three digits from 0 to 3:

    far   follows from the far digit of the letter LAG places back, so it takes attention and RoPE;
    near  follows from the letters two and three places back. The head has the first from the state
          that it is given, the trunk's or its own, and the second by attending to the row before;
    last  follows from the letter before, whose embedding the head is given. After one letter in
          four it is free, so the head and the trunk disagree, and drafts are rejected.

checkpoint/prompts.json lists prompts in that language, each with room for REPLY more letters.
Training takes under a minute on one core. Needs the packages of tests/requirements.txt.
"""

import argparse
import json
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

LETTERS = string.ascii_letters + string.digits + "+-"
END = "<|endoftext|>"
LAG = 11
NOISE = 0.03  # The share of letters that are random.
LENGTH, REPLY, PROMPTS = 128, 32, 200
DEPTH = 3
STEPS, BATCH, RATE = 320, 4, 6e-3


def sample_texts(count: int) -> Tensor:
    """Rows of LENGTH letters."""
    rules = torch.Generator().manual_seed(0)
    last_after = torch.randperm(len(LETTERS), generator=rules) % 4
    is_free_after = torch.randperm(len(LETTERS), generator=rules) // 16 == 0
    texts = torch.randint(len(LETTERS), (count, LENGTH))
    for at in range(LAG, LENGTH):
        before, chance = texts[:, at - 1], texts[:, at]
        far = (texts[:, at - LAG] // 16 + 1) % 4
        near = texts[:, at - 2] % 2 * 2 + texts[:, at - 3] // 2 % 2
        last = torch.where(is_free_after[before], chance % 4, last_after[before])
        texts[:, at] = torch.where(torch.rand(count) < NOISE, chance, far * 16 + near * 4 + last)
    return texts


def sample_prompts() -> list[str]:
    lengths = torch.randint(LAG + 2, LENGTH - REPLY - DEPTH, (PROMPTS,))
    return [
        "".join(LETTERS[letter] for letter in text[:length])
        for text, length in zip(sample_texts(PROMPTS).tolist(), lengths.tolist(), strict=True)
    ]


def make_tokenizer() -> Tokenizer:
    """Byte-level BPE whose first tokens are the letters. llama.cpp needs at least one merge."""
    space = "\u0120"
    tokens = [*LETTERS, *sorted({*pre_tokenizers.ByteLevel.alphabet()} - {*LETTERS}), space * 2]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [(space, space)]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


def make_config(tokenizer: Tokenizer) -> Qwen3_5TextConfig:
    return Qwen3_5TextConfig.from_dict(
        {
            "architectures": ["Qwen3_5ForCausalLM"],
            "attn_implementation": "sdpa",
            "vocab_size": tokenizer.get_vocab_size(),
            "eos_token_id": tokenizer.token_to_id(END),
            "max_position_embeddings": 2 * LENGTH,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "mtp_num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 64,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.5,
                "mrope_section": [6, 5, 5],
            },
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "initializer_range": 0.05,
        }
    )


class PassCache:
    """The keys and values of the head's passes over a text, one pass after another."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        self.keys.append(keys)
        self.values.append(values)
        return torch.cat(self.keys, 2), torch.cat(self.values, 2)


def attention_masks(length: int, hint: float) -> list[Tensor]:
    """What each depth adds to its scores, with `hint` on the row that each head should find.

    As when drafting, a row sees the first pass up to where its drafts began, and then one row of
    each later pass.
    """
    back = torch.arange(length)[:, None] - torch.arange(length)
    scores = hint * (back == torch.tensor([LAG - 1, 1])[:, None, None])
    masks = []
    for depth in range(DEPTH):
        first = torch.where(back >= depth, scores, -torch.inf)
        later = [torch.where(back == rows, scores, -torch.inf) for rows in reversed(range(depth))]
        masks.append(torch.cat([first, *later], -1)[None])
    return masks


class Head(nn.Module):
    """Its parts have the names that Qwen's checkpoints give them after "mtp."."""

    def __init__(self, config: Qwen3_5TextConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding = Qwen3_5RMSNorm(width)
        self.pre_fc_norm_hidden = Qwen3_5RMSNorm(width)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([Qwen3_5DecoderLayer(config, config.num_hidden_layers - 1)])
        self.norm = Qwen3_5RMSNorm(width)

    def forward(
        self, embedded: Tensor, states: Tensor, rope: tuple[Tensor, ...], masks: list[Tensor]
    ) -> list[Tensor]:
        """A pass for each depth. Its row p takes token p and the previous pass's state p - 1."""
        cache = PassCache()
        tokens = self.pre_fc_norm_embedding(embedded)
        passes = []
        for mask in masks:
            before = self.pre_fc_norm_hidden(functional.pad(states, (0, 0, 1, -1)))
            rows = self.fc(torch.cat([tokens, before], -1))
            states = self.norm(self.layers[0](rows, rope, mask, cache=cache))
            passes.append(states)
        return passes


class Model(nn.Module):
    def __init__(self, config: Qwen3_5TextConfig) -> None:
        super().__init__()
        self.trunk = Qwen3_5ForCausalLM(config)
        self.mtp = Head(config)
        # With weights near 1, a norm that is skipped or mistaken for another would do no harm.
        for norm in self.modules():
            if isinstance(norm, Qwen3_5RMSNorm):
                signs = torch.randn_like(norm.weight).sign()
                norm.weight.data = signs * torch.empty_like(signs).uniform_(0.7, 1.3) - 1
        # Attending by distance takes a direction that all tokens share, which is slow to emerge.
        table = self.trunk.model.embed_tokens.weight.data
        table.normal_(0, 0.3).add_(0.3 * torch.randn(config.hidden_size))

    def forward(self, texts: Tensor, hint: float = 0.0) -> Tensor:
        """The logits for the token after each one: the trunk's, then those of each depth."""
        decoder = self.trunk.model
        embedded = decoder.embed_tokens(texts)
        masks = attention_masks(texts.shape[1], hint)
        by_type = {"full_attention": masks[0], "linear_attention": None}
        states = decoder(inputs_embeds=embedded, attention_mask=by_type, use_cache=False)[0]
        rope = decoder.rotary_emb(states, torch.arange(texts.shape[1])[None])
        drafts = self.mtp(embedded, states, rope, masks)
        logits: Tensor = self.trunk.lm_head(torch.stack([states, *drafts]))
        return logits


def train(model: Model) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 3 * (1 - step / STEPS))
    )
    for step, texts in enumerate(torch.split(sample_texts(STEPS * BATCH), BATCH), 1):
        # Unaided, attention takes many times as long to find its rows. The hint fades by halfway.
        logits = model(texts, hint=max(0.0, 4 - 8 * step / STEPS))[:, :, LAG - 1 : -1]
        wanted = texts[:, LAG:].expand(len(logits), -1, -1)
        losses = functional.cross_entropy(logits.flatten(0, 2), wanted.flatten(), reduction="none")
        optimizer.zero_grad()
        torch.autograd.backward(losses.mean())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 40 == 0:
            trunk, *drafts = (f"{loss:.2f}" for loss in losses.view(len(logits), -1).mean(1))
            print(f"step {step}: loss {trunk}, of drafts {' '.join(drafts)}", flush=True)


def save(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.trunk.config.save_pretrained(folder)
    tensors = {name.removeprefix("trunk."): values for name, values in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    prompts = sample_prompts()
    tokenizer = make_tokenizer()
    model = Model(make_config(tokenizer))
    train(model)
    save(model, tokenizer, args.folder)
    (args.folder / "prompts.json").write_text(json.dumps(prompts, indent=0))


if __name__ == "__main__":
    main()
