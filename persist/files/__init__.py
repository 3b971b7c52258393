"""Reads particles, banks and masks from files, and writes results to files, in bounded memory."""

from persist.files.bank import read_bank
from persist.files.calibration import read_calibration
from persist.files.mask import Mask, read_mask
from persist.files.npy_writer import NpyWriter, recover
from persist.files.particle_file import ParticleFile, open_particles

__all__ = [
    "Mask",
    "NpyWriter",
    "ParticleFile",
    "open_particles",
    "read_bank",
    "read_calibration",
    "read_mask",
    "recover",
]
