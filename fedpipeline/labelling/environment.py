"""MONAI Label's environment. It lies over ours, so it shares torch and MONAI, and adds only what conflicts."""

import hashlib
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from fedpipeline.errors import RunError, UsageError
from fedpipeline.storage import write_text

VARIABLE = "FEDPIPELINE_LABEL_ENV"
LINK = "fedpipeline.pth"  # it lays the environment over ours
NEEDED = Path(__file__).with_name("requirements.txt")
# Their own requirements would bring SAM 2, NumPy 1 and another torch.
ALONE = ("monailabel==0.8.5", "pydicom-seg==0.4.1", "torchvision>=0.29,<0.30")
# Beside a CPU-only torch, torchvision cannot load its compiled operators, and its import fails where it describes them
# to `torch.compile`. MONAI Label uses neither, so every process of the environment starts with that module left empty.
WITHOUT_OPERATORS = (
    "import sys, types; name = 'torchvision._meta_registrations'; sys.modules[name] = types.ModuleType(name)"
)
MADE_FOR = f"Python {sysconfig.get_python_version()}, {', '.join(ALONE)}\n"


def folder() -> Path:
    """One for each installation of fedpipeline, in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    ours = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:8]
    return Path(os.environ.get(VARIABLE) or cache / "fedpipeline" / f"monailabel-{ours}").resolve()


def path_in(environment: Path, kind: str) -> Path:
    return Path(sysconfig.get_path(kind, "venv", {"base": str(environment), "platbase": str(environment)}))


def is_ready() -> bool:
    return (mark := folder() / "ready").exists() and mark.read_text("utf-8") == MADE_FOR


def python() -> Path:
    if not is_ready():
        raise UsageError(
            "MONAI Label is not set up for this release. Run `fedpipeline label --setup` once; it needs the internet."
        )
    return path_in(folder(), "scripts") / "python"


def set_up() -> Path:
    """Make or update the environment, and return its folder."""
    target = folder()
    if target.exists() and any(target.iterdir()) and not (target / "pyvenv.cfg").exists():
        raise UsageError(f"{target} holds other things than an environment. Set {VARIABLE} to a new folder.")
    (target / "ready").unlink(missing_ok=True)
    ours_for_another_python = any(target.glob(f"lib/*/*/{LINK}")) and not path_in(target, "purelib").exists()
    venv.create(target, clear=ours_for_another_python, symlinks=os.name != "nt")
    ours = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    lines = "".join(f"import site; site.addsitedir({each!r})\n" for each in ours)
    write_text(path_in(target, "purelib") / LINK, f"{lines}{WITHOUT_OPERATORS}\n")
    pip = [path_in(target, "scripts") / "python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    for arguments in (["--requirement", NEEDED], ["--no-deps", *ALONE]):
        if subprocess.run([*map(str, pip), *map(str, arguments)], stdout=sys.__stderr__, check=False).returncode:
            raise RunError("pip could not install MONAI Label, as it says above. Check the network, and try again.")
    write_text(target / "ready", MADE_FOR)
    return target
