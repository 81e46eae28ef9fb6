"""Real processes of the `fedpipeline` command that start at once, because each is forked with MONAI imported."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Self

_context = multiprocessing.get_context("forkserver")
# Not NVFLARE: it numbers its streams from the time of its import, and a restarted party must not repeat them.
_context.set_forkserver_preload(["fedpipeline.runs.runner", "torch._dynamo"])


class Party:
    """A running command, whose output is added to `log`. Leaving its `with` block kills it."""

    def __init__(self, log: Path, *arguments: object, prepare: Callable[[], None] | None = None) -> None:
        self.log, self.arguments, self.prepare = log, arguments, prepare
        self.start()

    def start(self) -> None:
        self.log.touch()
        self.process = _context.Process(target=_run, args=(self.log, list(map(str, self.arguments)), self.prepare))
        self.process.start()

    @property
    def output(self) -> str:
        return self.log.read_text()

    def wait(self, seconds: float = 300) -> int:
        self.process.join(seconds)
        if self.process.exitcode is None:
            raise TimeoutError(f"{self.arguments} is still running:\n{self.output}")
        return self.process.exitcode

    def await_output(self, text: str, *, times: int = 1, seconds: float = 120) -> None:
        end = time.monotonic() + seconds
        while (alive := self.process.is_alive(), self.output.count(text))[1] < times:
            if not alive or time.monotonic() > end:
                raise TimeoutError(f"{self.arguments} never said {text!r}:\n{self.output}")
            time.sleep(0.05)

    def send(self, number: signal.Signals) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _run(log: Path, arguments: list[str], prepare: Callable[[], None] | None) -> None:
    from fedpipeline.cli.commands import main

    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["fedpipeline", *arguments]
    if prepare:
        prepare()
    main()
