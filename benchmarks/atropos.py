"""The peer: ANTs Atropos from file to mask. Run it with the Python of an environment that has antspyx."""

import sys

import ants

scan, out = sys.argv[1:]
image = ants.image_read(scan)
if image.dimension == 4:
    image = ants.slice_image(image, 3, 0)
brain = image.new_image_like((image.numpy() > 0).astype("float32"))
ants.image_write(ants.atropos(a=image, x=brain, i="kmeans[3]", m="[0.2,1x1x1]")["segmentation"], out)
