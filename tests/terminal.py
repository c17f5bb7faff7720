"""Runs a command in a pseudo-terminal."""

import fcntl
import os
import select
import struct
import termios
import time
from contextlib import suppress

from harness import Child


class Terminal:
    def __init__(self, command, env=None, size=(120, 40)):
        self.master, slave = os.openpty()
        self.resize(*size)
        environment = {"TERM": "xterm-256color", "LANG": "C.UTF-8", **(env or {})}
        # Opening it by name makes it the session's controlling terminal.
        controlled = ["sh", "-c", 'exec "$@" <"$0"', os.ttyname(slave), *command]
        self.child = Child(controlled, environment, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.output, self._seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.child.stop()
        self.hang_up()

    def read(self, seconds):
        if select.select([self.master], [], [], max(0, seconds))[0]:
            with suppress(OSError):
                self.output += os.read(self.master, 1 << 16)
                return True
        return False

    def shows(self, words, seconds=60):
        deadline = time.monotonic() + seconds
        while (found := self.output.find(words.encode(), self._seen)) < 0:
            assert self.read(deadline - time.monotonic()), f"{words!r} is not in {self.output[-3000:]}"
        self._seen = found + len(words.encode())

    def type(self, keys):
        self._seen = len(self.output)
        os.write(self.master, keys.encode())

    def resize(self, width, height):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", height, width, 0, 0))

    def wait(self):
        while self.read(30):
            pass
        return self.child.popen.wait(30)

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
            self.master = None
