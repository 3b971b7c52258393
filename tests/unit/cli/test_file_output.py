"""Failures of the file system while commands write recordings, keys and plots."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import persist
from persist.cli.app import build_root_command
from persist.cli.output.recording import Recording, RowLayout

LAYOUT = RowLayout(2, np.dtype(float))


def test_unwritable_index_is_named_before_recording(working_directory):
    os.mkdir("out.index.jsonl")
    with pytest.raises(persist.Error, match=r"^out\.index\.jsonl is a directory"):
        Recording(Path("out.npy"), LAYOUT, None)
    with pytest.raises(OSError, match=r"too long: 'k+\.index\.jsonl'$"):
        Recording(Path("k" * 240 + ".npy"), LAYOUT, None)
    assert sorted(os.listdir()) == ["bank.npy", "in.npy", "out.index.jsonl"]


def test_recording_commit_syncs_both_directory_entries(working_directory, monkeypatch):
    synced_listings = []

    def record_directory_sync(descriptor):
        if os.path.isdir(descriptor):
            synced_listings.append(set(os.listdir(descriptor)))

    monkeypatch.setattr(os, "fsync", record_directory_sync)
    Recording(Path("out.npy"), LAYOUT, None).commit()
    assert {"out.npy", "out.index.jsonl"} <= synced_listings[-1]


def test_keygen_on_read_only_file_system_names_key(working_directory, monkeypatch):
    def raise_read_only(path, mode):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system", path)

    monkeypatch.setattr(os, "mkdir", raise_read_only)
    with pytest.raises(OSError, match=r"Read-only file system: 'k\.key_secret'$"):
        build_root_command()(["keygen", "k"], standalone_mode=False)


def test_failed_plot_preserves_existing_file(working_directory, monkeypatch):
    pytest.importorskip("matplotlib")

    def write_until_disk_is_full(motion, path):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("persist.cli.output.motion_figures.save_window_plot", write_until_disk_is_full)
    Path("old.png").write_text("old")
    arguments = ["motion", "in.npy", "--hot-pixels", "keep", "--plot", "old.png"]
    with pytest.raises(OSError, match=r"No space left on device: 'old\.png'"):
        build_root_command()(arguments, standalone_mode=False)
    assert Path("old.png").read_text() == "old"
    assert sorted(os.listdir()) == ["bank.npy", "in.npy", "old.png"]
