"""Trained weights that a federation, or one of its sites, starts from."""

from collections.abc import Mapping
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.tasks import SHIPPED_TASK, Task
from fedpipeline.training.bundle import Bundle, without_copy
from fedpipeline.training.migration import ibsr_network
from fedpipeline.training.weights import copy_of, load_weights


def stored_bundle(run: Path | str, name: str, task: Task) -> Bundle:
    """A bundle of a run folder or, for "shipped", of the package."""
    return Bundle(run / "bundles" / name) if isinstance(run, Path) else Bundle.shipped(name, "compact", task.name)


def stored_state(run: Path | str, bundles: Mapping[str, Bundle], *, may_be_wider: bool) -> State:
    """The weights in a run folder or, for "shipped", in the package. They must fit `bundles`."""
    models, widths = {}, {}
    for name, bundle in bundles.items():
        stored = stored_bundle(run, name, bundle.task)
        if not (stored.root / "models/model.pt").is_file():
            raise UsageError(f"{run} holds no {name} weights. `start_from` takes a finished {bundle.task.name} run.")
        theirs, ours = ([list(task.channels), list(task.classes)] for task in (stored.task, bundle.task))
        if theirs != ours:
            raise InputError(
                f"{run} reads {theirs[0]} and labels {theirs[1]}, but this federation has {ours[0]} and {ours[1]}."
            )
        if differing := [each for each in ours[0] if stored.task.scaling_of(each) != bundle.task.scaling_of(each)]:
            raise InputError(
                f"{run} scales {', '.join(differing)} otherwise than this federation. "
                f"Give `quantitative: {list(stored.task.quantitative)}`."
            )
        sizes = stored.config("train")["sizes"]
        if may_be_wider and sizes != bundle.config("train")["sizes"]:
            widths[name] = sizes["widths"]
            bundle = bundle.widened(widths[name])
        for key in ("sizes", "batch_norm", "transposed", "sided"):
            if (found := stored.config("train").get(key) or False) != (
                wanted := bundle.config("train").get(key) or False
            ):
                raise InputError(
                    f"{run} has the {key} {found}, but this federation has {wanted}. Use the same settings. A network "
                    "that matching has grown can start only a whole federation, without `fedma` or secure aggregation."
                )
        if run == "shipped" and bundle.task.name != SHIPPED_TASK.name:
            network = ibsr_network(name)
        else:
            network = load_weights(bundle.network(), stored.root / "models/model.pt")
        models[name] = copy_of(without_copy(network.state_dict()))
    return State(models=models, widths=widths)
