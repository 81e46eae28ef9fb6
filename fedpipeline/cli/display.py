"""Progress on stderr, and tables on stdout. Users' names are never read as markup."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from fedpipeline.federation.progress import Progress
from fedpipeline.reporting.learned import unlearned_notice
from fedpipeline.reporting.summary import MOST_COLUMNS, closing_table, task_of_run
from fedpipeline.tasks import task_named

if TYPE_CHECKING:
    from fedpipeline.datasets.inspection import Check
    from fedpipeline.evaluation import Evaluation

METRICS = {
    "dice": ("Dice", ".3f"),
    "sensitivity": ("sensitivity", ".3f"),
    "specificity": ("specificity", ".4f"),
    "precision": ("precision", ".3f"),
    "mae": ("MAE", ".5f"),
    "hd95_mm": ("HD95 mm", ".1f"),
    "volume_error_ml": ("volume error mL", "+.1f"),
}


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class ProgressDisplay(Progress):
    """A bar for each stage on a terminal; elsewhere, a line for each round."""

    def __init__(self, display: bars.Progress) -> None:
        self.display = display
        self.shares: dict[str, float] = {}

    def note(self, text: str) -> None:
        self.display.console.print(text)

    def start(self, stage: str, *, sites: int, done: int, rounds: int) -> None:
        self.stage, self.sites, self.done, self.rounds = stage, sites, done, rounds
        self.resumed_at, self.started = done, time.monotonic()
        self.task = self.display.add_task(stage, total=rounds, completed=done, status="")
        if done:
            self.note(f"Resuming {stage} training after {done} of {rounds} rounds.")

    def step(self, site: str, share: float) -> None:
        self.shares[site] = share
        self.display.update(self.task, completed=self.done + sum(list(self.shares.values())) / self.sites)

    def round(self, done: int, loss: float) -> None:
        self.done, self.shares = done, {}
        status = f"round {done}/{self.rounds}, loss {loss:.4f}"
        self.display.update(self.task, completed=done, status=status)
        if self.display.disable:
            left = (time.monotonic() - self.started) / (done - self.resumed_at) * (self.rounds - done)
            self.note(f"{self.stage}: {status}, {timedelta(seconds=int(left))} left")


@contextmanager
def progress_display() -> Iterator[Progress]:
    console = _console(stderr=True)
    columns = ("{task.description:9}", bars.BarColumn(), "{task.fields[status]}", bars.TimeRemainingColumn(), "left")
    with bars.Progress(
        *columns, console=console, disable=not console.is_terminal, refresh_per_second=2, speed_estimate_period=180
    ) as display:
        yield ProgressDisplay(display)


def show_run(metrics: Mapping[str, Any], path: Path) -> None:
    _show_table(*closing_table(metrics))
    print(
        f"The run is in {path}."
        + (" Pass it to `fedpipeline segment` as --model." if (path / "bundles").is_dir() else "")
    )
    for site, place in metrics.get("adapted_models", {}).items():
        print(f"For scans from {site}, pass {path / place}.")
    if metrics["unlearned"]:
        print(unlearned_notice(metrics["unlearned"], task_of_run(metrics)))


def show_rehearsal(messages: Sequence[Mapping[str, Any]]) -> None:
    occasions = ("on joining", "while waiting", "after each round", "after each validation")
    for occasion, message in zip(occasions, messages, strict=True):
        print(f"This would be sent {occasion}:", json.dumps(message, indent=2), "", sep="\n")
    print("If the site fails, it sends only that it failed. Nothing was sent now.")


def show_evaluation(evaluation: Evaluation) -> None:
    cases = list(evaluation.cases.items())
    if len(cases) > 1:
        cases.append(("mean", evaluation.mean))
    sections = [
        [
            [case, name, *(format(scores[key], style) for key, (_, style) in METRICS.items())]
            for name, scores in classes.items()
        ]
        for case, classes in cases
    ]
    _show_table("Masks against the truth", ["case", "class", *(name for name, _ in METRICS.values())], sections)


def show_check(check: Check) -> None:
    sites = list(dict.fromkeys(case.site for case in check.cases))
    task = task_named(check.task, classes=check.classes, all_csf=any(case.all_csf for case in check.cases) or None)
    drawn = list(dict.fromkeys([*check.classes, *(key for case in check.cases for key in case.volumes_ml)]))
    in_columns = drawn if len(drawn) <= MOST_COLUMNS else []
    header = ["case", "use", "voxels", "mm", "axes", "skull", "brain mL", "label values"]
    sections = [
        [
            [
                f"{site}: {case.name}" if len(sites) > 1 else case.name,
                case.use,
                "×".join(map(str, case.shape)),
                "×".join(f"{mm:.2g}" for mm in case.spacing_mm),
                case.axes,
                *([("no", "yes")[case.skull], f"{case.brain_ml:.0f}"] if case.brain_ml is not None else ["", ""]),
                " ".join(map(str, case.label_values[:8])) + (" …" if len(case.label_values) > 8 else ""),
                *(f"{case.volumes_ml[key]:.1f}" if key in case.volumes_ml else "" for key in in_columns),
                "problem" if case.problems else "ok",
            ]
            for case in check.cases
            if case.site == site
        ]
        for site in sites
    ]
    if sections:
        heading = f"{len(check.cases)} cases for {check.task}, with {', '.join(check.channels)}"
        _show_table(heading, [*header, *(f"{task.title(key)} mL" for key in in_columns), ""], sections)
    if sections and not in_columns:
        rows = [[task.title(key), *(_volumes_at(site, key, check) for site in sites)] for key in drawn]
        _show_table("The least and the greatest volume of each class, in mL", ["class", *sites], [rows])
    lines = [*(f"Note: {note}" for note in check.notes), *(f"Problem: {problem}" for problem in check.problems)]
    print(*lines if check.problems else [*lines, "No problems."], sep="\n")


def _volumes_at(site: str, key: str, check: Check) -> str:
    volumes = [case.volumes_ml[key] for case in check.cases if case.site == site and key in case.volumes_ml]
    return f"{min(volumes):.2f} to {max(volumes):.2f}" if volumes else "not drawn"


def _show_table(heading: str, header: Sequence[str], sections: Sequence[Sequence[Sequence[str]]]) -> None:
    table = Table(*header, title=heading, box=box.HORIZONTALS, pad_edge=False)
    for rows in sections:
        for row in rows:
            table.add_row(*row)
        table.add_section()
    console = _console()
    console.width = 1000  # a narrow window may wrap a line, but must not cut a name or a figure
    console.print(table)
