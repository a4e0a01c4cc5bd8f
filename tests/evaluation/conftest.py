"""Fixtures for the tests of backends."""

import time

import psutil
import pytest


@pytest.fixture
def wait_until():
    """Polls a condition, and fails the test if it stays false for 30 seconds."""

    def poll_condition(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return poll_condition


@pytest.fixture
def is_running():
    """Tells whether a process id belongs to a process that is not a zombie."""

    def check_process(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return check_process
