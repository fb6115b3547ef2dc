"""How many samples and steps each rank takes in the loader's own order."""

from typing import NamedTuple

import numpy as np

from warpfeed.ops.ragged import Ints


class Partition(NamedTuple):
    """One rank's part of an epoch."""

    total: int
    rank: int
    world_size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    even_batches: bool | None

    @property
    def deals_batches(self) -> bool:
        """Whether ranks take whole batches in turn. Otherwise they take single samples."""
        return bool(self.even_batches) and self.world_size > 1

    def check_equal_steps(self) -> None:
        """Raise ValueError if the default cannot give each sample once and all ranks equal steps."""
        step_count, min_sample_count = self._count_max_steps(), self.total // self.world_size
        if (
            self.even_batches is None
            and not (self.shuffle or self.drop_last)
            and min_sample_count < step_count
        ):
            raise ValueError(
                f"{self.total:,} samples in order with batch_size={self.batch_size} cannot give each of "
                f"{self.world_size} ranks {step_count:,} steps and each sample once. Pass "
                "even_batches=True to fill the last step from sample 0 on, or even_batches=False to let "
                "some ranks take a step fewer."
            )

    def count_samples(self) -> int:
        if self.deals_batches:
            return self.count_steps() * self.batch_size
        is_padded = self.shuffle and self.even_batches is not False
        return len(range(0 if is_padded else self.rank, self.total, self.world_size))

    def count_steps(self) -> int:
        if self.drop_last:
            return self.total // (self.world_size * self.batch_size)
        max_steps = self._count_max_steps()
        if self.deals_batches or max_steps <= self.count_samples():
            return max_steps
        return -(-self.count_samples() // self.batch_size)

    def compute_step_bounds(self) -> list[int]:
        """Return where each step starts among the rank's samples, and where the last one ends."""
        sample_count, step_count = self.count_samples(), self.count_steps()
        if self.drop_last:
            return list(range(0, step_count * self.batch_size + 1, self.batch_size))
        starts = list(range(0, sample_count, self.batch_size))
        if len(starts) < step_count:  # other ranks take a step more, for the one sample that they have more
            starts.append(sample_count - 1)
        return [*starts, sample_count]

    def compute_epoch_positions(self) -> Ints:
        """Return the rank's positions in the epoch's order. Those from `total` on wrap around."""
        run_length = self.batch_size if self.deals_batches else 1
        runs, offsets = np.divmod(np.arange(self.count_samples()), run_length)
        return np.asarray((runs * self.world_size + self.rank) * run_length + offsets)

    def compute_contiguous_positions(self) -> Ints:
        """Return as many positions in one run, so that ranks read different shards."""
        count, (quotient, remainder) = self.count_samples(), divmod(self.total, self.world_size)
        first = self.rank * quotient + min(self.rank, remainder)
        return max(min(first, self.total - count), 0) + np.arange(count)

    def _count_max_steps(self) -> int:
        return -(-self.total // (self.world_size * self.batch_size))
