"""Finding which channels of the sites' networks are the same.

At fixed width this is weight matching (Ainsworth et al., Git Re-Basin). With growth it is FedMA's
MAP estimate under a Beta-Bernoulli process (Wang et al.), in which a channel may match none.
"""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fedpipeline.federation.strategies.alignment import Alignment, Weights, kernel_of, merge, select, spread, tensors_of
from fedpipeline.networks.layers import Layer

GAMMA = 7.0  # the prior's readiness for new channels; its two variances are 1
PASSES = 3


def match(layers: Sequence[Layer], models: Sequence[Weights], *, grow: bool) -> Alignment:
    """Align all layers, from the input onwards."""
    alignment = Alignment.identity(layers, models[0], len(models))
    if len(models) > 1:
        for layer in layers:
            match_layer(layers, layer, models, alignment, grow=grow)
        for _ in range(0 if grow else PASSES):
            if not sum(_improve(layers, models, alignment, site) for site in range(len(models))):
                break
    return alignment


def match_layer(
    layers: Sequence[Layer], layer: Layer, models: Sequence[Weights], alignment: Alignment, *, grow: bool
) -> None:
    """Align the group that `layer` writes by its incoming weights, unless an earlier layer settled that group."""
    if not layer.output or layer != next(other for other in layers if other.output == layer.output):
        return
    channels = []
    for site, weights in enumerate(models):
        kernel = kernel_of(layer, weights)
        incoming = spread(kernel, 1, *alignment.columns(layer, site, kernel))
        channels.append(_describe([incoming, *(v for v in _learnt(layer, weights) if v.ndim == 1)]))
    for site, places in enumerate(assigned := _assign(channels, grow)):
        alignment.places[site][layer.output] = places
    alignment.widths[layer.output] = int(torch.cat(assigned).max()) + 1


def _assign(channels: Sequence[Tensor], grow: bool) -> list[Tensor]:
    """Place each site's channels in turn among those of the others, by the Hungarian method."""
    width = len(channels[0])
    places = {0: torch.arange(width)}
    for site in [*range(1, len(channels)), *[*range(len(channels))] * (PASSES - 1)] if len(channels) > 1 else []:
        places.pop(site, None)
        # Number the channels afresh, since one that only this site had is gone.
        used, renumbered = torch.cat(list(places.values())).unique(return_inverse=True)
        places = dict(zip(places, renumbered.split(width), strict=True))
        sums = torch.stack([spread(channels[other], 0, at, len(used)) for other, at in places.items()]).sum(0)
        holders = renumbered.bincount().float()
        places[site] = _best(
            _posterior_gain(channels[site], sums, holders, len(channels)) if grow else channels[site] @ sums.T
        )
    renumbered = torch.cat([places[site] for site in range(len(channels))]).unique(return_inverse=True)[1]
    return list(renumbered.split(width))


def _posterior_gain(own: Tensor, sums: Tensor, holders: Tensor, sites: int) -> Tensor:
    """Twice the log posterior gained by making each `own` channel each global one, or the n-th new one."""
    own_norms, norms = own.square().sum(1, keepdim=True), sums.square().sum(1)
    joined = (own_norms + 2 * own @ sums.T + norms) / (holders + 2) - norms / (holders + 1)
    popularity = 2 * torch.log(holders / (sites - holders))
    new = own_norms / 2 - 2 * torch.log(torch.arange(1, len(own) + 1) * sites / GAMMA)
    return torch.cat([joined + popularity, new], 1)


def _improve(layers: Sequence[Layer], models: Sequence[Weights], alignment: Alignment, site: int) -> int:
    """Match each of a site's groups again, now by all weights into and out of it. Returns how many channels moved."""
    own, moved = models[site], 0
    others = merge(layers, {other: weights for other, weights in enumerate(models) if other != site}, alignment)
    for group, width in alignment.widths.items():
        touching = [layer for layer in layers if group in (layer.output, *(layer.inputs or ()))]
        target = select(touching, others, alignment, site)
        ours, theirs = (_describe(_around(group, touching, weights, alignment)) for weights in (own, target))
        best = _best(ours @ theirs.T)
        alignment.places[site][group] = alignment.places[site][group][best]
        moved += int((best != torch.arange(width)).sum())
    return moved


def _around(group: str, layers: Sequence[Layer], weights: Weights, alignment: Alignment) -> list[Tensor]:
    """Every learnt tensor with an axis of `group`, that axis first."""
    found = []
    for layer in layers:
        if layer.output == group:
            found += _learnt(layer, weights)
        if layer.inputs:
            parts = kernel_of(layer, weights).split([alignment.widths[each] for each in layer.inputs], 1)
            found += [part.transpose(0, 1) for each, part in zip(layer.inputs, parts, strict=True) if each == group]
    return found


def _learnt(layer: Layer, weights: Weights) -> list[Tensor]:
    """Batch norm's statistics describe a site's data more than its channel."""
    return [value for name, value in sorted(tensors_of(layer, weights).items()) if name.endswith((".weight", ".bias"))]


def _describe(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], 1)


def _best(gain: Tensor) -> Tensor:
    return torch.from_numpy(linear_sum_assignment(gain.numpy(), maximize=True)[1])
