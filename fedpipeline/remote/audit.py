"""The site's record of all that it sends."""

import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from typing import Any

from fedpipeline.federation.messages import Models
from fedpipeline.remote.wire import Header


def describe(header: Header, models: Models, payload: bytes) -> dict[str, Any]:
    """A message in full, but for its tensors' values."""
    sizes = {
        name: {"tensors": len(each), "bytes": sum(t.nbytes for t in each.values())} for name, each in models.items()
    }
    digest = {"bytes": len(payload), "sha256": hashlib.sha256(payload).hexdigest()}
    return header.model_dump(mode="json", exclude_none=True) | ({"weights": sizes} if sizes else {}) | digest


class AuditLog:
    """A line of JSON for each message. It is written first, so that nothing leaves unrecorded."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Lock()

    def record(self, header: Header, models: Models, payload: bytes) -> None:
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), **describe(header, models, payload)}
        with self.lock, self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
