"""The synthesiser: random clinical scans of known anatomy, for every network that is shipped.

`sources` reads a head, `anatomy` poses and ages it, `contrast` paints it, and `scanner` acquires it.
"""
