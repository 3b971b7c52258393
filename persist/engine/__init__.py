"""`persist.Engine`: computation in the caller's process."""
