"""A running llama-server, as an oracle."""

import socket
import subprocess
import tempfile

from server_support import Server, wait_until


class LlamaServer(Server):
    def __init__(self, program, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._status = 0
        flags = ["--host", "127.0.0.1", "--port", self.port, "-t", 1, "-np", 1, *arguments]
        self.process = subprocess.Popen([program.path, *map(str, flags)], stderr=self._log)

    def __enter__(self):
        def ready():
            assert self.process.poll() is None, self.log
            try:
                return self.send("/health").status == 200
            except ConnectionError:
                return False

        wait_until(ready)
        return self
