"""Segment a scan in memory, and score it: python examples/segment_and_score.py T1 LABEL"""

import sys

import nibabel as nib

import fedpipeline

scan, label = (nib.load(path) for path in sys.argv[1:])

[result] = fedpipeline.segment(scan)  # with no `out`, nothing is written
if result.problem or result.image is None:
    sys.exit(result.problem)
print(f"White matter: {result.volumes['wm']:.0f} mL")

for name, scores in fedpipeline.evaluate(result.image, label).mean.items():
    print(f"{name}: Dice {scores['dice']:.3f}")
