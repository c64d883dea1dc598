"""One client's large job holds up no other. Each test counts the server's own events, and leaves
whatever remains of that job undone."""

import shutil
from contextlib import closing

import pytest
from commands_support import rewrite
from formats_support import write_checkpoint
from server_support import Server, wait_until


@pytest.fixture(scope="module")
def model(kamerton, tmp_path_factory):
    """On the reference device, each token costs it milliseconds. It needs several layers, since
    a prompt skips most of the last one."""
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    folder = write_checkpoint(tmp_path_factory.mktemp("slow"), **shape)
    kamerton("convert", folder, folder / "slow.gguf", "F32")
    yield folder / "slow.gguf"
    shutil.rmtree(folder)


@pytest.fixture
def serve(kamerton):
    common = ["-dev", "reference", "-np", 2, "--metrics", "--no-disk-cache"]
    return lambda path, *flags: Server(kamerton, "-m", path, *common, *flags)


def under_way(server, path, body):
    """The connection of a request that has begun to run. Closing it cancels the request."""
    connection = server.start(path, body)
    wait_until(lambda: server.metric("requests_processing") > 0)
    return closing(connection)


def test_one_embedding_passes_a_batch(serve, model):
    path = rewrite(model, model.with_name("pooled.gguf"), {"llama.pooling_type": 1})
    batch = {"input": ["x" * 4] * 400}
    with serve(path) as server, under_way(server, "/v1/embeddings", batch):
        assert len(server.json("/v1/embeddings", {"input": "y"})["data"]) == 1
        wait_until(lambda: server.metric("requests_total") > 0)
        assert server.metric("requests_total") == 1


def test_a_short_request_passes_one_for_many_replies(serve, model):
    many = {"prompt": "x", "n": 64, "n_predict": 16, "ignore_eos": True}
    with serve(model) as server, under_way(server, "/completion", many):
        server.json("/completion", {"prompt": "y", "n_predict": 1})
        assert server.metric("requests_total") < 48


@pytest.mark.real_model
def test_a_stream_flows_beside_a_long_prompt(serve, model):
    stream = {"prompt": "x", "stream": True, "ignore_eos": True}
    full_steps, rows = 2, 512
    with serve(model, "-c", 16384, "-ub", rows) as server:
        with under_way(server, "/completion", stream):
            before = server.metric("n_decode_total")
            server.json("/completion", {"prompt": [70] * (full_steps * rows), "n_predict": 1})
            assert server.metric("n_decode_total") - before >= 6 * full_steps
        # Every step gave the stream a token.
        wait_until(lambda: server.metric("requests_total") == 2)
        assert server.metric("tokens_predicted_total") >= server.metric("n_decode_total")
