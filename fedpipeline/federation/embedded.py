"""The embedded transport: every site is a thread of this process, and there is no server."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from fedpipeline.federation.messages import Reply, Request
from fedpipeline.federation.site import Site
from fedpipeline.machine import cores
from fedpipeline.storage import lack_of_room


class EmbeddedTransport:
    """Runs sites side by side on `threads` cores. Torch releases the interpreter while it computes."""

    def __init__(self, sites: Mapping[str, Site], *, threads: int) -> None:
        self.sites = sites
        self.threads_each = max(threads // len(sites), 1)
        # Three sites taking turns on two cores would leave one idle half the time, so the system
        # shares the cores out. That is only done where no core was asked to stay free.
        self.workers = 2 * threads - 1 if threads == cores() else threads

    def exchange(self, requests: Mapping[str, Request], *, deadline: float | None) -> dict[str, Reply | str]:
        threads = torch.get_num_threads()
        pool = ThreadPoolExecutor(self.workers, initializer=torch.set_num_threads, initargs=(self.threads_each,))
        try:
            futures = {name: pool.submit(self.sites[name].answer, request) for name, request in requests.items()}
            in_time = wait(futures.values(), deadline).done
        finally:  # after Ctrl-C too
            for site in self.sites.values():
                site.abort()
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)
        for site in self.sites.values():
            site.aborted.clear()
        return {name: _outcome(f) if f in in_time else "it missed the deadline" for name, f in futures.items()}


def _outcome(future: Future[Reply]) -> Reply | str:
    """The cause may name a path: an embedded site's machine is the server's own.

    So is its disk. A full one ends the run, since going on without the site would spoil the rounds that are stored.
    """
    if (error := future.exception()) and lack_of_room(error):
        raise error
    return f"it failed with {type(error).__name__}: {error}" if error else future.result()
