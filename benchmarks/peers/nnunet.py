"""nnU-Net's own commands, in its own environment.

`plan NUMBER` stores the 2-D network that nnU-Net plans for a data set, with untrained weights: training it on a CPU
takes weeks, and the time of a prediction does not depend on them. `predict ...` is `nnUNetv2_predict`.
"""

import json
import sys
from pathlib import Path
from types import ModuleType

# PyPI's torchvision, which nnU-Net imports but does not use here, fails beside a CPU-only torch without this.
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")


def plan(number: int) -> None:
    import torch
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments
    from nnunetv2.run.run_training import get_trainer_from_args

    extract_fingerprints([number], num_processes=1)
    plan_experiments([number])
    trainer = get_trainer_from_args(str(number), "2d", 0, device=torch.device("cpu"))
    network = trainer.build_network_architecture(
        trainer.plans_manager,
        trainer.configuration_manager,
        len(trainer.dataset_json["channel_names"]),
        trainer.label_manager.num_segmentation_heads,
    )
    for name, content in (("plans", trainer.plans_manager.plans), ("dataset", trainer.dataset_json)):
        Path(trainer.output_folder_base, f"{name}.json").write_text(json.dumps(content))
    stored = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "2d"}}
    torch.save(stored | {"network_weights": network.state_dict()}, Path(trainer.output_folder, "checkpoint_final.pth"))


if __name__ == "__main__":
    if sys.argv.pop(1) == "plan":
        plan(int(sys.argv[1]))
    else:
        from nnunetv2.inference.predict_from_raw_data import predict_entry_point

        predict_entry_point()
