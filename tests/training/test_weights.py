from pathlib import Path

import pytest
import torch

from fedpipeline.errors import InputError
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.weights import load_weights

BUNDLE = Bundle.shipped("threshnet", "compact")


class Code:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_from_a_gpu_loads_on_a_cpu(tmp_path, monkeypatch):
    weights = BUNDLE.network(seed=1).state_dict()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.save(weights, tmp_path / "model.pt")
    assert b"cuda:0" in (tmp_path / "model.pt").read_bytes()
    torch.testing.assert_close(load_weights(BUNDLE.network(), tmp_path / "model.pt").state_dict(), weights)


def test_other_keys_and_pickled_code_are_refused(tmp_path):
    for content, cause in (({"other": torch.ones(1)}, "does not fit"), (Code(tmp_path / "ran"), "more than tensors")):
        torch.save(content, tmp_path / "model.pt")
        with pytest.raises(InputError, match=cause):
            load_weights(BUNDLE.network(), tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()
