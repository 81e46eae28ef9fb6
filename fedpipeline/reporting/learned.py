"""Which classes a model did not learn."""

from collections.abc import Collection, Mapping, Sequence
from statistics import mean

from fedpipeline.tasks import Task
from fedpipeline.tasks.labellings import members_of

LEAST_DICE = 0.1
FOUND = "found_dice_"  # starts the name of a Dice over the validation subjects that have the class
ON_TRAINING = "training_dice_"  # starts that of a Dice on a training subject, where no validation subject has it


def unlearned_classes(
    sites: Sequence[Mapping[str, float]], task: Task, *, otherwise: Collection[str] = ()
) -> list[str]:
    """The classes whose Dice, as a mean over the sites' scores, is under `LEAST_DICE`.

    A class's own Dice counts before that of a group that holds it, and validation subjects before training subjects.
    A class without any score is unlearned if it is among `otherwise`.
    """
    evidence: dict[str, dict[tuple[int, int], list[float]]] = {}
    for key, dice in (score for site in sites for score in site.items()):
        for rank, prefix in enumerate((FOUND, ON_TRAINING)):
            for name in (members := members_of(key.removeprefix(prefix)) if key.startswith(prefix) else []):
                evidence.setdefault(name, {}).setdefault((len(members), rank), []).append(dice)
    return [
        name
        for name in task.classes
        if (mean(evidence[name][min(evidence[name])]) < LEAST_DICE if name in evidence else name in otherwise)
    ]


def unlearned_notice(unlearned: Sequence[str], task: Task) -> str:
    """What a run says at its end, and in its report."""
    return (
        f"The model did not learn {', '.join(map(task.title, unlearned))} (Dice under {LEAST_DICE}), so `segment` will "
        "not call its masks ok. Check those labels, and train again with more of them or with more rounds."
    )
