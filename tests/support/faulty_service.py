"""A script that runs a service whose kernel breaks at SIGUSR1. Arguments: the address and the fault."""

import gc
import signal
import sys

import numpy as np


def run_faulty_service(address, fault):
    from persist.compute.projector import Projector
    from persist.service import Service, Settings
    from tests.support.faults import break_kernel

    with Service(np.ones((5000, 3, 3)), Settings(address)) as service:
        (projector,) = (instance for instance in gc.get_objects() if type(instance) is Projector)
        signal.signal(signal.SIGUSR1, lambda *_: break_kernel(projector, fault))
        print("ready", flush=True)
        service.run()


if __name__ == "__main__":
    run_faulty_service(*sys.argv[1:])
