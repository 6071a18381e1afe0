"""The process group of a job. A job without `torch.distributed` has a group of one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch.distributed as dist


@lru_cache(maxsize=1)
def _get_gloo_group(world: Any) -> Any:
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank, the world size, and the `torch.distributed` group (None for the default one)."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @classmethod
    def from_world(cls) -> "ProcessGroup":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    @classmethod
    def for_mining(cls) -> "ProcessGroup":
        """Create a separate gloo group of all processes, so that mining can run concurrently with training."""
        world = cls.from_world()
        if world.size == 1:
            return world
        # A process may wait hours for another to encode. One that dies closes its socket, which is detected at once.
        return cls(world.rank, world.size, dist.new_group(backend="gloo", timeout=timedelta(days=7)))

    @classmethod
    def for_batches(cls) -> "ProcessGroup":
        """Return a cached gloo group of all processes, so that exchanging batch keys does not synchronize a device."""
        world = cls.from_world()
        return world if world.size == 1 else cls(world.rank, world.size, _get_gloo_group(dist.group.WORLD))

    def get_shard_range(self, count: int) -> range:
        """Return this process's contiguous shard of `count` items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def map(self, function: Callable[[Any], Iterable[Any]], items: Any) -> list[Any]:
        """Apply `function` to each process's shard of `items`, and return all the results to every process."""
        shard = self.get_shard_range(len(items))
        results = function(items[shard.start : shard.stop]) if shard else []
        return [result for rank_results in self.gather(results) for result in rank_results]
