"""A small LFM2.5-Audio with random weights, and Liquid's own package as its oracle."""

import json
import sys
import types
from pathlib import Path

import pytest
import torch
from conftest import unavailable
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import Lfm2Config, PreTrainedTokenizerFast
from transformers.audio_utils import mel_filter_bank

END_OF_TURN, AUDIO_START, TEXT_END, END_CODE = 7, 128, 130, 2048
IN_TURNS = "Respond with interleaved text and audio."
# Of logits whose deviation is about 1. A cache of 16-bit floats can reorder two that are closer.
TIE = 0.02

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content | tojson }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LFM = {
    "model_type": "lfm2",
    "num_key_value_heads": 2,
    "block_auto_adjust_ff_dim": False,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 32,
    "intermediate_size": 96,
    "conv_L_cache": 3,
    "norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "rope_theta": 1e6,
}
CONFIG = {
    "architectures": ["Lfm2AudioForConditionalGeneration"],
    "codebooks": 8,
    "tie_audio_embeddings": False,
    "semantic_codebook_factor": 100,
    "codebook_weight": "log",
    "interleaved_n_text": 3,
    "interleaved_n_audio": 5,
    "preprocessor": {
        "sample_rate": 16000,
        "normalize": "per_feature",
        "window_size": 0.025,
        "window_stride": 0.01,
        "window": "hann",
        "features": 128,
        "n_fft": 512,
        "log": True,
        "frame_splicing": 1,
        "dither": 1e-5,
        "pad_to": 0,
        "pad_value": 0.0,
    },
    "encoder": {
        "feat_in": 128,
        "feat_out": -1,
        "n_layers": 2,
        "d_model": 64,
        "subsampling": "dw_striding",
        "subsampling_factor": 8,
        "subsampling_conv_channels": 24,
        "causal_downsampling": False,
        "reduction": None,
        "reduction_position": None,
        "reduction_factor": 1,
        "ff_expansion_factor": 4,
        "self_attention_model": "rel_pos",
        "n_heads": 4,
        "att_context_size": [-1, -1],
        "xscaling": False,
        "untie_biases": True,
        "pos_emb_max_len": 5000,
        "conv_kernel_size": 9,
        "conv_norm_type": "batch_norm",
        "conv_context_size": None,
        "dropout": 0.1,
        "dropout_pre_encoder": 0.1,
        "dropout_emb": 0,
        "dropout_att": 0.1,
    },
    "lfm": LFM
    | {
        "vocab_size": TEXT_END + 2 + 256,
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "bos_token_id": 1,
        "eos_token_id": END_OF_TURN,
    },
    "depthformer": {"layers": 2, "dim": 256, "tie": False},
}
DETOKENIZER = LFM | {
    "architectures": ["Lfm25AudioTokenizer"],
    "vocab_size": 32,
    "hidden_size": 512,
    "num_attention_heads": 16,
    "num_hidden_layers": 3,
    "layer_types": ["conv", "sliding_attention", "conv"],
    "sliding_window": 30,
    "output_size": 1282,
}


