"""What the commands print and write: text, tables, progress bars, logs and recordings."""
