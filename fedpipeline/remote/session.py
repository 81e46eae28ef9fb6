"""A site's conversation with the server, from its hello until it has the result."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event
from typing import Any

import torch

from fedpipeline.errors import InputError, RunError
from fedpipeline.federation.messages import Models
from fedpipeline.federation.progress import Progress
from fedpipeline.remote.audit import AuditLog
from fedpipeline.remote.cells import Line, await_server
from fedpipeline.remote.kits import Kit
from fedpipeline.remote.member import Member
from fedpipeline.remote.wire import FromServer, Header, Hello, MalformedError, Order, Poll, Welcome, decode, encode

LAST_WORD_SECONDS = 5.0  # the server may be gone once it has heard that the site has the result


class Session:
    """Polls on the calling thread and works on another, so that a new order can cut a late one short.

    `admit` makes the site's `Member` for the run that a welcome describes.
    """

    def __init__(
        self,
        kit: Kit,
        line: Line,
        hello: Hello,
        admit: Callable[[Welcome], Member],
        *,
        audit: AuditLog,
        threads: int,
        progress: Progress,
    ) -> None:
        self.kit, self.line, self.hello, self.admit = kit, line, hello, admit
        self.audit, self.progress = audit, progress
        self.worker = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))
        self.work: Future[Any] | None = None
        self.holds, self.dropped = "", Event()
        self.heard = False  # whether the server knows that the site has the result

    def run(self) -> Member:
        self.welcome = self._greet()
        self.member = self.admit(self.welcome)
        try:
            while True:
                message, models = self._ask(Poll(holds=self.holds))
                if message.kind == "who" and self._greet() != self.welcome:
                    raise RunError("The server has started another run. Repeat this command with another --out.")
                if message.kind == "wait":
                    time.sleep(0.1)  # a server that is closing answers at once
                if message.kind in ("order", "rest", "who"):
                    self._drop()
                if isinstance(message, Order) and message.action == "keep":
                    self._keep(message, models)
                    return self.member
                if isinstance(message, Order):
                    self.holds, self.work = message.id, self.worker.submit(self._carry_out, message, models)
        finally:  # after Ctrl-C too
            self.line.cut.trigger(True)
            self._drop()
            self.worker.shutdown()

    def _greet(self) -> Welcome:
        """Say hello until the server has a plan, for which it may need every site's summary."""
        told = False
        while (welcome := self._ask(self.hello)[0]).kind == "wait":
            if not told:
                self.progress.note("Waiting for the other sites, since the run is planned from all their summaries.")
            told = True
            time.sleep(0.1)
        if not isinstance(welcome, Welcome):
            raise RunError("The server did not answer this site's hello.")
        self.progress.note(f"Joined the federation at {self.kit.card.host}:{self.kit.card.port}.")
        return welcome

    def _carry_out(self, order: Order, models: Models) -> None:
        if outcome := self.member.carry_out(order, models):
            while not self.dropped.is_set() and not self._send(*outcome):
                self.dropped.wait(0.5)

    def _keep(self, order: Order, models: Models) -> None:
        self.work = self.worker.submit(self.member.carry_out, order, models)
        outcome = self.work.result()
        assert outcome
        end = time.monotonic() + LAST_WORD_SECONDS
        while not (heard := self._send(*outcome)) and time.monotonic() < end:
            time.sleep(0.5)
        if outcome[0].failure:
            raise RunError("This site could not store the result. Remove the cause, and repeat this command.")
        self.heard = bool(heard)

    def _drop(self) -> None:
        """Stop the work at hand, if there is any."""
        work, self.work, self.holds = self.work, None, ""
        if work:
            self.dropped.set()
            self.member.site.abort()
            wait([work])
            self.member.site.aborted.clear()
            self.dropped.clear()
            work.result()

    def _ask(self, header: Header) -> tuple[Any, Models]:
        """Try until the server answers."""
        while not (answer := self._send(header)):
            if self.line.up.wait(1):
                time.sleep(0.2)
            else:
                await_server(self.kit, self.progress.note)
                self.line.up.wait(12)  # NVFLARE redials every 10 s at the latest
        if self.work and self.work.done():
            self.work.result()  # what ended the worker ends the session
        return answer

    def _send(self, header: Header, models: Models | None = None) -> tuple[Any, Models] | None:
        if not self.line.up.is_set():
            return None
        self.audit.record(header, models or {}, payload := encode(header, models))
        if (answer := self.line.call(payload)) is None:
            return None
        try:
            message, models = decode(answer, FromServer)
        except MalformedError as error:
            raise RunError("The server sent something other than settings and tensors. This site has left.") from error
        if message.kind == "refused":
            raise InputError(f"The server refused this site: {''.join(filter(str.isprintable, message.reason))}.")
        return message, models
