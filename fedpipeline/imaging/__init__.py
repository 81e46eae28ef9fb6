"""Find, read, conform, slice, restore and write volumes, without torch or MONAI."""
