"""Transports move bytes between clients and the store or the dispatcher."""
