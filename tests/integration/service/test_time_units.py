"""A service refuses a producer and a bank whose time units differ, whichever comes second."""

import numpy as np
import pytest

import persist
from persist.clients import Consumer, Producer, set_bank, status
from persist.data.matrices import attach_time_unit

HINT = "bank make --time-unit us"


def make_bank(time_unit):
    return attach_time_unit(np.eye(3), time_unit)


def test_producer_in_other_unit_is_refused(client_args):
    set_bank(client_args["address"], make_bank("s"))
    assert status(client_args["address"])["bank_time_unit"] == "s"
    with pytest.raises(persist.Refused, match=HINT):
        Producer(**client_args, time_unit="us")
    set_bank(client_args["address"], np.eye(3))  # the same matrices, without a unit
    Producer(**client_args, time_unit="us").close()


def test_bank_in_other_unit_is_refused(client_args):
    with Producer(**client_args, time_unit="us") as producer:
        version = producer.bank_version
        with pytest.raises(persist.Refused, match=f"{producer.id}.*{HINT}"):
            producer.set_bank(make_bank("s"))
        assert status(client_args["address"])["bank_version"] == version
        assert producer.set_bank(make_bank("us")) != version


def test_table_declares_unit_of_stream(client_args):
    set_bank(client_args["address"], make_bank("ns"))
    epoch_ns = 1_700_000_000_000_000_001
    with Consumer(**client_args) as consumer, Producer(**client_args, t0="first") as producer:
        with pytest.raises(persist.Refused, match=HINT):
            producer.push({"t [us]": [5], "x": [1], "y": [2]})
        assert (producer.position, producer.t0) == (0, None)
        producer.push({"toa_ns": [epoch_ns, epoch_ns + 2], "x": [1, 3], "y": [2, 4], "polarity": [1, 0]})
        block = consumer.receive(10)
        with pytest.raises(persist.InputError, match="time column is in us"):
            producer.push({"t [us]": [5], "x": [1], "y": [2]})
    assert block.projections[:, 0].tolist() == [[1, 2, 0], [3, 4, 2]]
    assert (block.t0, block.time_unit, block.polarity.tolist()) == (epoch_ns, "ns", [1, -1])


def test_float32_producer_refuses_to_merge_times(serve):
    address = serve(make_bank(None), dtype="float32", backend="cpu").address
    with Producer(address) as producer:
        for particles in (np.array([1, 2, 1.7e9 + 0.5]), np.full((2, 3), 1.7e9 + 0.5)):
            with pytest.raises(persist.InputError, match="would round"):
                producer.push(particles)
        assert producer.position == 0
