"""A running `cloakroom serve`."""

import contextlib
import re
import subprocess
import threading

PROTOCOLS = ["http", "postgres", "flight"]


class Gateway:
    """Serves the home of `cr`. A protocol that the options do not name gets a free loopback port."""

    def __init__(self, cr, *options):
        self.cr = cr
        free = [word for name in PROTOCOLS if f"--{name}" not in options for word in [f"--{name}", "127.0.0.1:0"]]
        self.process = cr.start("serve", *free, *options)
        self.log = ""
        settled = threading.Event()
        self.reader = threading.Thread(target=self._read_log, args=[settled], daemon=True)
        self.reader.start()
        if not settled.wait(60) or "ready" not in self.log.splitlines():
            self.kill()
            raise RuntimeError(f"the gateway did not start:\n{self.log}")
        addresses = dict(re.findall(r"^(\w+): listening on (\S+)", self.log, re.MULTILINE))
        ports = {name: int(re.search(r":(\d+)/?$", address)[1]) for name, address in addresses.items()}
        self.url = addresses.get("http")
        self.http_port, self.postgres_port, self.flight_port = map(ports.get, PROTOCOLS)

    def _read_log(self, settled):
        for line in self.process.stderr:
            self.log += line.decode(errors="replace")
            if line == b"ready\n":
                settled.set()
        settled.set()

    def wait(self):
        """The exit code, once it has ended."""
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.kill()
            raise
        self.reader.join()
        for pipe in [self.process.stdin, self.process.stdout, self.process.stderr]:
            with contextlib.suppress(OSError):
                pipe.close()
        return self.process.returncode

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Does not wait for results that a test left unread."""
        self.kill()
        assert "panicked" not in self.log, self.log
