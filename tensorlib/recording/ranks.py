"""Which process of a distributed job this is, before torch has been told."""

import os


def ranks_in_environment() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun or Slurm gives them."""
    rank, ranks = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", ""), os.environ.get("WORLD_SIZE", "")
    own = int(rank) if rank.isdecimal() else 0
    return own, max(int(ranks) if ranks.isdecimal() else 1, own + 1)
