"""The command line. It holds no logic, and imports torch only once a command runs."""

from selftaught.cli.application import app


def main() -> None:
    """Run the `selftaught` command."""
    app(prog_name="selftaught")
