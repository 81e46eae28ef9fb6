"""The MONAI transforms that the bundles' configs name."""
