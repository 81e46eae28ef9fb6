"""`Task`: everything that differs between labelling problems. No other code asks which task it has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedpipeline.tasks.classes import LabelClass, mirror_partners, side_of, title_of
from fedpipeline.tasks.labellings import members_of
from fedpipeline.tasks.sequences import Scaling, kind_of
from fedpipeline.tasks.structures import OUTER_CSF

FINE_TUNING_RATE = 0.2  # of the learning rate, where training starts from trained weights
RULE = re.compile(r"\s*(\w+)\s*([<>])\s*([-−]?\d+(?:\.\d+)?)\s*s?\s*")
KEPT_AROUND_VOXEL_SIZE = (0.85, 1.2)  # factors
STORED = {"stored": True}  # marks the fields of `Task` that are top-level keys of a bundle's configs


@dataclass(frozen=True, kw_only=True)
class Checks:
    """What a plausible scan and a plausible mask look like.

    Args:
        extent_mm: the shortest and the longest side of what a scan shows.
        least_head_mm: a head is refused if its longest side is shorter. None allows parts of heads.
        whole_brain: whether the scan must show a whole brain in its sequence's contrast, and its label the tissues.
        most_labelled: the largest share of the brain that all classes together may fill.
        least_confidence: the lowest mean probability of the winning class.
    """

    extent_mm: tuple[float, float] = (16, 512)
    least_head_mm: float | None = None
    whole_brain: bool = False
    most_labelled: float = 1.0
    least_confidence: float = 0.55


@dataclass(frozen=True, kw_only=True)
class Task:
    """A labelling problem. `builtin.py` holds one for each name, and a run or a bundle fills in the stored fields.

    Channels:
        channels: each sequence's name and its file pattern, or None to find it by its name.
        fallback: the channels, of which any may be missing, and the classes of a folder that lacks the usual channels.
        stand_ins: the sequences that may take the place of the one channel where a case lacks it, the best first.
        hint: what to tell a user who gives other sequences.
        quantitative: the channels whose scale is kept, besides the known maps.
        unknown_scaling: that of a channel whose name is no known sequence.
        scale_to_white_matter: whether the one channel is a T1 whose white matter is brought to 1.
        scale_floor: that scale ignores voxels under this share of the white matter, such as a rim of CSF.
        level_shading: whether the one channel is freed of coil shading and scaled by its tissue, in any contrast.

    Classes:
        classes: their names, in the order of the model's output channels.
        fixed_classes: where the task has a fixed set, all of it. `classes` may then only leave some out.
        tissue_classes, structure_classes: where structures count towards tissues, both sets. One is `fixed_classes`.
        all_csf: whether the tissue `csf` is all of it, and not the ventricles alone. None leaves it to the labels.
        label: the label's file pattern, or one for each class, or None to find it by its name.
        smaller_mask_wins: where classes have a mask each and overlap. Otherwise the later class wins.
        one_sided: the classes that keep to one side of the head, though their names do not say so.
        rule: a threshold on one channel, such as "tmax > 6", that validation reports beside the model.
        usual_rule: the default for it, where its channel is read.
        whole: the name of all classes together, where validation is to score that too.
        sums, ratios: further measurements: the classes that each adds up, or those above and below the line.
        shown: the class that an overlay's planes pass through, if not the rarest.
        need_skull: the measurements that mean nothing in a scan that came stripped.

    Geometry:
        voxel_size: in mm, along R, A and S. None keeps each scan's own.
        kept_voxel_sizes: the range of each axis that is not resampled, since interpolation blurs boundaries. The
            default is a narrow one around `voxel_size`.
        slice_size: the side, in pixels, that axial slices are resized to, or None to keep their scale.
        remove_skull: whether the brain is extracted from a scan that shows a head.

    Checks:
        checks: those that hold for every model of the task.
        field_of_view: the least and the most, in mm, that this model's training scans showed along R, A and S.
        least_ml: the volume under which a class that all those scans had is implausible.
        unlearned: the classes that this model did not learn.

    Model:
        bundles: in training order. The last gives the mask.
        presets: for each preset, the defaults of a federation's settings.
        fine_tuning_rounds: the default of `rounds` where a run starts from trained weights.
        adapting_presets: those with which a federation ends by adapting the model to each site.
        own_settings: the settings that apply to this task, of those that do not apply to all.
        planned: the settings that follow from the data, unless they are given.
    """

    name: str

    channels: Mapping[str, str | None] = field(metadata=STORED)
    fallback: tuple[Sequence[str], Sequence[str]] | None = None
    stand_ins: Sequence[str] = ()
    hint: str = "Give the sequences that this model reads."
    quantitative: Sequence[str] = field(default=(), metadata=STORED)
    unknown_scaling: Scaling = "weighted"
    scale_to_white_matter: bool = False
    scale_floor: float = field(default=0.0, metadata=STORED)
    level_shading: bool = False

    classes: Sequence[str] = field(metadata=STORED)
    fixed_classes: Sequence[LabelClass] = ()
    tissue_classes: Sequence[LabelClass] = ()
    structure_classes: Sequence[LabelClass] = ()
    all_csf: bool | None = field(default=None, metadata=STORED)
    label: str | Mapping[str, str] | None = field(default=None, metadata=STORED)
    smaller_mask_wins: bool = True
    one_sided: Sequence[str] = field(default=(), metadata=STORED)
    rule: str | None = field(default=None, metadata=STORED)
    usual_rule: str | None = None
    whole: str | None = None
    sums: Mapping[str, Sequence[str]] = field(default_factory=dict)
    ratios: Mapping[str, tuple[Sequence[str], Sequence[str]]] = field(default_factory=dict)
    shown: str = ""
    need_skull: Sequence[str] = ()

    voxel_size: Sequence[float] | None = field(default=None, metadata=STORED)
    kept_voxel_sizes: Sequence[tuple[float, float]] | None = None
    slice_size: int | None = field(default=None, metadata=STORED)
    remove_skull: bool = field(default=True, metadata=STORED)

    checks: Checks = Checks()
    field_of_view: Sequence[Sequence[float]] | None = field(default=None, metadata=STORED)
    least_ml: Mapping[str, float] = field(default_factory=dict, metadata=STORED)
    unlearned: Sequence[str] = field(default=(), metadata=STORED)

    bundles: Sequence[str]
    presets: Mapping[str, Mapping[str, Any]]
    fine_tuning_rounds: int = 10
    adapting_presets: Sequence[str] = ()
    own_settings: Sequence[str] = ()
    planned: Sequence[str] = ()

    @cached_property
    def described(self) -> dict[str, LabelClass]:
        """Each of the `classes`, by name."""
        fixed = {each.name: each for each in self.fixed_classes}
        return {name: fixed.get(name) or LabelClass.named(name, value) for value, name in enumerate(self.classes, 1)}

    @cached_property
    def tissues(self) -> Task | None:
        """For a task of structures, the same with their tissues as its classes."""
        return self._with_classes(self.tissue_classes)

    @cached_property
    def structures(self) -> Task | None:
        """For such a task of tissues, the same with their structures as its classes."""
        return self._with_classes(self.structure_classes)

    def _with_classes(self, other: Sequence[LabelClass]) -> Task | None:
        if not other or other is self.fixed_classes:
            return None
        return replace(self, classes=[each.name for each in other], fixed_classes=other, unlearned=())

    @cached_property
    def tissue_channels(self) -> tuple[int, ...]:
        """For each output channel, that of the tissue that it counts towards. A class without one stands for itself."""
        names = list((self.tissues or self).classes)
        return 0, *(1 + names.index(each.tissue or each.name) for each in self.described.values())

    def in_tissues(self, mask: np.ndarray) -> np.ndarray:
        """A mask of structures with the values of their tissues. Any other mask stays as it is."""
        if not self.tissues:
            return mask
        table = np.zeros(256, np.uint8)
        table[self.mask_values] = self.tissues.mask_values[list(self.tissue_channels)]
        return np.asarray(table[mask])

    def title(self, name: str) -> str:
        """A class, a group of classes or a measurement, as users read it."""
        titles = {each.name: each.title for each in (*self.tissue_classes, *self.fixed_classes)}
        return " + ".join(titles.get(each) or title_of(each) for each in members_of(name))

    def drawn_in(self, groups: Sequence[int]) -> dict[str, list[int]]:
        """What labels with these `groups` show: each class, tissue or group such as "a+b", with its output channels."""
        members: dict[int, list[int]] = {}
        for channel, group in enumerate(groups):
            if group:
                members.setdefault(group, []).append(channel)
        # A tissue keeps its name wherever the labels put the outer CSF.
        tissues = {frozenset(self.sums[each.name]) - {OUTER_CSF}: each.name for each in self.tissue_classes}
        named = [([self.classes[channel - 1] for channel in channels], channels) for channels in members.values()]
        drawn = {tissues.get(frozenset(names) - {OUTER_CSF}) or "+".join(names): each for names, each in named}
        return {name: drawn[name] for name in tissues.values() if name in drawn} | drawn

    def as_drawn(self, predicted: np.ndarray, truth: np.ndarray, groups: Sequence[int]) -> np.ndarray:
        """A mask of output channels, as the makers of the label `truth` with these `groups` would have drawn it.

        Those who count sulcal CSF as grey matter leave the CSF around the brain as background.
        """
        drawn = np.array(groups, np.uint8)[predicted]
        if outer := self.outer_csf_as_grey(groups):
            drawn[(predicted == outer) & (truth == 0)] = 0
        return np.asarray(drawn)

    def outer_csf_as_grey(self, groups: Sequence[int]) -> int | None:
        """The output channel of the outer CSF, if labels with these `groups` count it as grey matter."""
        outer = self.classes.index(OUTER_CSF) + 1 if self.tissues else None
        return outer if outer in self.drawn_in(groups).get("gm", ()) else None

    @property
    def values(self) -> dict[str, int]:
        """The value that masks hold for each class."""
        return {name: each.value for name, each in self.described.items()}

    @property
    def mask_values(self) -> np.ndarray:
        """The same for each output channel of a model, the background first."""
        return np.array([0, *self.values.values()], np.uint8)

    @property
    def usual_labels(self) -> dict[str, list[int]]:
        """The values that labels hold for each class, where a site does not say. A lone class may also be 255."""
        known = self.fixed_classes or list(self.described.values())
        return {each.name: [each.value, 255] if len(known) == 1 else [each.value] for each in known}

    @cached_property
    def mirror_channels(self) -> tuple[int, ...] | None:
        """The output channel that each becomes in a left-right mirror image, or None if one has no counterpart."""
        partners = mirror_partners(self.classes)
        if any(name not in partners and (side_of(name) or name in self.one_sided) for name in self.classes):
            return None
        channels = {name: channel for channel, name in enumerate(self.classes, 1)}
        return (0, *(channels[partners.get(name, name)] for name in self.classes))

    def scaling_of(self, channel: str) -> Scaling:
        """How a channel's values are read. A map with a known unit is brought to it, even if it is `quantitative`."""
        scaling = kind.scaling if (kind := kind_of(channel)) else self.unknown_scaling
        return "quantitative" if scaling == "weighted" and channel in self.quantitative else scaling

    def voxel_size_for(self, axis: int, size: float) -> float | None:
        """The size that voxels of `size` mm along R, A or S are resampled to, or None if they are kept."""
        if self.voxel_size is None:
            return None
        wanted = self.voxel_size[axis]
        low, high = (
            self.kept_voxel_sizes[axis] if self.kept_voxel_sizes else np.multiply(KEPT_AROUND_VOXEL_SIZE, wanted)
        )
        return None if low <= round(size, 3) <= high else wanted

    def by_rule(self, sequences: Mapping[str, np.ndarray]) -> np.ndarray:
        """The rule's lesion mask, from sequences in their standard units."""
        match = RULE.fullmatch(self.rule or "")
        assert match
        channel, sign, threshold = match.groups()
        threshold = threshold.replace("−", "-")
        return sequences[channel] > float(threshold) if sign == ">" else sequences[channel] < float(threshold)


STORED_FIELDS = tuple(each.name for each in fields(Task) if each.metadata.get("stored"))
