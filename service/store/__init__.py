"""What the service holds: particles, streams, banks, readers' cursors and producers' credit."""
