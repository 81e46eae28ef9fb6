"""Downloads, turned into sites and federation files by the scripts in `data_prep`."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SCRIPTS = Path(__file__).parent.parent / "data_prep"


def prepared(folder: Path, script: str, *arguments: object) -> Path:
    """`folder`, which the script fills unless it exists. A script that is stopped leaves none."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as scratch:
            command = [sys.executable, SCRIPTS / f"{script}.py", *arguments, draft := Path(scratch, "data")]
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            draft.rename(folder)
    return folder
