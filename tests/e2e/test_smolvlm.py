"""A real model's answers about drawn images, against those of `transformers`.

Its processor makes up to 17 views of an image, which takes minutes on one core. So by default one
image is seen in one view. KAMERTON_TEST_ALL_IMAGES=1 shows all ten, as the publisher would.
"""

import os

import pytest
from PIL import Image, ImageDraw, ImageFont
from server_support import Server
from towers_support import ask_both

EVERYTHING = bool(os.environ.get("KAMERTON_TEST_ALL_IMAGES"))


def drawing(size, background, *strokes):
    """A stroke is the name of one of ImageDraw's methods, and its arguments."""
    image = Image.new("RGB", size, background)
    for name, *arguments in strokes:
        font = {"font": ImageFont.load_default(size[1] // 3)} if name == "text" else {}
        getattr(ImageDraw.Draw(image), name)(*arguments, **font)
    return image


DISCS = [("ellipse", (30 + 190 * i, 30, 170 + 190 * i, 170), "black") for i in range(3)]
BARS = [("rectangle", (40 + 130 * i, 230 - 60 * i, 130 + 130 * i, 290), "teal") for i in range(4)]
HOUSE = [
    ("rectangle", (0, 220, 600, 300), "green"),
    ("rectangle", (220, 130, 380, 250), "white"),
    ("polygon", [(200, 130), (300, 50), (400, 130)], "red"),
    ("rectangle", (280, 180, 320, 250), "brown"),
]
FLAG = [("rectangle", (0, 0, 200, 290), "blue"), ("rectangle", (400, 0, 600, 290), "red")]
QUESTIONS = [
    (drawing((640, 200), "white", ("text", (150, 60), "HELLO", "black")), "What does it say?"),
    (drawing((500, 240), "white", ("ellipse", (150, 20, 350, 220), "red")), "What color is it?"),
    (drawing((400, 400), "white", ("rectangle", (90, 90, 310, 310), "blue")), "What is the shape?"),
    (
        drawing((240, 500), "white", ("polygon", [(20, 350), (120, 150), (220, 350)], "green")),
        "Name the shape and its color.",
    ),
    (drawing((600, 200), "white", *DISCS), "How many circles are there?"),
    (drawing((900, 200), "navy", ("text", (300, 60), "4721", "yellow")), "What is the number?"),
    (drawing((600, 300), "white", *BARS), "What kind of chart is this?"),
    (drawing((600, 300), "skyblue", *HOUSE), "What is in the picture?"),
    (drawing((600, 290), "white", *FLAG), "Which colors do you see?"),
    (drawing((2400, 500), "black", ("text", (700, 160), "EXIT 9", "lime")), "Read the sign."),
]


@pytest.fixture(scope="module")
def smolvlm_dir(download):
    return download("HuggingFaceTB/SmolVLM-256M-Instruct", ["*.json", "model.safetensors"])


@pytest.mark.real_model
def test_answers_are_those_of_transformers(kamerton, smolvlm_dir, tmp_path):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    fewer = {} if EVERYTHING else {"size": {"longest_edge": 512}}
    processor = AutoProcessor.from_pretrained(smolvlm_dir, **fewer)
    oracle = AutoModelForImageTextToText.from_pretrained(smolvlm_dir, dtype=torch.float32)
    model = tmp_path / "model.gguf"
    kamerton("convert", smolvlm_dir, model, "F16")
    options = ["--mmproj", tmp_path / "mmproj-model.gguf", "-dev", "CPU", "-c", 2048]
    options += [] if EVERYTHING else ["--image-max-tokens", 64]
    answers = []
    with Server(kamerton, "-m", model, *options) as server:
        for image, question in QUESTIONS if EVERYTHING else QUESTIONS[:1]:
            ours, theirs = ask_both(server, oracle, processor, [[image, question]], 24)
            tokens = theirs.sequences[0, -len(theirs.logits) :]
            answer = processor.decode(tokens, skip_special_tokens=True)
            answers.append((ours["message"]["content"].strip(), answer.strip()))
            print(question, *answers[-1], sep=" | ", flush=True)
    assert [(ours, theirs) for ours, theirs in answers if ours != theirs] == []
