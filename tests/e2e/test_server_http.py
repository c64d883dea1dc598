"""The HTTP layer: framing, guards, limits, leaving clients and stopping."""

import contextlib
import json
import os
import re
import signal
import socket

import pytest
from commands_support import refusal
from conftest import Program
from server_support import CHAT, PATIENCE, Server, cued, user, wait_until

ENDLESS = {"prompt": "a", "stream": True}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def serve(kamerton, scripted):
    """`serve(flags...)` has a context that no reply fills during a test."""
    common = ["-m", scripted, "-c", 1 << 19, "--metrics", "--no-disk-cache"]
    return lambda *flags, **options: Server(kamerton, *common, *flags, **options)


def read_all(connection):
    with connection, connection.makefile("rb") as reader:
        return reader.read()


def exchange(server, data):
    connection = server.socket()
    connection.sendall(data)
    return read_all(connection)


def statuses(data):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+) ", data)]


def post(path, body, extra=""):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\n{extra}Content-Length: {len(data)}\r\n\r\n".encode() + data


def test_pipelined_requests_are_answered_in_order_on_one_connection(scripted_server):
    requests = post("/completion", {"prompt": "@count@", "stream": True})
    requests += b"HEAD /health HTTP/1.1\r\n\r\nGET /nothing HTTP/1.1\r\n\r\n"
    requests += post("/completion", {"prompt": "@ask@"}, "Connection: close\r\n")
    data = exchange(scripted_server, requests)
    assert statuses(data) == [200, 200, 404, 200]
    assert data.index(b'" two"') < data.index(b'"Why?\\nSo"')
    assert b'"status":"ok"' not in data


def test_a_request_may_arrive_in_any_pieces(scripted_server):
    connection = scripted_server.socket()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    head = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n"
    for byte in head + b"Connection: close\r\n\r\n":
        connection.sendall(bytes([byte]))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    for byte in b'b\r\n{"content":\r\n5\r\n"AB"}\r\n0\r\n\r\n':
        connection.sendall(bytes([byte]))
    assert read_all(connection).endswith(b'{"tokens":[65,66]}')


def test_an_old_client_gets_a_stream_without_chunks(scripted_server):
    request = post(CHAT, cued("@count@", stream=True)).replace(b"HTTP/1.1", b"HTTP/1.0")
    data = exchange(scripted_server, request)
    assert b"chunked" not in data and data.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01 hello\r\n\r\n", 400),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /tokenize HTTP/1.1\r\nContent-Length: 140000000\r\n\r\n", 413),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n8583B00\r\n", 413),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 40000 + b"\r\n\r\n", 431),
        (b"GET /health HTTP/1.1\r\n" + b"X: x\r\n" * 40000, 431),
    ],
    ids=["tls", "length", "large", "large chunk", "long header", "many headers"],
)
def test_bad_http_is_refused_at_once(scripted_server, request_bytes, status):
    assert statuses(exchange(scripted_server, request_bytes)) == [status]


def test_a_body_that_stops_short_is_named(scripted_server):
    connection = scripted_server.socket()
    connection.sendall(post("/tokenize", {"content": "text"})[:-3])
    connection.shutdown(socket.SHUT_WR)
    data = read_all(connection)
    assert statuses(data) == [400] and b"cut off" in data


def test_unknown_routes_and_methods(scripted_server):
    assert "/v2/chat" in scripted_server.refusal("/v2/chat", {}, 404)
    assert scripted_server.send(CHAT).headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Authorization": "Bearer undefined"}, 200),
    ],
)
def test_web_pages_cannot_drive_it(scripted_server, headers, status):
    answer = scripted_server.send("/tokenize", {"content": "x"}, headers)
    assert answer.status == status
    assert "Access-Control-Allow-Origin" not in answer.headers


def test_other_origins_and_names_by_opt_in(serve):
    site = {"Origin": "https://site.example"}
    with serve("--cors-origin", site["Origin"], "--allow-host", "llm.example") as server:
        asking = site | {"Access-Control-Request-Headers": "authorization"}
        preflight = server.send(CHAT, None, asking, "OPTIONS")
        assert preflight.status == 204
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        for answer in [preflight, server.send(CHAT, cued("@count@", stream=True), site)]:
            assert answer.headers["Access-Control-Allow-Origin"] == site["Origin"]
        assert server.send("/props", None, {"Origin": "https://other.example"}).status == 403
        assert server.send("/props", None, {"Host": "LLM.example:80"}).status == 200


def test_api_keys(serve):
    with serve("--api-key", "first, second") as server:
        for headers in [{"Authorization": "Bearer first"}, {"X-Api-Key": "second"}]:
            assert server.send("/props", None, headers).status == 200
        for key in ["", "firs", "first,second", "first2"]:
            headers = {"Authorization": f"Bearer {key}", "X-Api-Key": key}
            assert "API key" in server.refusal(CHAT, cued("@count@"), 401, headers=headers)
        assert server.send("/metrics").status == 401
        assert server.json("/health") == {"status": "ok"}


