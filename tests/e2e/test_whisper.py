"""Whisper against `transformers`, and what it makes of silence, long recordings and bad files."""

import functools
import json
import re
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from audio_support import GREEDY, JFK, STORY, read_aloud, with_pauses, words
from commands_support import refusal, run_script
from conftest import ROOT
from whisper_support import RATE, as_wav, drive, read_samples, write_bin

END, START, ENGLISH, TRANSCRIBE, NO_TIMESTAMPS = 50257, 50258, 50259, 50359, 50363
TASK = [START, ENGLISH, TRANSCRIBE]


class Oracle:
    """A checkpoint in `transformers`, which has heard one recording.

    With `weight_format`, its matrices hold the values that a file in that format does."""

    def __init__(self, folder, samples, weight_format=None):
        import torch
        from transformers import AutoTokenizer, WhisperForConditionalGeneration

        self.model = WhisperForConditionalGeneration.from_pretrained(folder).requires_grad_(False)
        for name, values in self.model.named_parameters() if weight_format else ():
            if values.ndim == 2 and "positions" not in name:
                packed = gguf.quantize(values.numpy(), weight_format)
                values.copy_(torch.tensor(gguf.dequantize(packed, weight_format)))
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.features = torch.tensor(features_of(samples, 80).T[None])
        self.heard = self.model.model.encoder(self.features)

    def logits(self, tokens):
        import torch

        inputs = torch.tensor([tokens])
        return self.model(encoder_outputs=self.heard, decoder_input_ids=inputs).logits[0].numpy()

    def generate(self, prompt=None, **options):
        if prompt:
            options["prompt_ids"] = self.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        self.model.generation_config.suppress_tokens = list(range(END + 1, NO_TIMESTAMPS + 1))
        return self.model.generate(self.features, **options)[0].tolist()


def features_of(samples, bands):
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor(feature_size=bands)
    return extractor(samples, sampling_rate=RATE).input_features[0].T


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.fixture(scope="module")
def samples(jfk):
    return read_samples(jfk)


@pytest.fixture(scope="module")
def driver(built):
    return functools.partial(drive, built)


@pytest.fixture(scope="module")
def folders(whisper_tiny_dir, download):
    patterns = ["*config.json", "model.safetensors", "tokenizer.json"]
    return {"tiny": whisper_tiny_dir, "base": download("openai/whisper-base", patterns)}


@pytest.fixture(scope="module")
def oracle(folders, samples):
    return functools.cache(lambda size: Oracle(folders[size], samples))


@pytest.fixture(scope="module")
def model(folders, kamerton, tmp_path_factory):
    """`model("tiny", "F16", ".bin")` is the path of that file."""
    folder = tmp_path_factory.mktemp("whispers")

    @functools.cache
    def make(size, file_type, suffix):
        path = folder / f"{size}-{file_type}{suffix}"
        if suffix == ".bin":
            return write_bin(folders[size], size, file_type, path)
        kamerton("convert", folders[size], path, file_type)
        return path

    return make


@pytest.fixture(scope="module")
def segments(kamerton):
    """`segments(model, samples, flags...)` is the transcription in whisper-cli's full JSON."""

    def run(path, samples, *flags):
        result = kamerton("transcribe", "-m", path, *flags, "-ojf", "-", input=as_wav(samples))
        return json.loads(result.stdout)["transcription"]

    return run


def text_of(segments):
    return "".join(segment["text"] for segment in segments)


def tokens_of(segments):
    return [token for segment in segments for token in segment["tokens"]]


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("length", [1, 11 * RATE, 30 * RATE])
def test_features(driver, samples, bands, length):
    audio = np.tile(samples, 4)[RATE : RATE + length]
    ours = driver("features", bands, samples=audio).reshape(-1, bands)
    np.testing.assert_allclose(ours, features_of(audio, bands), atol=2e-4, rtol=0)


