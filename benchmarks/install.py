"""Install the committed project in new environments, from a wheel and from its git URL, and use it with no network.

python -m benchmarks.install OUT [--rounds N]

It needs Linux, for `unshare`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OFFLINE = ("unshare", "--net", "--map-root-user")


def snapshot(folder: Path) -> dict[Path, int]:
    """When each file was written, but for Python's own bytecode."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    return {path: path.stat().st_mtime_ns for path in files}


def run(folder: Path, *command: object) -> None:
    subprocess.run(list(map(str, command)), cwd=folder, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    given, demo_options = parser.parse_known_args()
    (out := given.out.resolve()).mkdir(parents=True)
    run(out, "git", "clone", "--quiet", ROOT, "source")
    run(out, sys.executable, "-m", "build", "--quiet", "--outdir", "dist", "source")
    for name, package in {"wheel": next(out.glob("dist/*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        (work := out / name).mkdir()
        run(work, sys.executable, "-m", "venv", "env")
        run(work, "env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", package)
        before, command = snapshot(work / "env"), (*OFFLINE, "env/bin/fedpipeline")
        run(work, *command, "run-federation", *demo_options)
        for number, model in enumerate(([], ["--model", "runs/demo"])):
            run(work, *command, "segment", "runs/demo/simulated/tissue/west", "--out", f"masks-{number}", *model)
        if snapshot(work / "env") != before:
            sys.exit(f"{name}: the installed files changed.")
        print(f"{name}: the demo and segment ran offline, and the environment is unchanged.", flush=True)


if __name__ == "__main__":
    main()
