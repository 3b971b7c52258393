"""Clients of a cluster. Each holds one connection, and so one session, for each shard."""