def compare_logits(driver, oracle, path, samples, text):
    """The largest difference and the mean KL divergence, as the model is made to write `text`."""
    tokens = [*TASK, NO_TIMESTAMPS, *oracle.tokenizer.encode(text, add_special_tokens=False)]
    expected = oracle.logits(tokens)[2:]
    ours = driver("logits", path, "CPU", 0, 3, *tokens, samples=samples).reshape(expected.shape)

    theirs = log_softmax(expected)
    divergence = (np.exp(theirs) * (theirs - log_softmax(ours))).sum(-1).mean()
    print(f"logits differ by up to {abs(ours - expected).max()}; divergence {divergence}")
    return abs(ours - expected).max(), divergence


@pytest.mark.parametrize(("size", "suffix"), [("tiny", ".bin"), ("base", ".gguf")])
def test_logits(driver, oracle, model, samples, size, suffix):
    # It runs past the first page of the cache.
    text = f" {JFK}" * 3
    path = model(size, "F16", suffix)
    difference, divergence = compare_logits(driver, oracle(size), path, samples, text)
    assert difference < 0.05 and divergence < 2.5e-5


def test_quantised_logits_meet_the_accuracy_rule(driver, folders, model, samples):
    exact = Oracle(folders["tiny"], samples, gguf.GGMLQuantizationType.Q8_0)
    path = model("tiny", "Q8_0", ".bin")
    # The model is unsure of words that were not said, so errors in those count for more.
    prose = (ROOT / "tests/e2e/data/prose.txt").read_text()[:400]
    for text in [f" {JFK}" * 3, f" {prose}"]:
        _, divergence = compare_logits(driver, exact, path, samples, text)
        assert divergence < 0.002


@pytest.mark.parametrize("suffix", [".bin", ".gguf"])
def test_a_prompt_is_tokenized_without_merges(driver, oracle, model, suffix):
    text = (ROOT / "tests/e2e/data/prose.txt").read_text() + " Камертон, 音叉 ♪ it's  <|en|>\n"
    path = model("tiny", "F16", ".bin") if suffix == ".bin" else model("base", "F16", ".gguf")
    tokenizer = oracle("tiny").tokenizer
    expected = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert driver("tokens", path, text).tolist() == expected


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["-l", "en"], {"language": "en", "return_timestamps": True}),
        (["-l", "german", "-nt"], {"language": "de"}),
        (["-l", "de", "-nt", "-tr"], {"language": "de", "task": "translate"}),
        (["-l", "en", "-nt", "--prompt", "SHOUT IT!"], {"language": "en", "prompt": "SHOUT IT!"}),
    ],
)
def test_greedy_search_chooses_the_same_tokens(
    driver, segments, oracle, model, samples, flags, options
):
    ours = segments(model("tiny", "F16", ".bin"), samples, "-bs", 1, "-nf", *flags)
    expected = oracle("tiny").generate(**options)
    assert [token["id"] for token in tokens_of(ours)] == [id for id in expected if id < END]
    if "return_timestamps" in options:
        assert driver("greedy", model("tiny", "F16", ".bin"), samples=samples).tolist() == expected


def timed_words(segments, path, samples, *flags):
    found = segments(path, samples, *GREEDY, "-ml", 1, "-sow", *flags)
    return [(part["text"], *part["offsets"].values()) for part in found]


def test_word_times_are_those_of_transformers(segments, folders, model, samples):
    from transformers import pipeline

    recognize = pipeline("automatic-speech-recognition", str(folders["base"]), device="cpu")
    clips = [
        read_aloud(text, voice)
        for text, voice in zip(STORY, ["rms", "slt", "awb", "rms"], strict=True)
    ]
    errors = []
    for audio in [samples, with_pauses(clips, [0.3] * 4)[0].astype("f4")]:
        settings = {"language": "en", "num_beams": 1}
        theirs = recognize(audio, return_timestamps="word", generate_kwargs=settings)["chunks"]
        ours = timed_words(segments, model("base", "F16", ".gguf"), audio)
        assert [word[0] for word in ours] == [word["text"] for word in theirs]
        for (_, *times), word in zip(ours, theirs, strict=True):
            errors.append(abs(times - np.round(np.multiply(word["timestamp"], 1000))).max())
    assert len(errors) > 60 and np.mean(np.less_equal(errors, 40)) >= 0.9


