"""Programs that tests start on loopback."""

import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

PATIENCE = 300  # seconds; only a failing test waits this long


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def serving(command, ready_url, log, **options):
    """Run `command` until the block ends, entering it once `ready_url` answers."""
    with log.open("w") as output:
        process = subprocess.Popen([str(part) for part in command], stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + PATIENCE
        while not _answers(ready_url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
