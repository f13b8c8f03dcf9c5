"""`--cards`: runs the command once for each rank, through torchrun's launcher."""

import logging
import os
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import typer

from ..devices.stack import require_concurrent_collectives
from ..errors import Error, OptionError

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def is_first() -> bool:
    """Whether this process is rank 0, the one that prints and writes files."""
    return os.environ.get("RANK", "0") == "0"


def _launch(cards: int) -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // cards)))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.disable(logging.CRITICAL)  # a rank that fails says why itself
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, cards, run_id=uuid.uuid4().hex, max_restarts=0, **meeting)  # type: ignore[arg-type]
    try:
        elastic_launch(config, sys.executable)("-m", "sd_npu", *sys.argv[1:])
    except SignalException as stop:  # the launcher has ended the ranks
        raise typer.Exit(128 + stop.sigval) from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise Error(f"rank {rank} was killed by {failure.signal_name()}; memory may have run out") from None
        raise typer.Exit(failure.exitcode) from None


def _launch_patiently(cards: int) -> None:
    """Launches the ranks, passes signals on to them, and waits for them to end.

    The launcher runs on another thread: on the main one, it would kill the ranks half a minute after a signal.
    """
    import psutil

    def pass_on(number: int, _: object) -> None:
        if not (ranks := psutil.Process().children()):
            os._exit(128 + number)
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    for number in ENDING_SIGNALS:
        signal.signal(number, pass_on)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_launch, cards).result()


def as_ranks(cards: int | None, device: str, shard_weights: bool = False, end_themselves: bool = False) -> int:
    """Returns the number of ranks, or launches them if --cards asks for several and none is running.

    A process that launches the ranks does not return: it exits when they end.
    """
    started = int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else None
    if started is not None and cards not in (None, started):
        raise OptionError(f"--cards is {cards}, but torchrun has started {started} ranks")
    if (started or cards or 1) > 1 and ":" in device:
        raise OptionError(f"each rank takes a card of its own: give --device {device.partition(':')[0]}")
    if shard_weights and (started or cards or 1) == 1:
        raise OptionError("--shard-weights shares the weights among --cards 2 or more")
    if shard_weights:
        require_concurrent_collectives()
    if started is None and (cards or 1) > 1:
        (_launch_patiently if end_themselves else _launch)(cards or 1)
        raise typer.Exit
    return started or 1
