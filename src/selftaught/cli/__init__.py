"""The command line. It holds no logic, and imports torch only once a command runs."""

from selftaught.cli.commands import app


def main() -> None:
    app(prog_name="selftaught")
