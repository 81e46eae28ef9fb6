"""ANTs Atropos from file to mask, in its own environment. It prints its seconds without the import."""

import sys
import time

import ants

started = time.perf_counter()
scan, out = sys.argv[1:]
image = ants.image_read(scan)
brain = image.new_image_like((image.numpy() > 0).astype("float32"))
ants.image_write(ants.atropos(a=image, x=brain, i="kmeans[3]", m="[0.2,1x1x1]")["segmentation"], out)
print(time.perf_counter() - started)
