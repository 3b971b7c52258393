"""The banks that stored and future particles are projected with."""

from collections.abc import Callable

from persist.compute.bank import Bank
from persist.errors import InputError
from persist.limits import MAX_BANKS
from persist.service.store.tables import StoreState


def get_bank_key(bank: Bank) -> int:
    """Returns a bank's version as the word that stands for it in records."""
    return int.from_bytes(bytes.fromhex(bank.version), "big", signed=True)


class BankTable:
    """The initial bank is never evicted, so that a restart followed by the same swaps can accept every replay."""

    def __init__(self, initial_bank: Bank, state: StoreState) -> None:
        self._state = state
        self._initial_key = get_bank_key(initial_bank)
        self.current = initial_bank
        self.by_key = {self._initial_key: initial_bank}  # least recently set first
        state.bank_key = self._initial_key

    def find_key(self, version: str) -> int | None:
        return next((key for key, bank in self.by_key.items() if bank.version == version), None)

    def set_current(self, bank: Bank, is_needed: Callable[[int], bool]) -> None:
        """Accept particles with `bank` from now on. A full table evicts a bank whose key is not needed."""
        key = get_bank_key(bank)
        if key not in self.by_key and len(self.by_key) >= MAX_BANKS:
            unneeded_keys = (old for old in self.by_key if old != self._initial_key and not is_needed(old))
            evicted_key = next(unneeded_keys, None)
            if evicted_key is None:
                raise InputError(f"stored particles still need {MAX_BANKS} banks; let the consumers catch up")
            del self.by_key[evicted_key]
        self.current = self.by_key.pop(key, bank)
        self.current.time_unit = bank.time_unit  # the version covers only the matrices
        self.by_key[key] = self.current
        self._state.bank_key = key