def test_alignment_heads_come_from_the_file_or_the_shape(
    kamerton, segments, model, folders, samples, tmp_path
):
    # A checkpoint that names the heads of tiny.en, which has the same shape.
    for file in folders["tiny"].glob("*"):
        (tmp_path / file.name).symlink_to(file)
    settings = tmp_path / "generation_config.json"
    heads = [[1, 0], [2, 0], [2, 5], [3, 0], [3, 1], [3, 2], [3, 3], [3, 4]]
    text = json.dumps(json.loads(settings.read_text()) | {"alignment_heads": heads})
    settings.unlink()
    settings.write_text(text)
    kamerton("convert", tmp_path, tmp_path / "other.gguf", "F16")

    times = functools.partial(timed_words, segments, samples=samples[: 8 * RATE])
    published = times(model("tiny", "F16", ".bin"))
    assert times(tmp_path / "other.gguf") != published
    assert (
        timed_words(segments, tmp_path / "other.gguf", samples[: 8 * RATE], "-dtw", "tiny")
        == published
    )


@pytest.mark.parametrize("flags", [["-bs", 5], ["-tp", 0.7, "-bo", 3, "-nf"]])
def test_forked_sequences_keep_their_own_pasts(segments, oracle, model, samples, flags):
    ours = tokens_of(segments(model("tiny", "F16", ".bin"), samples, "-l", "en", "-nt", *flags))
    ids = [token["id"] for token in ours]
    logits = oracle("tiny").logits([*TASK, NO_TIMESTAMPS, *ids])[4:-1, : END + 1]
    expected = np.exp(log_softmax(logits))[range(len(logits)), ids[1:]]
    assert len(ids) > 20
    assert [token["p"] for token in ours[1:]] == pytest.approx(expected, abs=0.01)


def test_the_language_is_detected(kamerton, oracle, model, jfk):
    result = kamerton("transcribe", "-m", model("tiny", "F16", ".bin"), "-dl", jfk)
    expected = np.exp(log_softmax(oracle("tiny").logits([START])[0, ENGLISH : ENGLISH + 99]))[0]
    assert result.stdout.split() == ["en"]
    assert float(re.search(r"p = ([\d.]+)", result.stderr)[1]) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "retries"), [([], 0), (["-lpt", 0], 2), (["-et", 9], 2), (["-lpt", 0, "-nf"], 0)]
)
def test_a_doubtful_window_is_tried_again(kamerton, whisper_tiny, samples, flags, retries):
    # No attempt can reach these thresholds, so the best of them is kept.
    common = ["-l", "en", "-bs", 1, "-bo", 2, "-tpi", 0.5, "-nt", "-"]
    audio = as_wav(np.tile(samples, 2))
    result = kamerton("transcribe", "-m", whisper_tiny, *common, *flags, input=audio)
    assert f"{retries} retried" in result.stderr.decode()
    assert words(result.stdout.decode()) == f"{JFK} {JFK}"


def test_base_is_tuned_and_transcribes(kamerton, model, jfk, tmp_path):
    env = {"XDG_CACHE_HOME": tmp_path, "KAMERTON_NO_TUNE": ""}
    path = model("base", "F16", ".gguf")
    result = kamerton("transcribe", "-m", path, "-dev", "CPU", "-nt", jfk, env=env)
    assert "tuned CPU" in result.stderr and "dropped" not in result.stderr
    assert words(result.stdout) == JFK


def test_opencl_transcribes(opencl, segments, whisper_tiny, samples):
    texts, *times = zip(
        *timed_words(segments, whisper_tiny, samples, "-dev", "OpenCL0"), strict=True
    )
    _, *expected = zip(*timed_words(segments, whisper_tiny, samples, "-dev", "CPU"), strict=True)
    assert words("".join(texts)) == JFK
    assert np.mean(abs(np.subtract(times, expected)) <= 40) >= 0.9


