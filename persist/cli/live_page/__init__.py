"""The two sources of events for the page of `persist view`: a file, or a service."""
