"""The control plane, in Python and without sockets: sessions, handshakes, requests and bank swaps."""
