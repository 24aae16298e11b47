"""`narc run`: the process around a replica, with its log, signals and HTTP server."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import structlog
from prometheus_client import ProcessCollector, disable_created_metrics

from narc import __version__
from narc.config import Config, load_checked
from narc.errors import NarcError
from narc.http.network import Network
from narc.service.gauges import Gauges
from narc.service.metrics import Metrics
from narc.service.replica import Replica
from narc.service.report import Report, report
from narc.service.web import serving

log = structlog.get_logger()


async def serve(config_file: Path) -> None:
    config = load_checked(config_file)
    _set_up_log(config)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    metrics, stop = Metrics(), asyncio.Event()
    async with contextlib.aclosing(Network()) as network:
        replica = Replica(config, os.environ, network, metrics)

        def current() -> Report:
            return report(replica, time.time())

        metrics.registry.register(Gauges(current))
        ProcessCollector(registry=metrics.registry)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, _reload, replica, config_file)
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        async with serving(*config.address, current, metrics.registry):
            log.info("started", version=__version__, listen=config.listen, namespace=config.nomad.namespace)
            await replica.run(stop)
    log.info("stopped; runners keep running")


def _reload(replica: Replica, config_file: Path) -> None:
    try:
        replica.configure(load_checked(config_file))
    except NarcError as error:
        replica.config_error = str(error)
        log.error("reload refused; the old configuration stays in force", error=str(error))
    else:
        replica.config_error = None
        log.info("configuration reloaded")


def _set_up_log(config: Config) -> None:
    on_terminal = sys.stderr.isatty()
    readable = config.log_format == "text" or (config.log_format == "auto" and on_terminal)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            # Plain tracebacks: richer ones show local variables, and some of those are credentials.
            structlog.processors.format_exc_info,
            # repr keeps control characters in a job's name from reaching the terminal.
            structlog.dev.ConsoleRenderer(
                colors=on_terminal, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
            )
            if readable
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(config.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
