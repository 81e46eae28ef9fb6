"""`serve`: run a federation whose sites are elsewhere."""

import hashlib
import time
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fedpipeline.datasets.planning import plan
from fedpipeline.datasets.summaries import class_notes, class_problems, csf_problems
from fedpipeline.errors import InputError
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.strategies.averaging import FedAvg, State
from fedpipeline.remote.cells import listening
from fedpipeline.remote.folders import ServerFolder
from fedpipeline.remote.kits import ENCRYPTION_KEYS, FIRST_WEIGHTS, Kit, terms_of
from fedpipeline.remote.remote_sites import RemoteSites
from fedpipeline.remote.transport import NetworkTransport, refusal
from fedpipeline.remote.wire import Welcome
from fedpipeline.runs.course import run_course
from fedpipeline.runs.federation_spec import plan_notes
from fedpipeline.runs.quiet import quiet_libraries
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.record import RunRecord
from fedpipeline.runs.run_folder import folder_for
from fedpipeline.runs.runner import Run
from fedpipeline.runs.settings import Role, Settings
from fedpipeline.storage import AnyPath
from fedpipeline.training.weights import read_tensors

RETURN_SECONDS = 30.0  # the least that a resumed run waits for its sites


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
    authority = hashlib.sha256(own.credentials.root.read_bytes()).hexdigest()[:16]
    kind = partial(ServerFolder, authority=authority)
    folder, settings = folder_for(kind, out, own.settings.task, lambda _: own.settings, overwrite)
    _record_of(own, settings, folder, progress)  # it refuses a kit that cannot be run before any site waits
    with folder.claimed(settings, overwrite=overwrite), quiet_libraries():
        folder.identifier()  # from here on, the folder is this federation's
        transport = NetworkTransport(settings.sites, terms_of(settings), progress.note)
        if not settings.unplanned:
            transport.greet_with(_welcome(settings, folder))
        address = listen or _default_address(own.card.host)
        with listening(own, address, transport.handle):
            progress.note(f"Listening on {address}:{own.card.port} for {', '.join(settings.sites)}.")
            try:
                return Run(folder.path, _run(own, settings, folder, transport, progress))
            finally:
                transport.close()
                time.sleep(0.3)  # for the last answers to leave


def _default_address(host: str) -> str:
    try:
        return host if ip_address(host).is_loopback else "0.0.0.0"
    except ValueError:
        return "127.0.0.1" if host.lower().rpartition(".")[2] == "localhost" else "0.0.0.0"


def _run(
    kit: Kit, settings: Settings, folder: ServerFolder, transport: NetworkTransport, progress: Progress
) -> dict[str, Any]:
    """Plan the run unless it has begun, follow its course, and hand out the result. Returns the metrics."""
    stored, earlier = folder.load("federated"), folder.metrics()
    if not stored:
        settings = _planned(kit, settings, folder, transport, progress)
    sites = RemoteSites(record := _record_of(kit, settings, folder, progress), transport)
    if stored and earlier.get("finished"):
        record.metrics, state = record.metrics | earlier, stored[0]
    else:
        record.metrics["sites"] = {
            name: each for name, each in earlier.get("sites", {}).items() if name in settings.sites
        }
        transport.gather(settings.deadline and max(settings.deadline, RETURN_SECONDS))
        state = run_course(record, sites)
    sites.hand_out(state, folder)
    return record.metrics


def _planned(
    kit: Kit, settings: Settings, folder: ServerFolder, transport: NetworkTransport, progress: Progress
) -> Settings:
    """Wait for every site, check that their labels can teach every class, and plan the run from their summaries."""
    transport.gather(None)
    task, summaries = settings.model_task(), {name: hello.summary for name, hello in transport.joined.items()}
    fine_tunes = (kit.folder / FIRST_WEIGHTS).exists()  # and so knows every class already
    if problems := [*(() if fine_tunes else class_problems(summaries, task)), *csf_problems(summaries, task)]:
        transport.greet_with(refusal(" ".join(problems).removesuffix(".")))
        transport.close()
        time.sleep(1)  # for the last site to ask again, and hear why
        raise InputError("\n".join(problems))
    settings = settings.with_plan(plan(summaries, task))
    for note in (*class_notes(summaries, task), *plan_notes(settings)):
        progress.note(note)
    folder.write_settings(settings)
    transport.greet_with(_welcome(settings, folder))
    return settings


def _welcome(settings: Settings, folder: ServerFolder) -> Welcome:
    return Welcome(run=folder.identifier(), settings=settings.those(Role.SITES))


def _record_of(kit: Kit, settings: Settings, folder: ServerFolder, progress: Progress) -> RunRecord:
    """The run's record, with the kit's first weights and, under secure aggregation, its keys."""
    record = RunRecord(Recipe(settings, separate_starts=kit.card.separate_starts), folder, progress)
    if (kit.folder / FIRST_WEIGHTS).exists():
        record.start = State(**read_tensors(kit.folder / FIRST_WEIGHTS))
        record.metrics["unlearned"] = kit.card.unlearned
    if settings.secure_aggregation:
        from fedpipeline.remote.encryption import EncryptedAverage, read_keys

        assert isinstance(record.strategy, FedAvg)
        keys = read_keys(kit.folder / ENCRYPTION_KEYS)
        record.strategy = EncryptedAverage(**vars(record.strategy), keys=keys, like=record.start.models)
    return record