def test_silence_gives_no_text(segments, whisper_tiny, samples):
    time = np.arange(31 * RATE) / RATE
    noise = np.random.default_rng(0).normal(0, 1, len(time))
    crowd = np.tile(samples[36000:50000], 20)  # From a pause in the speech.
    hum = 0.1 * np.sin(2 * np.pi * 50 * time) + noise * 1e-3
    for silence in (0 * time, 0.01 * noise, hum, crowd, 0.003 * noise[: RATE // 2]):
        assert segments(whisper_tiny, silence, *GREEDY) == []

    spoken = segments(whisper_tiny, np.concatenate([0 * time, samples, 0.002 * noise]), *GREEDY)
    assert words(text_of(spoken)) == JFK
    assert spoken[0]["offsets"]["from"] == pytest.approx(31000, abs=1000)
    assert spoken[-1]["offsets"]["to"] == pytest.approx(42000, abs=1000)


@pytest.mark.parametrize(("repeats", "flags"), [(51, []), (13, ["-p", 4])])
def test_a_long_recording_loses_and_repeats_nothing(
    segments, whisper_tiny, samples, repeats, flags
):
    # Gaps of any length put the windows' edges all over the sentence. 51 make ten minutes.
    gaps = np.random.default_rng(0).integers(0, 1.6 * RATE, repeats)
    audio = np.concatenate([part for gap in gaps for part in (samples, np.zeros(gap))])
    ours = segments(whisper_tiny, audio, *GREEDY, *flags)
    assert words(text_of(ours)) == " ".join([JFK] * repeats)
    times = [time for segment in ours for time in segment["offsets"].values()]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(1000 * (len(audio) - gaps[-1]) / RATE, abs=1500)


@pytest.mark.memory
def test_an_hour_takes_no_more_memory_than_minutes(kamerton, whisper_tiny):
    def peak_kib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    # A header with no length, as recorders write it.
    header = as_wav([])[:40] + struct.pack("<I", 0xFFFFFFFF)
    command = [kamerton.path, "transcribe", "-m", whisper_tiny, "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        process.stdin.write(header + bytes(2 * RATE * 180))
        early = peak_kib()
        process.stdin.write(bytes(2 * RATE * 3600))
        assert peak_kib() < early + 4096
    assert process.returncode == 0


def synthesize(path, shape):
    run_script("scripts/synth_whisper.py", shape, "Q4_0", path, "--layers=1")
    return path


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """An English-only model with random weights."""
    return synthesize(tmp_path_factory.mktemp("english") / "ggml-tiny.en.bin", "tiny.en")


def test_an_english_model(kamerton, english, jfk):
    error = refusal(kamerton, "transcribe", "-m", english, "-l", "de", jfk)
    assert "knows only English" in error
    result = kamerton(
        "transcribe", "-m", english, "-bs", 2, "-bo", 2, "-tpi", 1, "-oj", "-of", "-", jfk
    )
    assert json.loads(result.stdout)["model"]["multilingual"] is False


def test_a_damaged_file_is_explained(kamerton, english, jfk, tmp_path):
    whole = english.read_bytes()
    name = whole.index(b"encoder.blocks.0.attn.query.weight")
    last = whole.index(b"decoder.ln.bias") - 16

    def patched(offset, value):
        return whole[:offset] + struct.pack("<i", value) + whole[offset + 4 :]

    for contents, message in [
        (whole[:30], "truncated"),
        (whole[:100000], "truncated"),
        (whole[:-1], "truncated"),
        (whole[:last], "lacks the tensor decoder.ln.bias"),
        (whole + whole[last:], "decoder.ln.bias"),
        (patched(8, 1499), "audio.context_length is 1499, but must be 1500"),
        (patched(16, -6), "audio.head_count is -6"),
        (patched(20, 2), "lacks the tensor encoder.blocks.1"),
        (patched(44, 2), "quantised in layout 0"),
        (patched(48, 128), "mel filters is 128"),
        (patched(name - 20, 9), "number of dimensions is 9"),
        (patched(name - 12, 77), "has the type 77"),
        (patched(name - 8, 383), "not whole blocks of Q4_0"),
    ]:
        (tmp_path / "bad.bin").write_bytes(contents)
        error = refusal(kamerton, "transcribe", "-m", tmp_path / "bad.bin", jfk)
        assert "bad.bin" in error and message in error
