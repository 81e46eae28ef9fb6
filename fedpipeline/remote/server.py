"""`serve`: run a federation whose sites are elsewhere."""

import hashlib
import time
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fedpipeline.federation.messages import Reply
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.strategies.averaging import FedAvg, State
from fedpipeline.remote.cells import listening
from fedpipeline.remote.folders import ServerFolder
from fedpipeline.remote.kits import ENCRYPTION_KEYS, FIRST_WEIGHTS, Kit, terms_of
from fedpipeline.remote.member import SERVERS_CHOICE
from fedpipeline.remote.transport import NetworkTransport
from fedpipeline.remote.wire import Welcome
from fedpipeline.runs.course import Experiment
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.runner import Run, quiet_libraries
from fedpipeline.storage import AnyPath, run_paths
from fedpipeline.training.weights import read_tensors

RETURN_SECONDS = 30.0  # the least that a resumed run waits for its sites
COLLECTION_SECONDS = 120.0  # the least that a finished run waits for them to take the result


def serve(
    kit: AnyPath,
    *,
    out: AnyPath | None = None,
    listen: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Wait for the sites, run the rounds, hand each site the result, and return. Repeat the call to resume.

    Args:
        kit: the server's folder from `provision`.
        out: the run folder. The default is a new one under `runs/`.
        listen: the address to listen on. The default is loopback if the kit's host is, and otherwise every address.
        overwrite: replace the run that `out` holds.
        progress: told of each site and round. By default nothing is printed.
    """
    own, progress = Kit.read(Path(kit), server=True), progress or Progress()
    settings, recipe = own.settings, Recipe(own.settings, apart=own.card.apart)
    authority = hashlib.sha256(own.credentials.root.read_bytes()).hexdigest()[:16]
    folders = (ServerFolder(path, authority) for path in run_paths(out, settings.task))
    folder = next(each for each in folders if out or not each.obstacle(settings))
    folder.require_usable(settings, overwrite=overwrite)
    with folder.claimed(settings, overwrite=overwrite), quiet_libraries():
        chosen = settings.model_dump(mode="json", include=SERVERS_CHOICE, exclude_none=True)
        welcome = Welcome(run=folder.identifier(), settings=chosen)
        transport = NetworkTransport(settings.sites, terms_of(settings), welcome, progress.note)
        address = listen or _default_address(own.card.host)
        with listening(own, address, transport.handle):
            progress.note(f"Listening on {address}:{own.card.port} for {', '.join(settings.sites)}.")
            try:
                return Run(folder.path, _Served(own, recipe, folder, transport, progress).run())
            finally:
                transport.close()
                time.sleep(0.3)  # for the last answers to leave


def _default_address(host: str) -> str:
    try:
        return host if ip_address(host).is_loopback else "0.0.0.0"
    except ValueError:
        return "127.0.0.1" if host.lower().rpartition(".")[2] == "localhost" else "0.0.0.0"


class _Served(Experiment):
    folder: ServerFolder

    def __init__(
        self, kit: Kit, recipe: Recipe, folder: ServerFolder, transport: NetworkTransport, progress: Progress
    ) -> None:
        super().__init__(recipe, folder, progress)
        self.transport = transport
        if (kit.folder / FIRST_WEIGHTS).exists():
            self.start = State(**read_tensors(kit.folder / FIRST_WEIGHTS))
        if self.settings.secure_aggregation:
            from fedpipeline.remote.encryption import SealedAverage, read_keys

            assert isinstance(self.strategy, FedAvg)
            keys = read_keys(kit.folder / ENCRYPTION_KEYS)
            self.strategy = SealedAverage(**vars(self.strategy), keys=keys, like=self.start.models)

    def run(self) -> dict[str, Any]:
        deadline, stored = self.settings.deadline, self.folder.load("federated")
        if stored and self.folder.metrics().get("finished"):
            self.metrics, state = self.folder.metrics(), stored[0]
        else:
            earlier = self.folder.metrics().get("sites", {})
            self.metrics["sites"] = {name: earlier[name] for name in self.settings.sites if name in earlier}
            self.transport.gather(max(deadline, RETURN_SECONDS) if stored and deadline else None)
            self._count_subjects()
            state = self.federate(self.transport)
            self._count_subjects()
            if self.settings.secure_aggregation:
                self.progress.note("The model is sealed, so only the sites write bundles.")
            else:
                self.write_bundles(state)
            if rounds := self.settings.rounds_to_adapt:
                self.progress.note("Each site now adapts the model to its own scans.")
                self._at_each_site("adapt", "adapted", state, rounds)
            if self.settings.compare:
                self.progress.note("Each site now trains alone, for comparison.")
                self._at_each_site("alone", "alone", self.start, state.round)
            self.finish()
        self._hand_out(state)
        return self.metrics

    def _count_subjects(self) -> None:
        for name in self.settings.sites:
            entry = self.metrics["sites"].setdefault(name, {"train": 0, "validate": 0})
            if hello := self.transport.joined.get(name):
                entry.update(train=hello.train, validate=hello.validation)
                self.metrics["simulated"] |= hello.simulated

    def _at_each_site(self, action: str, arm: str, start: State, rounds: int) -> None:
        """Each site that is still there trains from `start` by itself. It sends back scores, and no weights."""
        fields = {"action": action, "round": rounds, "widths": start.widths}
        orders = {site: (fields, start.models) for site, each in self.metrics["sites"].items() if "federated" in each}
        deadline = self.settings.deadline and self.settings.deadline * (rounds + 1)
        for site, reply in self.transport.order(orders, deadline=deadline).items():
            if isinstance(reply, Reply):
                self.metrics["sites"][site][arm] = reply.scores
            else:
                self.progress.note(f"{site} has no score as {arm}: {reply}.")

    def _hand_out(self, state: State) -> None:
        """A site learns who took part and with how many subjects, but no other site's scores."""
        subjects = {name: each["train"] for name, each in self.metrics["sites"].items()}
        orders = {}
        for site in set(self.settings.sites) - set(self.folder.collected):
            history = [
                record | {"sites": {name: each if name == site else {} for name, each in record["sites"].items()}}
                for record in self.metrics["rounds"]
            ]
            final = self.strategy.request(state, site)
            fields = {"action": "keep", "round": state.round, "widths": final.widths, "subjects": subjects}
            orders[site] = fields | {"history": history, "adapt_rounds": self.settings.rounds_to_adapt}, final.models
        self.folder.collect(*self.metrics["sites"].keys() - self.settings.sites.keys())
        deadline = max(self.settings.deadline or 0, COLLECTION_SECONDS)
        self.transport.order(orders, deadline=deadline, on_reply=self.folder.collect)
        if missing := sorted(orders.keys() - set(self.folder.collected)):
            self.progress.note(f"{', '.join(missing)} did not take the result. Repeat this command to offer it again.")
