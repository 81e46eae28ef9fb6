"""What a 4-D diffusion file with a `.bval` gives a case: its DWI and, where there is no other, its ADC."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedpipeline.errors import InputError
from fedpipeline.io.diffusion import ComputedAdc, bval_of, read_b_values, split_volumes
from fedpipeline.io.volume import Source, image_suffix, without_suffix
from fedpipeline.tasks import Task
from fedpipeline.tasks.sequences import ADC, DWI, kind_of


def with_diffusion_maps(files: Mapping[str, Sequence[Source]], task: Task) -> dict[str, Sequence[Source]]:
    """A case's files by role, with the scanner's trace in place of such a file, and with an ADC if it lacks one."""
    completed, channels = dict(files), {kind_of(name): name for name in task.channels}
    dwis = files.get(channels.get(DWI, ""), ())
    if len(dwis) != 1 or not isinstance(dwi := dwis[0], Path) or not (bval := bval_of(dwi)):
        return completed
    try:
        baseline, weighted = split_volumes(read_b_values(bval))
    except InputError:  # reading the DWI will name it
        return completed
    if baseline and weighted and ADC in channels:
        completed.setdefault(channels[ADC], [ComputedAdc(dwi)])
    if baseline and weighted and kind_of("trace") not in channels and (trace := _trace_beside(dwi)):
        completed[channels[DWI]] = [trace]
    return completed


def _trace_beside(dwi: Path) -> Path | None:
    """For `01_dwi.nii.gz`, a file such as `01_trace.nii.gz` or `01_dwi_TRACEW.nii.gz`."""
    subject = re.sub("dwi$", "", without_suffix(dwi.name), flags=re.IGNORECASE)
    name = re.compile(rf"{re.escape(subject)}(dwi)?[-_]?tracew?{re.escape(image_suffix(dwi))}", re.IGNORECASE)
    return next((path for path in sorted(dwi.parent.iterdir()) if name.fullmatch(path.name)), None)