def test_health_says_loading_until_the_model_is_warm(serve, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    os.mkfifo(tmp_path / "prompt")
    with contextlib.ExitStack() as stack:
        server = serve("--port", port, "--warm-prompt", tmp_path / "prompt")
        stack.push(server)
        server.port = port
        # Opening a pipe waits for its reader, which then waits for its end.
        with (tmp_path / "prompt").open("w") as prompt:
            assert "loading" in server.refusal("/health", None, 503)
            prompt.write("Be brief")
        wait_until(lambda: server.send("/health").status == 200)


def test_the_log_holds_no_prompts(serve):
    with serve("-v") as server:
        assert "listening on http://127.0.0.1:" in server.log
        server.json(CHAT, cued("@count@", messages=[user("confidential")], store=False))
        server.refusal(CHAT, {"messages": [{"role": "confidential"}]})
        server.refusal(CHAT, b'{"messages": "confidential')
        wait_until(lambda: "store" in server.log)
        assert "confidential" not in server.log and "one two" not in server.log


def test_slow_and_idle_clients_are_dropped(serve):
    with serve("-to", 1) as server:
        connections = [server.socket() for _ in range(4)]
        for connection, data in zip(
            connections, [b"", HEALTH, HEALTH[:20], post(CHAT, cued("@count@"))[:-5]], strict=True
        ):
            connection.sendall(data)
        assert [statuses(read_all(c)) for c in connections] == [[], [200], [408], [408]]


def test_a_client_that_never_reads_is_dropped(serve):
    with serve("-to", 1) as server:
        connection = server.start("/completion", ENDLESS | {"n_probs": 100})
        wait_until(lambda: server.metric("requests_cancelled_total") == 1)
        connection.close()


def test_connections_are_limited(serve):
    with serve("--max-connections", 2) as server:
        held = [server.socket(), server.socket()]
        assert "--max-connections" in server.refusal("/health", None, 429)
        for connection in held:
            connection.close()
        wait_until(lambda: server.send("/health").status == 200)


def test_a_full_queue_refuses_and_leavers_free_their_places(serve):
    with serve("-np", 1, "--max-queue", 1, "--sse-ping-interval", 0.02) as server:
        running = server.start("/completion", {"prompt": "a"})
        wait_until(lambda: server.metric("requests_processing") == 1)
        queued = server.start("/completion", ENDLESS)
        stream = queued.getresponse()
        assert stream.read(6) == b":\n\n:\n\n"

        refused = server.send("/completion", ENDLESS)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")

        queued.close()
        wait_until(lambda: server.metric("requests_cancelled_total") == 1)
        assert server.metric("requests_processing") == 1
        running.close()
        assert server.json("/completion", {"prompt": "@count@"})["content"] == "one two"


def test_sigterm_lets_requests_in_progress_finish(serve):
    with serve("-np", 1) as server:
        idle = server.socket()
        running = server.start("/completion", {"prompt": "a"})
        wait_until(lambda: server.metric("requests_processing") == 1)
        queued = server.start("/completion", {"prompt": "@count@"})
        wait_until(lambda: server.metric("requests_deferred") == 1)

        server.process.terminate()
        assert read_all(idle) == b""
        running.close()
        response = queued.getresponse()
        assert response.headers["Connection"] == "close"
        assert json.load(response)["content"] == "one two"
        assert server.process.wait(PATIENCE) == 0


def test_a_second_signal_stops_at_once(serve):
    with serve() as server:
        running = server.start("/completion", {"prompt": "a"})
        wait_until(lambda: server.metric("requests_processing") == 1)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):
            running.getresponse()
        assert server.process.wait(PATIENCE) == 0


def test_llama_servers_name_flags_and_variables(kamerton, scripted, tmp_path):
    (tmp_path / "llama-server").symlink_to(kamerton.path)
    flags = ["-ngl", 99, "-c", 8192, "-fa", "-b", 1024, "-ub", 512, "--no-mmap", "--temp", 0.5]
    variables = {"MODEL": scripted, "CTX_SIZE": 99, "N_PARALLEL": 3, "ALIAS": "named", "UI": "0"}
    variables |= {"N_PREDICT": 2, "ENDPOINT_METRICS": "false", "MYSTERY": 1}
    env = {f"LLAMA_ARG_{name}": value for name, value in variables.items()}
    with Server(Program(tmp_path / "llama-server"), *flags, env=env) as server:
        props = server.json("/props")
        settings = props["default_generation_settings"]
        assert (settings["n_ctx"], settings["params"]["temperature"]) == (8192, 0.5)
        assert (props["total_slots"], props["model_alias"]) == (3, "named")
        assert server.json("/completion", {"prompt": "a"})["content"] == "aa"
        assert "--metrics" in server.refusal("/metrics", None, 404)
        assert server.send("/").status == 404
        assert "LLAMA_ARG_MYSTERY has no effect" in server.log


def test_bad_flags_are_named(kamerton, scripted, scripted_server):
    def complaint(*flags):
        return refusal(kamerton, "serve", "-m", scripted, "--port", 0, *flags, timeout=PATIENCE)

    assert "change --host or --port" in complaint("--port", scripted_server.port)
    assert "--api-key" in complaint("--api-key", "")
    assert "not an embedding model" in complaint("--embeddings")
    assert "JSON object" in complaint("--chat-template-kwargs", "[]")
    assert "absent.txt" in complaint("--warm-prompt", "absent.txt")
