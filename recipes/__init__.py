"""How the weights in the package are made. The package itself uses nothing here."""
