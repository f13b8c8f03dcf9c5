"""`Parallel`. Free of torch, like the other options."""

from dataclasses import dataclass, field

from ..errors import OptionError


@dataclass(frozen=True)
class Parallel:
    """How `accelerate(pipe, parallel=...)` shares a step among ranks. The degrees multiply to the world size.

    Args:
        ulysses: Splits the tokens, and for attention the heads. It sends the least.
        ring: Splits the tokens, and passes keys and values round while attention computes.
        batch: Splits the batch, or the two calls of classifier-free guidance.
        timeout: Seconds that a rank waits for another. It must cover a compile.
        shard_weights: Each rank keeps a shard of the weights, and gathers a block just ahead of its use.
    """

    ulysses: int = 1
    ring: int = 1
    batch: int = 1
    timeout: float = field(default=900, kw_only=True, repr=False)
    shard_weights: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("ulysses", "ring", "batch"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise OptionError(f"Parallel({name}={value!r}) must be a whole number, 1 or more")
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < 1e7:
            raise OptionError(f"Parallel(timeout={self.timeout!r}) must be a positive number of seconds")
        if type(self.shard_weights) is not bool:
            raise OptionError(f"Parallel(shard_weights={self.shard_weights!r}) must be True or False")

    def __repr__(self) -> str:
        sharding = ", shard_weights=True" * self.shard_weights
        return f"Parallel(ulysses={self.ulysses}, ring={self.ring}, batch={self.batch}{sharding})"

    @property
    def weight_shares(self) -> int:
        """How many ranks the weights are sharded among.

        They are the ranks that share tokens, since the others may be given other calls; if none do, those of the batch.
        """
        return 1 if not self.shard_weights else self.ulysses * self.ring if self.ranks > self.batch else self.batch

    @property
    def ranks(self) -> int:
        return self.ulysses * self.ring * self.batch
