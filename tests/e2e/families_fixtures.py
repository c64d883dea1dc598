"""Fixtures for modules that name this one in `pytest_plugins`, and so share its conversions."""

import functools

import numpy as np
import pytest
from families_support import save_model
from logits_support import Converted


@pytest.fixture(scope="session")
def converted(kamerton, tmp_path_factory):
    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp("family")
        oracle = save_model(folder, name)
        kamerton("convert", folder, folder / "model.gguf", "F32")
        return Converted(folder, folder / "model.gguf", oracle)

    return convert


@pytest.fixture
def run_steps(built):
    """A step maps each of its sequences to that one's next tokens. Returns each one's rows."""

    def run(path, device, steps):
        lines = [
            ",".join(" ".join(map(str, [sequence, *tokens])) for sequence, tokens in step.items())
            for step in steps
        ]
        output = built("models_driver")(path, device, input="\n".join(lines).encode()).stdout
        owners = np.array([s for step in steps for s, tokens in step.items() for _ in tokens])
        rows = np.frombuffer(output, np.float32).reshape(len(owners), -1)
        return [rows[owners == sequence] for sequence in range(owners.max() + 1)]

    return run
