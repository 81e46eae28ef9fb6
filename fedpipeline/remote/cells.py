"""Connections on NVFLARE's CellNet, under mutual TLS. Sites call the server, and never listen.

NVFLARE's job system is not started, so there is nothing by which a server could send a site code or commands.
"""

import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from threading import Event
from typing import Any

from nvflare.apis.signal import Signal
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import Encoding, MessageHeaderKey, MessagePropKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.endpoint import Endpoint, EndpointState
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.stats_pool import StatsPoolManager
from nvflare.fuel.f3.streaming.byte_receiver import RxTask
from nvflare.fuel.f3.streaming.stream_const import StreamHeaderKey
from nvflare.fuel.f3.streaming.stream_types import StreamError

from fedpipeline.errors import InputError, RunError
from fedpipeline.remote.kits import SERVER, Kit

CHANNEL, TOPIC = "fedpipeline", "message"
SCHEME = "satcp"  # TLS on asyncio: the threaded driver lets one silent connection hold up all others
PATIENCE = 60.0  # seconds without progress after which a message counts as lost
HOST_MISMATCH, EXPIRED = (62, 64), 10  # OpenSSL's codes


@contextmanager
def listening(kit: Kit, address: str, handle: Callable[[str, bytes], bytes]) -> Iterator[None]:
    """Answer each message with `handle` of its sender's certified identity and its bytes."""
    try:
        socket.create_server((address, kit.card.port)).close()  # NVFLARE would retry in silence
    except OSError as error:
        raise RunError(f"Cannot listen on {address}:{kit.card.port}: {error.strerror}.") from error

    def answer(request: Message) -> Message:
        return make_reply(ReturnCode.OK, body=handle(request.get_header(MessageHeaderKey.ORIGIN), request.payload))

    with _cell(kit, address) as cell:
        cell.register_request_cb(channel=CHANNEL, topic=TOPIC, cb=answer)
        cell.core_cell.start()
        yield


class Line:
    """A site's line to the server. It comes back by itself when the server does."""

    def __init__(self, cell: Any) -> None:
        self.cell, self.up, self.cut = cell, Event(), Signal()
        cell.core_cell.communicator.register_monitor(self)

    def call(self, payload: bytes) -> bytes | None:
        """The server's answer, or None if the line broke."""
        reply = self.cell.send_request(
            channel=CHANNEL,
            topic=TOPIC,
            target=SERVER,
            request=Message({}, payload),
            timeout=PATIENCE,
            abort_signal=self.cut,
        )
        return bytes(reply.payload) if reply.get_header(MessageHeaderKey.RETURN_CODE) == ReturnCode.OK else None

    def state_change(self, endpoint: Endpoint) -> None:
        """NVFLARE calls this. Its simpler callbacks miss a server that says goodbye."""
        if endpoint.state == EndpointState.READY:
            self.cut = Signal()
            self.up.set()
        else:
            self.up.clear()
            self.cut.trigger(True)


@contextmanager
def dialling(kit: Kit) -> Iterator[Line]:
    with _cell(kit, kit.card.host) as cell:
        line = Line(cell)
        cell.core_cell.start()
        try:
            yield line
        finally:
            line.cut.trigger(True)


def await_server(kit: Kit, on_wait: Callable[[str], None]) -> None:
    """Return when the server is up and is the one that the kit names. NVFLARE itself would not say why it is not."""
    own, (host, port) = kit.credentials, (kit.card.host, kit.card.port)
    context = ssl.create_default_context(cafile=own.root)
    context.load_cert_chain(own.certificate, own.key)
    told = False
    while True:
        own.require_valid()
        try:
            with closing(socket.create_connection((host, port), 10)) as plain:
                context.wrap_socket(plain, server_hostname=host).close()
            return
        except ssl.SSLCertVerificationError as error:
            cause = "belongs to another federation than this kit"
            if error.verify_code in (*HOST_MISMATCH, EXPIRED):
                cause = "has an expired certificate" if error.verify_code == EXPIRED else "has another host name"
            raise InputError(f"The server at {host}:{port} {cause} ({error.verify_message}). Get a new kit.") from error
        except OSError as error:
            if isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME:
                raise InputError(f"The kit's host name, {host}, is unknown. Check it, and this network.") from error
            if not told:
                on_wait(f"Waiting for the server at {host}:{port} ({error.strerror or error}).")
            told = True
            time.sleep(0.5)


@contextmanager
def _cell(kit: Kit, host: str) -> Iterator[Any]:
    own = kit.credentials
    files = {"ca_cert": own.root, f"{own.role}_cert": own.certificate, f"{own.role}_key": own.key}
    credentials = {key: str(path) for key, path in files.items()} | {"connection_security": "mtls"}
    cell = Cell(own.identity, f"{SCHEME}://{host}:{kit.card.port}", True, credentials)

    def screen(message: Message) -> Message | None:
        """Refuse what is relayed, claims another sender than its certificate, or is anything but plain bytes."""
        origin, destination = (message.get_header(k) for k in (MessageHeaderKey.ORIGIN, MessageHeaderKey.DESTINATION))
        encodings = {message.get_header(each.PAYLOAD_ENCODING) for each in (MessageHeaderKey, StreamHeaderKey)}
        direct = origin == message.get_prop(MessagePropKey.COMMON_NAME) and destination == own.identity
        return None if direct and Encoding.FOBS not in encodings else make_reply(ReturnCode.INVALID_REQUEST)

    cell.core_cell.add_incoming_filter("*", "*", screen)
    try:
        yield cell
    finally:
        cell.core_cell.stop()
        # The rest of a message whose sender was killed never comes, and its reader would delay the exit by minutes.
        with RxTask.map_lock:
            incoming = [task for task in RxTask.rx_task_map.values() if task.cell is cell.core_cell]
        for task in incoming:
            if not task.completed:
                task.stop(StreamError("the connection is closed"), notify=False)
        # NVFLARE keeps these for the life of the process, and would refuse a second run in it.
        CoreCell.ALL_CELLS.pop(own.identity)
        for name in [name for name in StatsPoolManager.pools if name.endswith(f"@{own.identity}")]:
            StatsPoolManager.delete_pool(name)
