"""A chunked upload of WAV, transcribed while it arrives."""

import http.client
import json
import select
import struct
from contextlib import contextmanager

import pytest
from audio_support import JFK, words
from server_support import Answer, Server, wait_until
from test_server_speech import FORM, TRANSCRIBE, form
from whisper_support import RATE, as_wav, read_samples

# As a recorder writes it, with no length.
HEADER = as_wav([])[:40] + struct.pack("<I", 0xFFFFFFFF)
CLOSING = b"\r\n--edge--\r\n"
OPENING = form(HEADER, stream="true", language="en").removesuffix(CLOSING)
BARE = (f"{TRANSCRIBE}?stream=true&language=en", {"Content-Type": "audio/wav"})


def silence(seconds):
    return bytes(2 * RATE * seconds)


class Upload:
    def __init__(self, connection):
        self.connection = connection

    def send(self, *chunks):
        """An empty one ends the body."""
        for chunk in chunks:
            self.connection.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def response(self):
        response = http.client.HTTPResponse(self.connection)
        response.begin()
        return response

    def answer(self):
        with self.response() as response:
            return Answer(response.status, response.headers, response.read())

    def refusal(self, status):
        answer = self.answer()
        assert answer.status == status, answer.body
        return answer.json()["error"]["message"]


@contextmanager
def uploading(server, path=TRANSCRIBE, headers=FORM):
    headers = headers | {"Host": "localhost", "Transfer-Encoding": "chunked"}
    lines = [f"POST {path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
    with server.socket() as connection:
        connection.sendall("\r\n".join(lines).encode())
        yield Upload(connection)


def keep_sending(upload, until):
    """Until that connection has an answer."""
    for _ in range(100):
        if select.select([until], [], [], 0.2)[0]:
            return
        upload.send(silence(3))
    pytest.fail("no answer came")


def serving(kamerton, model, *flags):
    return Server(kamerton, "-m", model, "--no-warmup", "--metrics", "-np", 1, *flags)


@pytest.fixture(scope="module")
def server(kamerton, whisper_tiny):
    with serving(kamerton, whisper_tiny, "--max-upload", 4) as running:
        yield running


@pytest.mark.parametrize(
    ("route", "start", "end"), [((), OPENING, [CLOSING]), (BARE, HEADER, [])], ids=["form", "bare"]
)
def test_text_comes_before_the_upload_ends(server, jfk, route, start, end):
    with uploading(server, *route) as upload:
        upload.send(start, as_wav(read_samples(jfk))[44:], silence(1))
        with upload.response() as response:
            events = (json.loads(line[5:]) for line in response if line.startswith(b"data:"))
            text = ""
            while words(text) != JFK:
                text += next(events)["delta"]
            upload.send(*end, b"")
            assert list(events) == [{"type": "transcript.text.done", "text": text}]


def test_other_chunked_uploads_are_heard_whole(server, jfk):
    """Their fields may follow the file, which may be in any format."""
    mp3 = form(jfk.with_suffix(".mp3").read_bytes(), stream="true")
    late = form(jfk.read_bytes()).removesuffix(b"--edge--\r\n") + form(stream="true")
    finished = form(jfk.read_bytes(), stream="true").removesuffix(b"--edge--\r\n")
    for body in [mp3, late, finished + form(model="x", language="en")]:
        with uploading(server) as upload:
            upload.send(body, b"")
            assert words(upload.answer().events()[-1]["text"]) == JFK


def test_a_body_may_be_the_recording_alone(server, jfk):
    path, headers = f"{TRANSCRIBE}?response_format=text&language=en", {"Content-Type": "audio/mpeg"}
    answer = server.send(path, jfk.with_suffix(".mp3").read_bytes(), headers)
    assert words(answer.body.decode()) == JFK
    assert "the body is empty" in server.refusal(path, b"", headers=headers)


def test_an_upload_waits_for_its_turn_and_a_client_may_leave(server):
    """The second outgrows what the server holds for it, and so has to pause."""
    cancelled = server.metric("recordings_cancelled_total")
    with uploading(server) as second:
        with uploading(server) as first:
            first.send(OPENING, silence(1))
            wait_until(lambda: server.metric("recordings_unfinished") == 1)
            second.send(OPENING, silence(36))
            wait_until(lambda: server.metric("recordings_unfinished") == 2)
        second.send(silence(60), CLOSING, b"")
        assert "silen" in second.answer().events()[-1]["warning"]
    assert server.metric("recordings_cancelled_total") == cancelled + 1


def test_an_upload_waits_only_so_long_for_its_turn(kamerton, whisper_tiny):
    with serving(kamerton, whisper_tiny, "-to", 1) as server, uploading(server) as first:
        first.send(OPENING, silence(3))
        wait_until(lambda: server.metric("recordings_unfinished") == 1)
        with uploading(server) as second:
            second.send(OPENING, silence(36))
            keep_sending(first, until=second.connection)
            assert "its turn" in second.refusal(503)


def test_a_request_waits_only_so_long_for_a_live_uploads_model(
    kamerton, whisper_tiny, tiny, tmp_path
):
    presets = tmp_path / "presets.ini"
    presets.write_text(f"[ears]\nmodel = {whisper_tiny}\n[chat]\nmodel = {tiny}\n")
    flags = ["--models-preset", presets, "--models-max", 1, "-to", 1]
    with Server(kamerton, *flags) as server, uploading(server, f"{TRANSCRIBE}?model=ears") as live:
        live.send(OPENING, silence(3))
        wait_until(lambda: "loading ears" in server.log)
        with uploading(server, "/tokenize", {}) as other:
            other.send(b'{"model": "chat", "content": "a"}', b"")
            keep_sending(live, until=other.connection)
            assert "ears is busy with a live upload" in other.refusal(503)


def test_a_live_upload_has_the_limits_and_the_checks_of_any(server):
    language = b"\r\n" + form(language="de")
    for chunks, status, complaint in [
        ([OPENING, silence(70), silence(70)], 413, "over 4.00 MiB"),
        ([OPENING, silence(9), language, b""], 400, "send every other field before it"),
        ([OPENING, silence(9), b""], 400, "cut off before its last boundary"),
        ([OPENING.replace(b"\r\n\r\nen", b"\r\n\r\nklingon")], 400, "klingon"),
        ([OPENING.replace(b"fmt ", b"junk"), silence(1)], 400, "`file`"),
    ]:
        with uploading(server) as upload:
            upload.send(*chunks)
            assert complaint in upload.refusal(status)


def test_a_live_upload_needs_the_key_and_must_keep_coming(kamerton, whisper_tiny):
    with serving(kamerton, whisper_tiny, "-to", 1, "--api-key", "key") as server:
        with uploading(server) as upload:
            upload.send(OPENING)
            assert upload.answer().status == 401
        for sound in [[], [silence(1)]]:
            with uploading(server, headers=FORM | {"Authorization": "Bearer key"}) as upload:
                upload.send(OPENING, *sound)
                assert "too long" in upload.refusal(408)
