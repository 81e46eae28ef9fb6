"""Time a warm MONAI Label request beside `fedpipeline segment`. Run it on an idle machine, after `label --setup`.

python -m benchmarks.label_speed SCAN...
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

from benchmarks.parties import free_port
from benchmarks.process import measure
from fedpipeline.imaging.volume import image_suffix

COMMAND = (sys.executable, "-m", "fedpipeline")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, nargs="+")
    scans, port, client = parser.parse_args().scans, free_port(), build_opener(ProxyHandler({}))
    with TemporaryDirectory() as scratch:
        (site := Path(scratch, "site")).mkdir()
        for number, scan in enumerate(scans):
            shutil.copyfile(scan, site / f"{number}{image_suffix(scan)}")
        log = Path(scratch, "log")
        with log.open("w") as file:
            server = subprocess.Popen([*COMMAND, "label", site, "--port", str(port)], stdout=file, stderr=file)
        try:
            while "Uvicorn running" not in log.read_text():
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            for number, scan in enumerate(scans):
                served, alone = [], []
                for repeat in range(4):
                    started = time.perf_counter()
                    client.open(f"http://127.0.0.1:{port}/infer/refiner?image={number}&output=image", b"").read()
                    served.append(time.perf_counter() - started)
                    alone.append(
                        measure(*COMMAND, "segment", scan, "--out", f"{scratch}/{number}-{repeat}.nii.gz").seconds
                    )
                ours, theirs = median(served[1:]), median(alone[1:])
                print(
                    f"{scan.name}: MONAI Label {ours:.2f} s, segment {theirs:.2f} s, {ours / theirs:.2f} times as long"
                )
        finally:
            server.kill()
            server.wait()


if __name__ == "__main__":
    main()
