import signal
import sys

import click

from ..commands.smoke import LONGEST_TIMEOUT


@click.command()
@click.option(
    "--timeout",
    type=click.IntRange(1, int(LONGEST_TIMEOUT)),
    metavar="SECONDS",
    default=900,
    show_default=True,
    help="How long a server may take to start, or to answer one request.",
)
def selftest(timeout: int) -> None:
    """Serve the example model on each backend, test it, and print a report to paste."""
    from ..commands.selftest.selftest import selftest as run

    # Dying of these would leave the server running, so they act as Ctrl-C does.
    fatal = [stop for stop in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(stop) is signal.SIG_DFL]
    for stop in fatal:
        signal.signal(stop, signal.default_int_handler)
    try:
        report = run(timeout)
    finally:
        for stop in fatal:
            signal.signal(stop, signal.SIG_DFL)
    click.echo(str(report))
    sys.exit(0 if report.ok else 1)
