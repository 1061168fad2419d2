"""The processes of one training run or comparison, and each one's device."""

import contextlib
import contextvars
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from attnzoo.utils.devices import as_device
from attnzoo.utils.progress import track

_T = TypeVar("_T")
_R = TypeVar("_R")

# How many items a thread takes between two meetings of the processes.
_ROUND = 8
_LONGEST_WAIT = datetime.timedelta(days=30)

_alone = contextvars.ContextVar("alone", default=False)


class Processes:
    """Accelerate only joins the processes. Its Accelerator would fix one device and precision for good."""

    def __init__(self, device: str | None) -> None:
        self.device, self.rank, self.count = as_device(device), 0, 1
        import accelerate  # which takes a second

        launched = distributed.is_initialized() or accelerate.utils.get_cpu_distributed_information().world_size > 1
        if launched and not _alone.get():
            if self.device.type != "cpu" and self.device.index is not None:
                raise ValueError(
                    f"Each process takes its own GPU, so they cannot all use {self.device}. "
                    f"Pass --device {self.device.type}, and choose GPUs with CUDA_VISIBLE_DEVICES."
                )
            state = accelerate.PartialState(cpu=self.device.type == "cpu")
            self.rank, self.count = state.process_index, state.num_processes
            self.device = self.device if self.device.type == "cpu" else state.device
        self.is_main = self.rank == 0

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Each process does work of its own. A training run that starts inside does not look for the others."""
        token = _alone.set(True)
        try:
            with self.on_device():
                yield
        finally:
            _alone.reset(token)

    def meet(self, work: Callable[[], _R]) -> list[_R]:
        """Run `work` in every process, however long it takes, and give each all the results, or the first error."""
        group = _patient_group(distributed.group.WORLD) if self.count > 1 else None
        return self._gather(work, group)

    def from_main(self, work: Callable[[], _R]) -> _R:
        """Like `meet`, for work that only the main process does."""
        return self.meet(lambda: [work()] if self.is_main else [])[0][0]

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Make the device the current one, so that pinned memory and kernels leave GPU 0 alone."""
        if self.device.type == "cpu" or self.device.index is None:
            return contextlib.nullcontext()
        return torch.accelerator.device_index(self.device.index)

    def replicate(self, network: nn.Module, all_used: bool) -> nn.Module:
        """`network` on the device, as a module whose gradients are averaged over the processes."""
        network.to(self.device)
        if self.count == 1:
            return network
        if self.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(network)
        devices = None if self.device.type == "cpu" else [self.device]
        return nn.parallel.DistributedDataParallel(network, devices, find_unused_parameters=not all_used)

    def wait(self) -> None:
        if self.count > 1:
            distributed.barrier()

    def mean(self, value: Tensor) -> float:
        total = value.detach().clone()
        if self.count > 1:
            distributed.all_reduce(total)
        return total.item() / self.count

    def map(self, work: Callable[[_T], _R], items: Sequence[_T], label: str = "", threads: int = 1) -> list[_R]:
        """Share out `work`, and give each process all the results, or the first error.

        The processes meet after every few items, so none waits long enough to time out, however many there are.
        """
        results: list[_R] = []
        size = self.count * threads * _ROUND
        with ThreadPoolExecutor(threads) as pool:
            for start in track(range(0, len(items), size), label, bool(label) and self.is_main):
                batch = items[start : start + size]
                mine = (pool.map if threads > 1 else map)(work, batch[self.rank :: self.count])
                shares: list[list[_R]] = self._gather(functools.partial(list, mine))
                results += (shares[place % self.count][place // self.count] for place in range(len(batch)))
        return results

    def _gather(self, work: Callable[[], _R], group: distributed.ProcessGroup | None = None) -> list[_R]:
        if self.count == 1:
            return [work()]
        mine: _R | Exception
        try:
            mine = work()
        except Exception as error:  # the others must not be left waiting
            mine = error
        shares: list[Any] = [None] * self.count
        distributed.all_gather_object(shares, mine, group)
        for share in shares:
            if isinstance(share, Exception):
                raise share
        return shares


@functools.cache
def _patient_group(world: distributed.ProcessGroup | None) -> distributed.ProcessGroup:
    """The processes of `world` again, without its limit of a few minutes on a wait."""
    return cast(distributed.ProcessGroup, distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT))
