"""Parses delimited text tables with `np.loadtxt`, one chunk at a time."""
