"""Several devices. JAX fixes its devices when it starts, so each test runs a script afresh."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jkr

SCRIPT = Path(__file__).with_name("sharded.py")


def start(devices, *arguments):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    settings["PYTHONPATH"] = str(Path(jkr.__file__).parents[1])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | settings)


def finish(*processes):
    try:
        assert [each.wait(600) for each in processes] == [0] * len(processes)
    finally:
        for each in processes:
            each.kill()


@pytest.mark.parametrize("check", ["queries", "shares", "training"])
def test_four_devices(check):
    finish(start(4, SCRIPT, check))


def test_arrays_stay_on_their_device():
    finish(start(2, SCRIPT.with_name("two_devices.py")))


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    finish(*(start(1, SCRIPT, "hosts", port, rank) for rank in range(2)))


def test_a_wrong_mesh_is_named():
    with pytest.raises(TypeError, match="mesh"):
        jkr.kernel_estimate([0, 1], [0, 1], 0.5, 1.0, mesh=jax.devices())
