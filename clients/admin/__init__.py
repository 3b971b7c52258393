"""Administrative requests, which need no session. Separate modules, since `status` must not load NumPy."""
