import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedpipeline.preprocessing.class_maps import ClassMaps, Part
from fedpipeline.preprocessing.resampling import resample
from fedpipeline.preprocessing.slices import Slicing


@given(st.integers(0, 999), st.tuples(*[st.integers(5, 40)] * 3))
def test_maps_in_boxes_decide_as_whole_maps_do(seed, shape):
    random, parts = np.random.default_rng(seed), [None]
    for _ in range(3):
        starts, sizes = random.integers(0, 10, 3), random.integers(1, 9, 3)
        box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        parts.append(Part(box, random.uniform(0, 0.9, sizes).astype(np.float32)))
    maps = ClassMaps((18, 18, 18), parts)
    dense = [maps.dense(channel) for channel in range(1, 5)]
    dense = np.stack([1 - sum(dense), *dense])
    expected = np.stack([resample(each, shape) for each in dense]).argmax(0)
    assert (maps.most_likely(shape) != expected).sum() <= 1  # a tie may round either way
    voxels = random.integers(0, 18, (3, 50))
    np.testing.assert_allclose(maps.at(voxels), dense[:, *voxels], atol=1e-6)


def test_255_small_classes_take_a_small_part_of_the_memory_of_whole_maps():
    label = np.arange(256).reshape(4, 16, 4).repeat(12, 0).repeat(4, 1).repeat(12, 2)

    def network(slabs):
        return (slabs == np.arange(256, dtype=np.float32)[:, None, None]).astype(np.float32)

    tracemalloc.start()
    mask = Slicing(planes=["coronal"]).predict(label[None], network, batch=2).most_likely(label.shape)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(mask, label)
    assert peak < 256 * label.size * 4 / 10
