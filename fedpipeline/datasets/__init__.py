"""From folders to cases and subjects: names, layouts, the choice of series, splits and their checks."""
