"""Which part of the stream belongs to this process."""

from typing import NamedTuple

import torch.distributed as dist

from tileconv._sampling import arguments

_MOST_REPLICAS = 2**31


class Shard(NamedTuple):
    rank: int
    num_replicas: int

    def length(self, position_count: int) -> int:
        """Every rank takes as many positions, so the last few wrap round to the start."""
        return -(-position_count // self.num_replicas)


def current_shard() -> Shard:
    if dist.is_available() and dist.is_initialized():
        return Shard(dist.get_rank(), dist.get_world_size())
    return Shard(0, 1)


def fixed_shard(rank: int | None, num_replicas: int | None) -> Shard | None:
    """None if neither is given: Lightning starts its process group after users make samplers."""
    if rank is None and num_replicas is None:
        return None
    current = current_shard()
    if num_replicas is None:
        num_replicas = current.num_replicas
    num_replicas = arguments.integer("num_replicas", num_replicas, 1, _MOST_REPLICAS)
    if rank is None:
        if num_replicas > current.num_replicas:
            raise ValueError(
                f"num_replicas is {num_replicas}, but torch.distributed has "
                f"{current.num_replicas}: pass rank too, or call init_process_group first"
            )
        rank = current.rank if num_replicas > 1 else 0
    return Shard(arguments.integer("rank", rank, 0, num_replicas - 1), num_replicas)
