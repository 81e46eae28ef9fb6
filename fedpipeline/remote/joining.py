"""`join`: take part in a federation from a hospital's own computer."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedpipeline.datasets.cohort import Cohort
from fedpipeline.datasets.inspection import Inspection, inspect
from fedpipeline.datasets.planning import plan
from fedpipeline.errors import UsageError
from fedpipeline.federation.progress import Progress
from fedpipeline.machine import usable_threads
from fedpipeline.remote.audit import AuditLog, describe
from fedpipeline.remote.cells import await_server, dialling
from fedpipeline.remote.folders import SiteFolder
from fedpipeline.remote.kits import Kit
from fedpipeline.remote.member import Member, hello_of, with_servers_choice
from fedpipeline.remote.session import Session
from fedpipeline.remote.wire import Hello, Order, Poll, Welcome, encode
from fedpipeline.runs.federation_spec import FederationSpec, plan_notes
from fedpipeline.runs.quiet import quiet_libraries
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.run_folder import RunFolder, folder_for
from fedpipeline.runs.runner import Run
from fedpipeline.runs.settings import Settings
from fedpipeline.storage import AnyPath, write_text


def join(
    kit: AnyPath,
    *,
    data: AnyPath | None = None,
    out: AnyPath | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Check the site's data, wait for the server, train, and return with the final bundles. Repeat the call to resume.

    Args:
        kit: the site's folder from `provision`.
        data: the site's folder of cases. The default is the `path` in the kit.
        out: the site's own run folder. The default is a new one under `runs/`.
        threads: CPU cores to use. The default is all.
        overwrite: replace the run that `out` holds.
        progress: told of each step and round. By default nothing is printed.
    """
    progress, threads = progress or Progress(), usable_threads(threads)
    ready = _Ready.of(kit, data, progress, threads)
    folder, _ = folder_for(SiteFolder, out, ready.kit.folder.resolve().name, lambda _: ready.settings, overwrite)

    def admit(welcome: Welcome) -> Member:
        settings = with_servers_choice(ready.settings, welcome.settings)
        folder.bind(welcome.run, settings)
        for note in plan_notes(settings):
            progress.note(note)
        return Member(ready.kit, settings, ready.cohort, folder, threads=threads, progress=progress)

    await_server(ready.kit, progress.note)
    with folder.claimed(ready.settings, overwrite=overwrite), quiet_libraries(), dialling(ready.kit) as line:
        hello, audit = ready.hello, AuditLog(folder.path / "audit.jsonl")
        session = Session(ready.kit, line, hello, admit, audit=audit, threads=threads, progress=progress)
        write_text(folder.unheard, "")
        member = session.run()
        if session.heard:
            folder.unheard.unlink()
    return Run(folder.path, member.record.metrics)


def rehearse(kit: AnyPath, *, data: AnyPath | None = None, progress: Progress | None = None) -> list[dict[str, Any]]:
    """One message of each kind that `join` would send, as the audit log would list it. Nothing is sent.

    The messages are real: the site trains for one step, and validates. It plans as if it were the only site.
    """
    ready = _Ready.of(kit, data, progress or Progress())
    planned = ready.settings.with_plan(plan(ready.inspection.summaries, ready.settings.model_task()))
    brief = planned.model_copy(update={"steps": 1, "first_epochs": 1})
    messages: list[Any] = [(ready.hello, {}), (Poll(holds=""), {})]
    with TemporaryDirectory() as scratch, quiet_libraries():
        member = Member(ready.kit, brief, ready.cohort, RunFolder(Path(scratch)), threads=1, progress=Progress())
        for action in ("train", "evaluate"):
            messages.append(
                member.carry_out(Order(id=action, action=action, round=0, final=True), member.record.start.models)
            )
    return [describe(header, models, encode(header, models)) for header, models in messages]


@dataclass(frozen=True)
class _Ready:
    """A kit, and a site whose data have passed their check."""

    kit: Kit
    settings: Settings
    cohort: Cohort
    inspection: Inspection  # held, so that the subjects are read once

    @property
    def hello(self) -> Hello:
        [summary] = self.inspection.summaries.values()
        return hello_of(self.settings, self.cohort, summary)

    @classmethod
    def of(cls, kit: AnyPath, data: AnyPath | None, progress: Progress, threads: int | None = None) -> _Ready:
        own = Kit.read(Path(kit), server=False)
        [(name, site)] = own.settings.sites.items()
        if data is not None:
            site = site.model_copy(update={"path": Path(data).expanduser().resolve()})
        if site.path is None:
            raise UsageError("The kit names no folder of scans. Give it with --data.")
        spec = FederationSpec.of(own.settings.model_copy(update={"sites": {name: site}}))
        recipe = Recipe(spec.settings)
        recipe.own_models()  # it refuses weights that do not fit
        inspection = inspect(spec.cohorts, recipe.task, all_classes=False, threads=threads).require_sound()
        for note in inspection.check.notes:
            progress.note(note)
        return cls(own, spec.settings, spec.cohorts[name], inspection)