def import_liquid_audio():
    """It is installed without librosa and torchaudio, of which it needs only the mel filters."""

    def mel(sr, n_fft, n_mels, fmin, fmax, norm):
        return mel_filter_bank(n_fft // 2 + 1, n_mels, fmin, fmax, sr, norm, "slaney").T

    def resample(wave, source_rate, rate):
        assert source_rate == rate
        return wave

    parts = {
        "librosa": {"filters": {"mel": mel}},
        "torchaudio": {"functional": {"resample": resample}},
    }
    for name, members in parts.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update({k: types.SimpleNamespace(**v) for k, v in members.items()})
    try:
        import liquid_audio
    except ModuleNotFoundError as error:
        unavailable(f"{error}: install tests/requirements-alone.txt, with Python 3.12 or later")
    finally:
        for name in parts:
            del sys.modules[name]
    return liquid_audio


def save_tokenizer(folder):
    """Bytes, after control tokens that have the published numbers."""
    names = {0: "pad", 1: "startoftext", 6: "im_start", END_OF_TURN: "im_end"}
    names |= {AUDIO_START: "audio_start", TEXT_END: "text_end"}
    controls = [f"<|{names.get(index, f'reserved_{index}')}|>" for index in range(TEXT_END + 2)]
    pieces = controls + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=controls[1],
        eos_token=controls[END_OF_TURN],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def randomise(module):
    """Every weight then matters, and each matrix keeps its input's magnitude."""
    for name, values in module.state_dict().items():
        if not values.is_floating_point() or name.endswith("window"):
            continue
        if values.dim() > 1:
            values.normal_(0, values[0].numel() ** -0.5)
        elif name.endswith(("weight", "running_var")):
            values.uniform_(0.6, 1.4)
        else:
            values.normal_(0, 0.2)


class Oracle:
    """Makes the model, and saves it in `folder` as Liquid publishes its own."""

    def __init__(self, folder: Path):
        self.liquid = liquid = import_liquid_audio()
        parts = liquid.model.lfm2_audio
        torch.manual_seed(1)
        self.model = liquid.LFM2AudioModel(
            parts.LFM2AudioConfig(
                **CONFIG
                | {
                    "lfm": Lfm2Config(**CONFIG["lfm"]),
                    "encoder": parts.ConformerEncoderConfig(**CONFIG["encoder"]),
                    "depthformer": parts.DepthformerConfig(**CONFIG["depthformer"]),
                }
            )
        ).eval()
        kinds = [kind.replace("sliding", "full") for kind in DETOKENIZER["layer_types"]]
        self.detokenizer = liquid.LFM2AudioDetokenizer(
            Lfm2Config(**DETOKENIZER | {"layer_types": kinds})
        ).eval()
        with torch.no_grad():
            randomise(self.model)
            randomise(self.detokenizer)
            # Codes weigh as much as the state does. Now and then speech ends, a frame is
            # silent, and a token passes the turn.
            for book, table in enumerate(self.model.depth_embeddings):
                table.embedding.weight *= 16
                table.to_logits.weight[END_CODE] *= {0: 2.5, 5: 2}.get(book, 1)
            self.model.lfm.embed_tokens.weight[[AUDIO_START, TEXT_END]] *= 2
            self.detokenizer.emb.emb.weight *= 64

        (folder / "audio_detokenizer").mkdir()
        for place, config, module in (
            (folder, CONFIG, self.model),
            (folder / "audio_detokenizer", DETOKENIZER, self.detokenizer),
        ):
            (place / "config.json").write_text(json.dumps(config))
            save_file(module.state_dict(), place / "model.safetensors")
        save_tokenizer(folder)
        self.processor = liquid.LFM2AudioProcessor.from_pretrained(folder, device="cpu")

    def prompt(self, system, *parts):
        """A user's turn of texts, and of recordings as samples at 16 kHz."""
        chat = self.liquid.ChatState(self.processor, dtype=torch.float32)
        chat.new_turn("system")
        chat.add_text(system)
        chat.end_turn()
        chat.new_turn("user")
        for part in parts:
            if isinstance(part, str):
                chat.add_text(part)
            else:
                chat.add_audio(torch.from_numpy(part)[None], 16000)
        chat.end_turn()
        chat.new_turn("assistant")
        return chat

    @torch.no_grad()
    def encode(self, samples):
        chat = self.prompt("", samples)
        return self.model._prefill(**chat)[chat.modality_flag == self.liquid.LFMModality.AUDIO_IN]

    @torch.no_grad()
    def score(self, chat):
        """The log probability of each first token."""
        lfm = self.model.lfm
        state = lfm(inputs_embeds=self.model._prefill(**chat)).last_hidden_state[0, -1]
        return (lfm.embed_tokens.weight @ state).log_softmax(0).tolist()

    def generate(self, chat, steps, told, in_turns=False, reads=False):
        """The likeliest tokens and frames. Of codes that are all but tied, it takes the one `told`.

        If it `reads`, its first token is AUDIO_START, and it never takes END_CODE.
        """
        tokens, frames = [], []

        def favouring(book, get_logits):
            def favour(state):
                logits = get_logits(state)
                if len(frames) < len(told):
                    logits[told[len(frames)][book]] += TIE
                logits[END_CODE] -= torch.inf if reads else 0
                return logits

            return favour

        run = self.model.generate_interleaved if in_turns else self.model.generate_sequential
        with pytest.MonkeyPatch.context() as patch:
            for book, table in enumerate(self.model.depth_embeddings):
                patch.setattr(table, "get_logits", favouring(book, table.get_logits))
            if reads:
                start = torch.tensor([AUDIO_START])
                patch.setattr(self.model, "_sample_text_token", lambda *_, **__: start)
            for step in run(**chat, max_new_tokens=steps):
                if len(step) == 1:
                    tokens.append(step.item())
                else:
                    frames.append(step.tolist())
        return tokens, frames

    @torch.no_grad()
    def sound(self, frames):
        """Each utterance's waveform. As in Liquid's demo, a frame with END_CODE is silent."""
        utterances = [[]]
        for frame in frames:
            if frame[0] == END_CODE:
                utterances.append([])
            elif END_CODE not in frame:
                utterances[-1].append(frame)
        waves = [self.detokenizer(torch.tensor(codes).T[None])[0] for codes in utterances if codes]
        return torch.cat([torch.zeros(0), *waves]).numpy()
