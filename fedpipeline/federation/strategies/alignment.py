"""Moving weights between a site's order of channels and the global one, given a network's `Layer`s."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedpipeline.networks.layers import Layer

Weights = Mapping[str, Tensor]


@dataclass
class Alignment:
    """For each group, the global `widths` and the global place of each channel of each site."""

    widths: dict[str, int]
    places: list[dict[str, Tensor]]

    @classmethod
    def identity(cls, layers: Sequence[Layer], weights: Weights, sites: int) -> Alignment:
        widths = {layer.output: len(kernel_of(layer, weights)) for layer in layers if layer.output}
        return cls(widths, [{group: torch.arange(width) for group, width in widths.items()} for _ in range(sites)])

    def rows(self, layer: Layer, site: int, kernel: Tensor) -> tuple[Tensor, int]:
        """The global places of a site's output channels, and how many there are globally."""
        return self._places((layer.output,) if layer.output else None, site, kernel.shape[0])

    def columns(self, layer: Layer, site: int, kernel: Tensor) -> tuple[Tensor, int]:
        """The same for its input channels. A concatenation's order is its parts' orders joined."""
        return self._places(layer.inputs, site, kernel.shape[1])

    def _places(self, groups: Sequence[str] | None, site: int, fixed: int) -> tuple[Tensor, int]:
        if groups is None:
            return torch.arange(fixed), fixed
        parts, total = [], 0
        for group in groups:
            parts.append(total + self.places[site][group])
            total += self.widths[group]
        return torch.cat(parts), total


def tensors_of(layer: Layer, weights: Weights) -> dict[str, Tensor]:
    """A layer's tensors, each with its output axis first."""
    return _turned(layer, {name: value for name, value in weights.items() if name.startswith(f"{layer.name}.")})


def kernel_of(layer: Layer, weights: Weights) -> Tensor:
    return next(value for value in tensors_of(layer, weights).values() if value.ndim > 1)


def spread(values: Tensor, axis: int, places: Tensor, size: int) -> Tensor:
    """Put `values` at `places` along an axis of `size`, with zeros between."""
    return values.new_zeros((*values.shape[:axis], size, *values.shape[axis + 1 :])).index_copy_(axis, places, values)


def merge(layers: Sequence[Layer], models: Mapping[int, Weights], alignment: Alignment) -> dict[str, Tensor]:
    """The global weights: each channel is the mean over the sites that have it, an input that a site lacks being 0."""
    merged: dict[str, Tensor] = {}
    for layer in layers:
        sums: dict[str, Tensor] = {}
        holders = torch.zeros(())
        for site, weights in models.items():
            kernel = kernel_of(layer, weights)
            rows, columns = alignment.rows(layer, site, kernel), alignment.columns(layer, site, kernel)
            holders = holders + spread(torch.ones(len(kernel)), 0, *rows)
            for name, value in tensors_of(layer, weights).items():
                if value.ndim == 0:  # batch norm's counter
                    merged[name] = value
                else:
                    sums[name] = spread(spread(value, 1, *columns) if value.ndim > 1 else value, 0, *rows) + sums.get(
                        name, 0
                    )
        merged |= _turned(
            layer, {name: total / holders.view(-1, *[1] * (total.ndim - 1)) for name, total in sums.items()}
        )
    return {name: value.contiguous() for name, value in merged.items()}


def select(layers: Sequence[Layer], weights: Weights, alignment: Alignment, site: int) -> dict[str, Tensor]:
    """A site's own channels of the global weights, in its own order."""
    selected: dict[str, Tensor] = {}
    for layer in layers:
        kernel = kernel_of(layer, weights)
        rows, columns = alignment.rows(layer, site, kernel)[0], alignment.columns(layer, site, kernel)[0]
        tensors = {name: value[rows] if value.ndim else value for name, value in tensors_of(layer, weights).items()}
        selected |= _turned(
            layer, {name: v.index_select(1, columns) if v.ndim > 1 else v for name, v in tensors.items()}
        )
    return {name: value.contiguous() for name, value in selected.items()}


def _turned(layer: Layer, tensors: Weights) -> dict[str, Tensor]:
    return {name: v.transpose(0, 1) if layer.transposed and v.ndim > 1 else v for name, v in tensors.items()}
