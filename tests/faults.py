"""Faults that a process is given before its command starts."""

import errno
from dataclasses import replace

from fedpipeline.federation import site
from fedpipeline.remote import kits
from fedpipeline.runs.settings import Settings

MARKER = "Zyzzyva"


def misbehave():
    """Crash in round 0; send NaN, a wrong shape and an absurd count; meet a full disk; be slow; then behave."""
    answer, write = site.Site.answer, site.write_tensors

    def write_or_fail(path, content):
        if path.stem == "4":
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        write(path, content)

    def faulty(self, request):
        if request.action == "train" and request.round == 0:
            raise ValueError(f"cannot go on with {self.cohort.train[0]}")
        if request.action == "train" and request.round == 5:
            self.aborted.wait()
        reply = answer(self, request)
        weights = next(iter(reply.models.values()), {})
        first = next(iter(weights), None)
        if first and request.round in (1, 2):
            weights[first] = weights[first] * float("nan") if request.round == 1 else weights[first][1:]
        return replace(reply, samples=dict.fromkeys(reply.samples, 10**9)) if request.round == 3 else reply

    site.Site.answer, site.write_tensors = faulty, write_or_fail


def other_version():
    kits.__version__ = "0.0.1"


def overreach():
    """A server that tries to choose what only a site may."""
    those = Settings.those
    Settings.those = lambda self, role: those(self, role) | {"secure_aggregation": False}
