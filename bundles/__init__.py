"""The MONAI bundles. A wheel carries them as `fedpipeline.bundles`."""
