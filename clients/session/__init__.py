"""The clients' side of the protocol, as state machines with no socket and no clock.

Messages and the current time go in; frames and events come out.
"""
