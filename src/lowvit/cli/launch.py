"""Start the current command on several processes, through torchrun."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from lowvit import devices, distributed, signals
from lowvit.cli.config import GENERAL
from lowvit.errors import LowvitError, first_line

Processes = Annotated[int, Parameter(group=GENERAL, help="Processes to start on this machine: one for each GPU.")]
_FREE_MEMORY = (
    "Stop other programs on this device, or set CUDA_VISIBLE_DEVICES to another GPU, or to nothing for the CPU."
)


def launch(processes: int, nodes: int = 1, node: int = 0, address: tuple[str, int] | None = None) -> None:
    devices.check_enough_for(processes)
    options = [f"--nproc-per-node={processes}", f"--signals-to-handle={','.join(n.name for n in signals.heeded())}"]
    if address:
        options += [
            f"--nnodes={nodes}",
            f"--node-rank={node}",
            f"--master-addr={address[0]}",
            f"--master-port={address[1]}",
        ]
    else:
        options += ["--standalone", "--local-addr=127.0.0.1"]
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // processes, 1)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # each rank explains its own failure
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "--", "lowvit", *sys.argv[1:]]))
    except SignalException as error:
        signals.ignore()
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise LowvitError(
                f"Rank {rank} was killed by {failure.signal_name()}. Run the command again to continue."
            ) from error
        sys.exit(failure.exitcode)


def on_ranks(processes: int, work: Callable[[], int | None], backend: str | None = None) -> int | None:
    """Do ``work`` here, as a rank if torchrun started this process, or else on ``processes`` new ranks."""
    if processes < 1:
        raise LowvitError(f"--nproc must be at least 1, not {processes}.")
    if processes > 1 and "RANK" not in os.environ:
        launch(processes)
        return None
    try:
        with distributed.joined(backend), devices.when_memory_runs_out("running the model", _FREE_MEMORY):
            return work()
    except RuntimeError as error:
        signals.check()
        if not isinstance(error, DistError) and "gloo" not in str(error).lower():
            raise
        raise LowvitError(
            f"Lost contact with another rank: {first_line(error)}. Run the command again to continue."
        ) from error
