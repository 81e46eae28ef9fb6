"""`label`: replace this process with a MONAI Label server on loopback."""

import json
import os
import socket
from pathlib import Path
from typing import NoReturn

from fedpipeline.errors import RunError, UsageError
from fedpipeline.labelling import environment

HOST = "127.0.0.1"


def launch(
    site: Path,
    *,
    model: Path | None,
    task: str | None,
    channels: list[str] | None,
    classes: list[str] | None,
    port: int,
) -> NoReturn:
    if not site.is_dir():
        raise UsageError(f"{site}: no such folder. Check the path.")
    python = environment.python()
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise RunError(f"Cannot listen on {HOST}:{port} ({error}). Choose another --port.") from error
    wanted = {"task": task, "channels": channels, "classes": classes}
    options = json.dumps(
        {"site": str(site.resolve()), "model": model and str(model.resolve()), "wanted": wanted, "port": port}
    )
    # Given several GPUs, MONAI Label trains only bundles that have a multi-GPU config, and else silently none.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.execv(python, [str(python), "-P", "-m", "fedpipeline.labelling.server", options])
