"""A network's symmetries as data, so that matching needs to know no particular network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    """A module that holds one kernel, and any tensors with a value for each output channel.

    Channels come in named groups. Reordering a group in every layer that writes or reads it leaves
    the network's output unchanged.

    Args:
        name: the module's path in the network.
        inputs: the groups that are concatenated into its input. None stands for the network's input.
        output: the group that it writes, or None for the network's output. Layers may share one.
        transposed: whether the kernel's input axis comes first.
    """

    name: str
    inputs: tuple[str, ...] | None
    output: str | None
    transposed: bool = False
