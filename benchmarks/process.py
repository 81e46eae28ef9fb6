"""What a whole process costs."""

import os
import subprocess
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from tempfile import TemporaryFile


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    printed: str = ""


def measure(*command: object, statuses: Collection[int] = (0,), variables: Mapping[str, str] | None = None) -> Cost:
    """Run a command to its end. Call this from a small process: a child's peak starts at its parent's size."""
    with TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, env={**os.environ, **(variables or {})})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        printed = output.read()
    if (code := os.waitstatus_to_exitcode(status)) not in statuses:
        raise subprocess.CalledProcessError(code, process.args, printed)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, printed)
