"""Starting MONAI Label's stock `monaibundle` app on a site's folder, in an environment of its own."""
