"""Experience replay. It holds image slices, so it never leaves its site."""

from collections.abc import Mapping

import torch
from torch import Tensor


class ReplayBuffer:
    """The last `capacity` episodes, each a few tensors whose first axis runs over episodes."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.seen = capacity, 0
        self.episodes: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return min(self.seen, self.capacity)

    def add(self, episodes: Mapping[str, Tensor]) -> None:
        count = len(next(iter(episodes.values())))
        places = torch.arange(self.seen, self.seen + count) % self.capacity
        for name, values in episodes.items():
            if name not in self.episodes:
                self.episodes[name] = torch.empty((self.capacity, *values.shape[1:]), dtype=values.dtype)
            self.episodes[name][places] = values.cpu()
        self.seen += count

    def sample(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        places = torch.randint(len(self), (count,), generator=generator)
        return {name: values[places] for name, values in self.episodes.items()}

    def state_dict(self) -> dict[str, Tensor]:
        filled = {name: values[: len(self)].clone() for name, values in self.episodes.items()}
        return {"seen": torch.tensor(self.seen), **filled}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.seen, self.episodes = 0, {}
        if state["seen"]:
            self.add({name: values for name, values in state.items() if name != "seen"})
        self.seen = int(state["seen"])
