import numpy as np
import pytest

from fedpipeline.preprocessing.onnx_session import session
from recipes import quantising
from recipes.__main__ import make_weights


def test_the_recipe_makes_every_shipped_file_from_its_sources(real_data, tmp_path, monkeypatch):
    for source in ("miccai2012/train/1000", "synthseg20/training_seg_01.nii.gz"):
        (link := tmp_path / "data" / source).parent.mkdir(parents=True)
        link.symlink_to(real_data / source)
    monkeypatch.setattr(quantising, "SCANS", 1)
    make_weights(tmp_path / "data", tmp_path, share=0.0005)
    made = {path.relative_to(tmp_path / "weights").as_posix() for path in (tmp_path / "weights").rglob("*.*")}
    models = {f"bundles/{name}/models/model.{kind}" for name in ("threshnet", "refiner") for kind in ("pt", "onnx")}
    assert made == models | {f"fedpipeline/preprocessing/{name}.onnx" for name in ("extractor", "orientation")}
    slabs = {"image": np.random.default_rng(0).random((1, 10, 32, 48), np.float32)}
    probabilities = session(tmp_path / "weights/bundles/refiner/models/model.onnx").run(None, slabs)[0]
    assert (probabilities.shape, probabilities.sum()) == ((1, 33, 32, 48), pytest.approx(32 * 48))
