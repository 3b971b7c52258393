"""`set_bank`: changes a service's bank."""

import contextlib

from numpy.typing import ArrayLike

from persist.clients.blocking import run_blocking
from persist.clients.operations.bank import BankUploader
from persist.clients.transports.curve import read_curve_keys
from persist.clients.waiting import parse_timeout
from persist.protocol.address import validate_address
from persist.protocol.keys import KeyPath


def set_bank(
    address: str | None,
    bank: ArrayLike,
    *,
    key: KeyPath | None = None,
    service_key: KeyPath | None = None,
    timeout: float | None = 30,
) -> str:
    """Sets the bank for every particle that the service accepts from now on. Returns its version."""
    seconds = parse_timeout(timeout)
    uploader = BankUploader(validate_address(address), read_curve_keys(key, service_key))
    with contextlib.closing(uploader):
        return run_blocking(uploader.upload(bank, seconds))
