"""The ZeroMQ transport: the service's address, --pull and --pub."""
