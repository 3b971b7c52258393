"""Feeds a camera's network stream into the service. Usage: python live_camera.py CAMERA_IP CAMERA_PORT [ADDRESS]

The camera's side is DV's TCP server output, or dv-processing's `NetworkWriter`. Needs `pip install dv-processing`.
"""

import sys
import time

import dv_processing as dv
import numpy as np

from persist.clients import Producer

POLL_INTERVAL_SECONDS = 0.001

camera = dv.io.NetworkReader(sys.argv[1], int(sys.argv[2]))
address = sys.argv[3] if len(sys.argv) > 3 else None
event_count = 0
with Producer(address, sensor=camera.getEventResolution(), time_unit="us") as producer:
    while True:
        is_connected = camera.isRunning()  # read first, so that the events before a disconnection are drained
        batch = camera.getNextEventBatch()
        if batch is not None:
            events = batch.numpy()
            particles = np.rec.fromarrays(
                [events["x"], events["y"], events["timestamp"], events["polarity"]], names="x,y,t,p"
            )
            producer.push(particles)
            event_count += len(particles)
        elif is_connected:
            time.sleep(POLL_INTERVAL_SECONDS)
        else:
            break
print(f"sent {event_count} events")
