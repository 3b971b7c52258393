"""The logic of the public methods, for a service or a cluster, as `Steps` that any driver can run."""
