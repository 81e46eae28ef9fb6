"""The NVFLARE transport, as the server sees it: orders wait here until their sites ask for them."""

import time
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from threading import Condition
from typing import Any

from fedpipeline.federation.messages import Models, Reply, Request
from fedpipeline.remote.kits import identity_of
from fedpipeline.remote.wire import (
    Answer,
    FromSite,
    Header,
    Hello,
    MalformedError,
    Order,
    Poll,
    Signal,
    Welcome,
    decode,
    encode,
)

POLL_SECONDS = 20.0  # the longest that a poll is held
REMINDER_SECONDS = 60.0
FAILURES = {"error": "it failed; its own output says why", "unusable update": "it withheld an unusable update"}


@dataclass
class Mailbox:
    hello: Hello | None = None
    awaits_welcome: bool = False
    order: Order | None = None
    models: Models = field(default_factory=dict)
    outcome: Reply | str | None = None


def refusal(reason: str) -> Signal:
    return Signal(kind="refused", reason=reason[:2000])


class NetworkTransport:
    """A site that was restarted says hello again, and is given the order that it had.

    A hello is answered once `greet_with` has given a welcome, or a refusal.
    """

    def __init__(self, sites: Collection[str], terms: Mapping[str, Any], note: Callable[[str], None]) -> None:
        self.names = {identity_of(name): name for name in sites}
        self.boxes = {name: Mailbox() for name in sites}
        self.terms, self.note = terms, note
        self.greeting: Welcome | Signal | None = None
        self.changed, self.closed = Condition(), False
        self.on_reply: Callable[[str], None] | None = None

    def greet_with(self, greeting: Welcome | Signal) -> None:
        """Answer every hello with this from now on. A refusal also answers the sites that have joined."""
        with self.changed:
            self.greeting = greeting
            self.changed.notify_all()

    def gather(self, deadline: float | None) -> None:
        """Wait until every site has joined, or for `deadline` seconds."""
        self._wait(lambda: [name for name, box in self.boxes.items() if not box.hello], deadline)

    @property
    def joined(self) -> dict[str, Hello]:
        return {name: box.hello for name, box in self.boxes.items() if box.hello}

    def exchange(self, requests: Mapping[str, Request], *, deadline: float | None) -> dict[str, Reply | str]:
        fields = {site: {k: v for k, v in vars(request).items() if k != "models"} for site, request in requests.items()}
        return self.order({site: (fields[site], requests[site].models) for site in requests}, deadline=deadline)

    def order(
        self,
        orders: Mapping[str, tuple[Mapping[str, Any], Models]],
        *,
        deadline: float | None,
        on_reply: Callable[[str], None] | None = None,
    ) -> dict[str, Reply | str]:
        """Give each site the fields of an `Order` and its models, and return what came of each.

        `on_reply` is told of a site before that site learns that its reply has arrived.
        """
        boxes = {site: self.boxes[site] for site in orders}
        with self.changed:
            self.on_reply = on_reply
            for site, (fields, models) in orders.items():
                boxes[site].order, boxes[site].models = Order(id=uuid.uuid4().hex, **fields), models
            self.changed.notify_all()
        self._wait(lambda: [site for site, box in boxes.items() if box.outcome is None], deadline)
        with self.changed:
            outcomes = {site: box.outcome or "it missed the deadline" for site, box in boxes.items()}
            for box in boxes.values():
                box.order, box.models, box.outcome = None, {}, None
            self.changed.notify_all()
        return outcomes

    def close(self) -> None:
        """Let go of the polls that are held."""
        with self.changed:
            self.closed = True
            self.changed.notify_all()

    def handle(self, identity: str, payload: bytes) -> bytes:
        """Answer one message from the site that has this certified identity."""
        if (site := self.names.get(identity)) is None:
            return encode(refusal("this site is not in the server's kit"))
        box = self.boxes[site]
        try:
            message, models = decode(payload, FromSite)
        except MalformedError:
            self._settle(site, box.order.id if box.order else None, "its message was malformed")
            return encode(refusal(f"it cannot read this site. It runs {self.terms['version']}"))
        if isinstance(message, Hello):
            return encode(self._greet(site, message))
        if not box.hello:
            return encode(Signal(kind="who"))
        if isinstance(message, Poll):
            return encode(*self._next(box, message.holds))
        assert isinstance(message, Answer)
        reply = Reply(models=models, samples=message.samples, scores=message.scores, seconds=message.seconds)
        self._settle(site, message.order, FAILURES[message.failure] if message.failure else reply)
        return encode(Signal(kind="wait"))

    def _greet(self, site: str, hello: Hello) -> Header:
        if differences := [
            f"{key} is {hello.terms.get(key)} at the site, but {ours} at the server"
            for key, ours in self.terms.items()
            if hello.terms.get(key) != ours
        ]:
            self.note(f"{site} was refused: {'; '.join(differences)}.")
            return refusal("; ".join(differences))
        box = self.boxes[site]
        if not (repeated := box.awaits_welcome):
            self.note(f"{site} has joined again." if box.hello else f"{site} has joined.")
        with self.changed:
            box.hello = hello
            self.changed.notify_all()
            # The first hello is answered at once, so that the site can say what it waits for.
            self.changed.wait_for(lambda: self.greeting or self.closed, POLL_SECONDS if repeated else 0)
            box.awaits_welcome = self.greeting is None
            return self.greeting or Signal(kind="wait")

    def _next(self, box: Mailbox, holds: str) -> tuple[Header, Models]:
        def due() -> str:
            return box.order.id if box.order and box.outcome is None else ""

        with self.changed:
            self.changed.wait_for(lambda: due() != holds or self.closed, POLL_SECONDS)
            if isinstance(self.greeting, Signal):
                return self.greeting, {}
            if due() == holds:
                return Signal(kind="wait"), {}
            return (box.order, box.models) if box.order and due() else (Signal(kind="rest"), {})

    def _settle(self, site: str, order: str | None, outcome: Reply | str) -> None:
        """An answer to any but the present order is late, and is dropped."""
        box = self.boxes[site]
        with self.changed:
            if box.order and box.order.id == order and box.outcome is None:
                if self.on_reply and isinstance(outcome, Reply):
                    self.on_reply(site)
                box.outcome = outcome
                self.changed.notify_all()

    def _wait(self, missing: Callable[[], list[str]], deadline: float | None) -> None:
        end = time.monotonic() + (float("inf") if deadline is None else deadline)
        with self.changed:
            while not self.changed.wait_for(lambda: not missing(), min(REMINDER_SECONDS, end - time.monotonic())):
                if time.monotonic() >= end:
                    return
                self.note(f"Waiting for {', '.join(missing())}.")
