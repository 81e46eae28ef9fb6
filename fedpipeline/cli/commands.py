"""The commands: thin calls of the Python interface. Status 0 is done, 1 a failure, 2 wrong usage."""

import io
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import fedpipeline
from fedpipeline.errors import InputError, RunError, UsageError
from fedpipeline.tasks import DEFAULT_TASK, task_names

if TYPE_CHECKING:
    from fedpipeline.inference.outputs import Segmentation

app = typer.Typer(
    help=fedpipeline.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Threads = Annotated[int | None, Option(help="CPU cores to use.", show_default="all")]
RunOut = Annotated[Path | None, Option(help="The run folder.", show_default="a new one under runs/")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that --out holds.")]
TaskToTrain = Annotated[
    str | None, Option(help=f"{task_names()}.", show_default=f"{DEFAULT_TASK.name}, or by --classes")
]
TaskOfModel = Annotated[str | None, Option(help=f"{task_names()}.", show_default="the model's")]
Channels = Annotated[str | None, Option(help="The sequences, as in t1,flair.", show_default="the task's")]
Classes = Annotated[str | None, Option(help="Names of 1, 2, ..., as in left_caudate,right_caudate.")]


def command(name: str, *examples: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A command whose help ends with `examples` of its arguments."""
    lines = "\n".join(f"  fedpipeline {name} {example}".rstrip() for example in examples)
    return app.command(name, epilog=f"\b\nExamples:\n{lines}")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fedpipeline {fedpipeline.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@command(
    "run-federation",
    "",
    "--site north=scans/north --site south=scans/south --compare",
    "--site north=scans/north --channels t1 --classes left_caudate,right_caudate",
    "federation.yaml --out runs/ours",
    "--site ours=scans --start-from shipped",
)
def run_federation(
    file: Annotated[Path | None, Argument(help="A federation file.")] = None,
    site: Annotated[list[str] | None, Option(metavar="NAME=DIR", help="A site and its folder. Repeat it.")] = None,
    task: TaskToTrain = None,
    channels: Channels = None,
    classes: Classes = None,
    preset: Annotated[str | None, Option(help="compact or paper.", show_default="compact")] = None,
    rounds: Annotated[int | None, Option(help="Rounds to run, at most.")] = None,
    patience: Annotated[int | None, Option(help="Stop after this many rounds in which the loss did not fall.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same weights.", show_default="0")] = None,
    start_from: Annotated[str | None, Option(metavar="RUN", help="Fine-tune a finished run, or `shipped`.")] = None,
    threads: Threads = None,
    compare: Annotated[bool, Option("--compare", help="Also train each site alone, and all data pooled.")] = False,
    out: RunOut = None,
    overwrite: Overwrite = False,
) -> None:
    """Train across sites, or resume an unfinished run. With no sites, run a demo on simulated scans."""
    from fedpipeline.cli.display import progress_display, show_run

    sites = _sites(site or [])
    with progress_display() as progress:
        run = fedpipeline.run_federation(
            file,
            sites=sites,
            task=task,
            channels=_names(channels),
            classes=_names(classes),
            preset=preset,
            rounds=rounds,
            patience=patience,
            seed=seed,
            start_from=start_from,
            compare=compare or None,
            threads=threads,
            out=out,
            overwrite=overwrite,
            progress=progress,
        )
    show_run(run.metrics, run.path)


@command(
    "segment",
    "t1.nii.gz --out mask.nii.gz",
    "DICOM_FOLDER --out masks --overlay",
    "scans --model runs/ours --out masks",
)
def segment(
    inputs: Annotated[list[Path], Argument(help="Image files, DICOM folders or zips, or folders of cases.")],
    out: Annotated[Path, Option(help="A folder for masks and volumes.csv or, for one case, the mask's file.")],
    model: Annotated[Path | None, Option(help="A run folder.", show_default="the shipped weights")] = None,
    task: TaskOfModel = None,
    series: Annotated[
        list[str] | None, Option(help="The DICOM series to take, by number or description, as in 5 or dwi=3,adc=7.")
    ] = None,
    overlay: Annotated[bool, Option("--overlay", help="Also write a PNG of each mask on its scan.")] = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write each class's probability map.")] = False,
    threads: Threads = None,
) -> None:
    """Label CSF (1), grey (2) and white matter (3) and 32 structures on a T1, T2 or FLAIR, or a --model's classes."""
    _import_nibabel_alone()
    results = fedpipeline.segment(
        inputs,
        out,
        model=model,
        task=task,
        series=",".join(series) if series else None,
        overlay=overlay,
        probabilities=probabilities,
        threads=threads,
        on_case=_show_case,
        on_unused=lambda unused: print(f"Note: {unused}", file=sys.stderr),
    )
    raise typer.Exit(any(result.problem for result in results))


@command("evaluate", "mask.nii.gz label.nii.gz", "masks scans --json")
def evaluate(
    predictions: Annotated[Path, Argument(help="A mask, or a folder of masks.")],
    truth: Annotated[
        Path, Argument(help="A label, a folder of labels with the same case names, or a federation file.")
    ],
    classes: Annotated[
        str | None, Option(help="Names of 1, 2, ..., as in penumbra,core.", show_default="the masks' own")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Score masks against the truth, per class and case."""
    from fedpipeline.cli.display import show_evaluation

    evaluation = fedpipeline.evaluate(predictions, truth, classes=_names(classes))
    if as_json:
        print(json.dumps(asdict(evaluation), indent=2))
    elif evaluation.cases:
        show_evaluation(evaluation)
    if evaluation.not_predicted:
        print(f"Not scored, for lack of a mask: {', '.join(evaluation.not_predicted)}.", file=sys.stderr)
    for name, problem in evaluation.failed.items():
        print(f"{name} failed: {problem}", file=sys.stderr)
    raise typer.Exit(bool(evaluation.failed))


@command("check", "scans/north", "scans/north --task stroke", "federation.yaml")
def check(
    path: Annotated[Path, Argument(metavar="DIR", help="A site's folder, or a federation file.")],
    task: TaskToTrain = None,
    channels: Channels = None,
    classes: Classes = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List a site's cases, grids, label values and volumes, and every problem with its fix."""
    from fedpipeline.cli.display import show_check

    result = fedpipeline.check(path, task=task, channels=_names(channels), classes=_names(classes))
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        show_check(result)
    raise typer.Exit(bool(result.problems))


@command("provision", "federation.yaml --host fl.example.org --out kits")
def provision(
    file: Annotated[Path, Argument(help="A federation file.")],
    host: Annotated[str, Option(help="The name or IPv4 address under which the sites reach the server.")],
    out: Annotated[Path, Option(help="A folder for the kits. Use it again to add a site.")],
    port: Annotated[int | None, Option(help="The server's TCP port.", show_default="as before, or 8002")] = None,
) -> None:
    """Make a kit for the server and for each site. No data are needed."""
    print(*fedpipeline.provision(file, host=host, port=port, out=out), sep="\n")
    print(f"Give each party its own kit, by a safe way. Keep {out} to add sites later.", file=sys.stderr)


@command("serve", "kits/server --out runs/ours")
def serve(
    kit: Annotated[Path, Argument(help="The server's kit.")],
    out: RunOut = None,
    listen: Annotated[str | None, Option(help="The address to listen on.", show_default="by the kit's host")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a federation across a network, or resume an unfinished one."""
    from fedpipeline.cli.display import progress_display, show_run

    with progress_display() as progress:
        run = fedpipeline.serve(kit, out=out, listen=listen, overwrite=overwrite, progress=progress)
    show_run(run.metrics, run.path)


@command("join", "kits/north --data scans --dry-run", "kits/north --data scans --out runs/ours")
def join(
    kit: Annotated[Path, Argument(help="This site's kit.")],
    data: Annotated[Path | None, Option(help="This site's folder of cases.", show_default="the kit's path")] = None,
    out: RunOut = None,
    threads: Threads = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would leave the site, and send nothing.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Train with a federation's server. The scans stay here."""
    from fedpipeline.cli.display import progress_display, show_rehearsal, show_run

    if dry_run:
        from fedpipeline.remote.joining import rehearse

        with progress_display() as progress:
            messages = rehearse(kit, data=data, progress=progress)
        show_rehearsal(messages)
        return
    with progress_display() as progress:
        run = fedpipeline.join(kit, data=data, out=out, threads=threads, overwrite=overwrite, progress=progress)
    show_run(run.metrics, run.path)


@command("label", "--setup", "scans/north", "scans/north --model runs/ours --port 8001")
def label(
    folder: Annotated[Path | None, Argument(metavar="DIR", help="A site's folder. Labels are saved in it.")] = None,
    model: Annotated[Path | None, Option(help="A run folder.", show_default="the shipped weights")] = None,
    task: TaskOfModel = None,
    channels: Channels = None,
    classes: Classes = None,
    port: Annotated[int, Option(help="The port, on loopback.")] = 8000,
    setup: Annotated[bool, Option("--setup", help="Install MONAI Label first, in an environment of its own.")] = False,
) -> None:
    """Serve a site's scans to 3D Slicer with MONAI Label: segment, correct, and train on the corrections."""
    from fedpipeline.labelling import environment, launch

    if setup:
        print(f"MONAI Label is set up in {environment.set_up()}.", flush=True)
    if folder:
        launch.launch(folder, model=model, task=task, channels=_names(channels), classes=_names(classes), port=port)
    if not setup:
        raise UsageError("Give a site's folder, or --setup.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in another encoding
    try:
        app(prog_name="fedpipeline")
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _import_nibabel_alone() -> None:
    """Import nibabel without pydicom, which adds a tenth to the time of `segment` on NIfTI.

    Nothing but a None in `sys.modules` does that. nibabel has no switch for it, and takes a class from pydicom as it is
    imported, so a lazy module would load at once. The entry is gone before any other code or thread runs, and only the
    command does this, never the Python interface.
    """
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        import_module("nibabel")
        del sys.modules["pydicom"]


def _names(text: str | None) -> list[str] | None:
    return [name.strip() for name in text.split(",")] if text else None


def _sites(pairs: list[str]) -> dict[str, str]:
    sites: dict[str, str] = {}
    for pair in pairs:
        split = pair.find("=", 1)
        name, folder = pair[:split], pair[split + 1 :]
        if split < 0 or not folder:
            raise UsageError(f"--site is '{pair}', but must be NAME=DIR, such as north=scans/north.")
        if name in sites:
            raise UsageError(f"--site names '{name}' twice. Give each site a name of its own.")
        sites[name] = folder
    return sites


def _show_case(result: Segmentation) -> None:
    from fedpipeline.inference.measurements import in_words

    if result.series:
        print(f"{result.case}: took {result.series}", file=sys.stderr)
    if result.mask and result.task:
        when = " (done before)" if result.skipped else ""
        print(f"{result.mask}: {in_words(result.volumes, result.task)}{when}", flush=True)
    for path in result.others:
        print(path, flush=True)
    for note in result.notes:
        print(note, file=sys.stderr)
    if result.problem:
        written = ", though its mask is written" if result.mask else ""
        print(f"{result.case} failed{written}: {result.problem}", file=sys.stderr)
