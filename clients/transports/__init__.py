"""Moves bytes between a client and a service, over ZeroMQ or shared memory. Knows no session."""
