"""Networks that refuse a checkpoint that does not fit."""

from collections.abc import Mapping
from typing import Any

from torch import nn


class StrictNetwork(nn.Module):
    """MONAI Label loads weights leniently, and would segment with random ones where the names differ."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return super().load_state_dict(state_dict, strict=True, assign=assign)
