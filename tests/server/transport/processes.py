"""Start the installed programs, capture their output, and kill them on exit."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from server.transport.toy_federation import TIMEOUT_SECONDS, wait_until

BIN_DIRECTORY = Path(sys.executable).parent


class ManagedProcess:
    def __init__(self, command: list[str], output_path: Path, environment: dict[str, str]) -> None:
        self.command = command
        self._output_path = output_path
        with output_path.open("wb") as file:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self._output_path.read_text(encoding="utf-8", errors="replace")

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def get_listening_ports(self) -> list[int]:
        connections = psutil.Process(self.process.pid).net_connections()
        return [socket.laddr.port for socket in connections if socket.status == psutil.CONN_LISTEN]

    def wait_for_output(self, text: str, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        wait_until(lambda: text in self.output or not self.is_running, timeout_seconds)
        assert text in self.output, self.output

    def wait_for_exit(
        self, timeout_seconds: float = 3 * TIMEOUT_SECONDS, expected_status: int = 0
    ) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_seconds)
        assert self.process.poll() == expected_status, f"{self.command}\n{self.output}"
        return self.output

    def kill(self) -> None:
        """Kill the program and its descendants with SIGKILL."""
        if self.is_running:
            descendants = psutil.Process(self.process.pid).children(recursive=True)
            os.killpg(self.process.pid, signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            self.process.wait()


class ProcessManager:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._processes: list[ManagedProcess] = []
        self._environment = {
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        } | {
            "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "LGMF_CACHE": "off",
            "FLWR_HOME": str(directory / "flwr"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()

    def start_process(self, name: str, *arguments: object, **environment: str) -> ManagedProcess:
        output_path = self.directory / f"{len(self._processes):03}-{name}.txt"
        command = [str(BIN_DIRECTORY / name), *map(str, arguments)]
        self._processes.append(
            ManagedProcess(command, output_path, self._environment | environment)
        )
        return self._processes[-1]
