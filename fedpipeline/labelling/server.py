"""Runs in MONAI Label's environment: prepares the workspace, then serves it with the stock app."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from threading import Thread

from fedpipeline.errors import InputError, UsageError
from fedpipeline.labelling.launch import HOST
from fedpipeline.labelling.workspace import Workspace, link
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.weights import load_weights


def serve(site: str, model: str | None, task: str | None, port: int) -> None:
    workspace = Workspace(Path(site))
    run, bundles = workspace.offer_bundles(Path(model) if model else None, task)
    for root in bundles:
        if (root / "models/model.pt").exists():
            load_weights(Bundle(root).network(), root / "models/model.pt")
        else:
            _note(f"{root.name} has no weights, so it can only be trained. Restart this command after that.")
    count = workspace.offer_scans(Bundle(bundles[0]).task, _note)
    app = shutil.copytree(Path(sys.prefix, "monailabel/sample-apps/monaibundle"), run / "app", dirs_exist_ok=True)
    link(app / "model", Path("../bundles"))
    _note(f"Serving {count} scans at http://{HOST}:{port}. Models that are trained there are kept in {run}.")
    Thread(target=_keep_uploads, args=(workspace,), daemon=True).start()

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
    Main().run()


def _keep_uploads(workspace: Workspace) -> None:
    while True:
        time.sleep(1)
        workspace.keep_uploads()


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        serve(**json.loads(sys.argv[1]))
    except (InputError, OSError) as error:
        _note(f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
