"""Runs in MONAI Label's environment: prepares the workspace, then serves it with the stock app."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from fedpipeline.errors import InputError, UsageError
from fedpipeline.io.annotations import identifier
from fedpipeline.labelling.launch import HOST
from fedpipeline.labelling.workspace import Workspace, link
from fedpipeline.tasks import Task
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.weights import load_weights


def serve(site: str, model: str | None, wanted: dict[str, Any], port: int) -> None:
    workspace = Workspace(Path(site))
    run, bundles = workspace.offer_bundles(Path(model) if model else None, wanted)
    for root in bundles:
        if (root / "models/model.pt").exists():
            load_weights(Bundle(root).network(), root / "models/model.pt")
        else:
            _note(f"{root.name} has no weights, so it can only be trained. Restart this command after that.")
    count = workspace.offer_scans(model_task := Bundle(bundles[0]).task, _note, workspace.labelling_in(run))
    app = shutil.copytree(Path(sys.prefix, "monailabel/sample-apps/monaibundle"), run / "app", dirs_exist_ok=True)
    link(app / "model", Path("../bundles"))
    _note(f"Serving {count} scans at http://{HOST}:{port}. Models that are trained there are kept in {run}.")

    os.chdir(app)  # MONAI Label reads and writes files of its own in the working folder
    from monailabel import config
    from monailabel.main import Main

    # By default it lets any web page that the user has open read the scans. It cannot take this from the environment.
    config.settings.MONAI_LABEL_CORS_ORIGINS = [f"http://{HOST}:{port}"]
    settings = {"models": ",".join(root.name for root in bundles), "zoo_source": "local", "sam2": "false"}
    sys.argv = ["monailabel", "start_server", "--app", str(app), "--studies", str(workspace.studies)]
    sys.argv += [
        "--host",
        HOST,
        "--port",
        str(port),
        *(word for pair in settings.items() for word in ("--conf", *pair)),
    ]
    _keep_uploads(workspace, model_task)
    Main().run()


def _keep_uploads(workspace: Workspace, task: Task) -> None:
    """Left to itself, MONAI Label lets an upload replace a scan of the same name, and take over its label."""
    from fastapi import HTTPException
    from monailabel.datastore.local import LocalDatastore

    add_image = LocalDatastore.add_image

    def add_and_keep(datastore: Any, image_id: str, image_filename: str, image_info: Any) -> Any:
        try:
            workspace.keep_upload(image_id or identifier(Path(image_filename)), Path(image_filename), task)
        except InputError as error:
            raise HTTPException(409, str(error)) from error
        return add_image(datastore, image_id, image_filename, image_info)

    LocalDatastore.add_image = add_and_keep


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        serve(**json.loads(sys.argv[1]))
    except (InputError, OSError) as error:
        _note(f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
