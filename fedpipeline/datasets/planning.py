"""Planning a run from the sites' summaries: its grid, patches and schedule, and what its masks should look like."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedpipeline.datasets.summaries import ClassSummary, SiteSummary
from fedpipeline.preprocessing.slices import AXIS
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import is_lesion, side_of

MOST_VOXELS_A_SIDE = 224  # finer voxels would put a whole brain beyond a CPU
THICK = 2.0  # slices that are this many times as thick as their pixels are wide are seen in their own plane only
SMALL_VOXELS = 500_000  # a smaller scan is cheap enough to be seen in all three planes
LEAST_BRAIN_MM = 70  # a scan with a shorter side shows a part of a brain, in which no skull can be found
PATCH_RANGE, PATCH_STEP = (24, 48), 8  # pixels
BATCH_PIXELS = 8 * 64 * 64
STEPS_OF_A_ROUND = 10  # at each site, as in the bundle
STEPS_RANGE = (600, 10_000)  # of all sites together; the most take under a quarter of an hour on two slow cores
PASSES = 100  # over the training voxels, if the range allows
LEAST_ROUNDS = 20
MOST_SHARING = 10  # sites that share those steps; averaging more of them does not make up for fewer rounds
STEADY = 3.0  # a structure's volume differs by less than this factor between subjects, and a lesion's by more
SHRUNKEN = 0.25  # of a structure's least volume in training: less than any atrophy leaves


def plan(summaries: Mapping[str, SiteSummary], task: Task) -> dict[str, Any]:
    """A value for each of the task's `planned` settings. It keeps to the geometry that the task already has."""
    sites = list(summaries.values())
    classes = {name: [site.classes[name] for site in sites if name in site.classes] for name in task.classes}
    structures = {name: each for name, each in classes.items() if each and not is_lesion(name)}
    one_sided = [name for name, each in structures.items() if not side_of(name) and _keeps_to_one_side(each)]
    planned: dict[str, Any] = {
        "one_sided": one_sided,
        "sided": bool(one_sided or task.one_sided or any(map(side_of, task.classes))),
        "least_ml": {name: ml for name, each in structures.items() if (ml := _least_ml(each))},
        "all_csf": any(site.all_csf for site in sites),
    }
    if "voxel_size" in task.planned:
        planned |= _grid_and_schedule(sites, task)
    return {key: planned[key] for key in task.planned}


def _keeps_to_one_side(sites: Sequence[ClassSummary]) -> bool:
    present, left, right = (sum(getattr(site, key) or 0 for site in sites) for key in ("present", "left", "right"))
    return present > 0 and max(left, right) >= 0.9 * present


def _least_ml(sites: Sequence[ClassSummary]) -> float | None:
    """The least plausible volume of a class, if at least three subjects show that it has a usual one."""
    volumes = [ml for site in sites for ml in site.ml or ()]
    if not volumes or sum(site.drawn for site in sites) < 3 or max(volumes) >= STEADY * min(volumes):
        return None
    return float(f"{SHRUNKEN * min(volumes):.2g}")


def _grid_and_schedule(sites: Sequence[SiteSummary], task: Task) -> dict[str, Any]:
    grids = [site.grid for site in sites if site.grid]
    subjects = [site.subjects for site in sites if site.grid]

    def median(values: Sequence[Sequence[float]]) -> np.ndarray:
        return np.asarray(np.quantile(values, 0.5, axis=0, weights=subjects, method="inverted_cdf"))

    whole_brains = all(min(grid.brain_extents[0]) >= LEAST_BRAIN_MM for grid in grids)
    remove_skull = task.remove_skull and whole_brains and not any(grid.labels_outside_brain for grid in grids)
    extents = np.array([grid.brain_extents if remove_skull else grid.scan_extents for grid in grids])
    extent, voxel_size = median(extents[:, 1].tolist()), median([grid.voxel_size for grid in grids])
    thickest = int(voxel_size.argmax())
    if is_thick := voxel_size[thickest] >= THICK * np.median(voxel_size):
        # Thicker slices can be interpolated, but a site's thinner ones would lose what is drawn in them.
        voxel_size[thickest] = min(grid.voxel_size[thickest] for grid in grids)
    voxel_size = np.array(task.voxel_size or np.maximum(voxel_size, extent.max() / MOST_VOXELS_A_SIDE).round(2))
    shape = extent / voxel_size
    if is_thick:
        planes = [plane for plane, axis in AXIS.items() if axis == thickest]
    else:
        planes = list(AXIS) if shape.prod() <= SMALL_VOXELS else ["coronal"]
    shortest = min(np.delete(shape, AXIS[plane]).min() for plane in planes)
    patch = int(np.clip(PATCH_STEP * round(shortest / PATCH_STEP), *PATCH_RANGE))
    steps = np.clip(PASSES * sum(subjects) * shape.prod() / BATCH_PIXELS, *STEPS_RANGE)
    return {
        "voxel_size": voxel_size.tolist(),
        "remove_skull": remove_skull,
        "planes": planes,
        "patch": patch,
        "batch_size": min(BATCH_PIXELS // patch**2, 16),
        "rounds": max(math.ceil(steps / (STEPS_OF_A_ROUND * min(len(sites), MOST_SHARING))), LEAST_ROUNDS),
        "field_of_view": [extents[:, 0].min(0).tolist(), extents[:, 2].max(0).tolist()],
    }
