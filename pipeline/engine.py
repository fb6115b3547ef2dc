"""Choosing where batches are made."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cached_property

import torch

from warpfeed.batch import Request, Result
from warpfeed.bundler import Bundler
from warpfeed.cache import Cache, Place
from warpfeed.cpu_engine import run_on_cpu
from warpfeed.dali import Dali
from warpfeed.datasets.source import Source
from warpfeed.gpu_engine import run_on_gpu, run_once_on_gpu
from warpfeed.helpers import Helpers
from warpfeed.ops.cuda import fork
from warpfeed.ops.cuda.gpu import find_gpu
from warpfeed.reader import Aids
from warpfeed.recipe import Recipe
from warpfeed.timings import Timings

Device = torch.device | str | int | None


class Engine:
    """A cache and DALI serve a GPU. Without one, they change nothing."""

    def __init__(
        self, device: Device, cache: Place | None = None, cache_bytes: int | None = None, dali: bool = False
    ) -> None:
        self.gpu = find_gpu(device)
        if self.gpu:
            self.gpu.check_process()
            fork.register_resource(self)
        self.cache = Cache(self.gpu, cache, cache_bytes) if self.gpu and cache else None
        self._dali = Dali(self.gpu) if self.gpu and dali else None
        self._helpers: list[Helpers] = []  # left by a pass that ran to its end, for the next one
        self.device = self.gpu.device if self.gpu else torch.device("cpu")

    @cached_property
    def _bundler(self) -> Bundler:
        assert self.gpu
        return Bundler(self.gpu)

    def run(
        self, source: Source, recipe: Recipe, requests: Iterable[Request], batch_size: int, timings: Timings
    ) -> Generator[Result, None, None]:
        """A result for each request, in order. An error is raised where its batch would have come."""
        if not self.gpu:
            yield from run_on_cpu(source, recipe, requests, batch_size, timings)
            return
        self.gpu.check_process()
        helpers = self._helpers.pop() if self._helpers else Helpers()
        aids = Aids(helpers, self.cache, self._dali)
        results = run_on_gpu(self.gpu, source, recipe, requests, self._bundler, aids, timings)
        try:
            for result in fork.register_resource(results):
                yield result
                self.gpu.check_process()
        except BaseException:
            if not fork.is_inherited(self):
                results.close()
                helpers.close()
            raise
        self._helpers.append(helpers)

    def run_once(self, source: Source, recipe: Recipe, request: Request) -> Result:
        if self.gpu:
            with closing(Helpers()) as helpers:
                return run_once_on_gpu(self.gpu, source, recipe, request, Aids(helpers))
        [result] = run_on_cpu(source, recipe, [request], len(request.indices), Timings())
        return result
