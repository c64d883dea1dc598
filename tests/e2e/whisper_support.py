"""Makes what the tests of Whisper listen to, and whisper.cpp's files from a checkpoint."""

import io
import json
import re
import sys
import wave

import gguf
import numpy as np
from conftest import ROOT

sys.path.append(str(ROOT / "scripts"))
import synth_whisper

RATE = 16000

# From the names in `transformers` to those in whisper.cpp's files, in order.
RENAMES = [
    (r"^model\.", ""),
    (r"\.layers\.", ".blocks."),
    (r"self_attn", "attn"),
    (r"encoder_attn", "cross_attn"),
    (r"final_layer_norm", "mlp_ln"),
    (r"_layer_norm", "_ln"),
    (r"encoder\.layer_norm", "encoder.ln_post"),
    (r"decoder\.layer_norm", "decoder.ln"),
    (r"embed_positions\.weight", "positional_embedding"),
    (r"embed_tokens", "token_embedding"),
    *{"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out"}.items(),
    *{"fc1": "mlp.0", "fc2": "mlp.2"}.items(),
]


def read_samples(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype("f4") / 32768


def as_wav(samples):
    with io.BytesIO() as buffer:
        with wave.open(buffer, "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(np.round(np.asarray(samples) * 32767).astype("<i2").tobytes())
        return buffer.getvalue()


def drive(built, *arguments, samples=()):
    """The floats that tests/speech/driver.cpp writes."""
    audio = np.asarray(samples, "f4").tobytes()
    return np.frombuffer(built("whisper_driver")(*arguments, input=audio).stdout, "f4")


def write_silero(weights, path):
    """whisper.cpp's file of a Silero model's `state_dict`, with its convolutions in F16."""
    shape = [512, 64, 4, 129, 128, 3, 128, 64, 3, 64, 64, 3, 64, 128, 3, 128, 128, 128, 1]
    with path.open("wb") as out:
        out.write(b"lmgg\x0a\0\0\0silero-16k" + np.array([6, 0, 0, *shape], "<i4").tobytes())
        for name, tensor in weights.items():
            if name.startswith("_model."):
                halves = tensor.ndim == 3
                values = tensor.numpy().astype("<f2" if halves else "<f4")
                values = values if "stft" in name else values.squeeze()
                header = [values.ndim, len(name), halves, *values.shape[::-1]]
                out.write(np.array(header, "<i4").tobytes() + name.encode() + values.tobytes())
    return path


def write_bin(folder, size, file_type, path):
    from safetensors.numpy import load_file

    weights = {}
    for name, values in load_file(folder / "model.safetensors").items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = values
    bytes_of = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [bytes(map(bytes_of.get, text)) for text in sorted(vocabulary, key=vocabulary.get)]
    shape = synth_whisper.SHAPES[size]
    filters = bytes(4 * shape.mel_bands * synth_whisper.SPECTRUM_BINS)
    with path.open("wb") as out:
        synth_whisper.write_header(out, shape, file_type, filters, tokens)
        for tensor in synth_whisper.tensors_of(shape, file_type):
            packed = gguf.quantize(weights[tensor.name], gguf.GGMLQuantizationType[tensor.format])
            synth_whisper.write_tensor(out, tensor, [packed.tobytes()])
    return path
