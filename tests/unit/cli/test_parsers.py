"""Parsing of option values, and their conversion to settings."""

import pytest
import typer

import persist
from persist.cli.app import build_root_command
from persist.cli.options.parsers import parse_selection
from persist.cli.options.serving import create_service_settings
from persist.options import Options
from persist.service import Settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0:64", range(64)), (":9:4", range(0, 9, 4)), ("9, 3,3", [9, 3, 3]), ("0", [0])],
)
def test_parse_selection_accepts_range_or_list(text, expected):
    assert parse_selection(text) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        *((text, "neither") for text in ("", "4:", "-1", "1.5", "3,,7", "0:8:0", "0:4,9")),
        ("5:5", "selects nothing"),
        ("0:99999999999", "largest bank"),
        ("1048576,0", "largest bank"),
    ],
)
def test_parse_selection_rejects_invalid_text(text, expected_message):
    with pytest.raises(typer.BadParameter, match=expected_message):
        parse_selection(text)


def test_serving_options_become_settings():
    settings = create_service_settings(store=0.5, grace=7, drain=0.3, lossy=True)
    assert settings == Settings(store_bytes=1 << 19, grace=7, drain=0.3, lossy=True)


@pytest.mark.parametrize("command", ["serve", "project in.npy -o out.npy"])
def test_lease_and_pause_reach_backend_in_seconds(working_directory, monkeypatch, command):
    def raise_with_options(ring, thread_pool, options):
        raise persist.Error(options)

    monkeypatch.setattr("persist.compute.backends.start_backend", raise_with_options)
    flags = "--transforms bank.npy --max-sms 3 --lease 8 --pause 0.5"
    with pytest.raises(persist.Error) as caught:
        build_root_command()(f"{command} {flags}".split(), standalone_mode=False)
    assert caught.value.args == (Options(max_sms=3, lease=0.008, pause=0.0005),)
