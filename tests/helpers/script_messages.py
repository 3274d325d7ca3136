"""Lets a test hear from a script that the doctor runs, which can leave no file behind."""

import socket
from contextlib import suppress


class Inbox:
    def __enter__(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.settimeout(0.05)
        return self

    def __exit__(self, *_):
        self._socket.close()

    def sending(self, expression):
        """Return a line of Python that sends the checksum of the expression's `repr` here."""
        return (
            "import socket, zlib; socket.socket(type=socket.SOCK_DGRAM).sendto("
            f"b'%d' % zlib.crc32(repr({expression}).encode()), {self._socket.getsockname()})"
        )

    def messages(self):
        messages = []
        with suppress(TimeoutError):
            while True:
                messages.append(self._socket.recv(100))
        return messages
