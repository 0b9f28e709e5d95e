"""The engine over a bundle's stages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kronos_rt.backends.bundle.stages import BundleStages
from kronos_rt.engine.core import Engine
from kronos_rt.engine.job import Rollout, Sampling, Window
from kronos_rt.engine.rollout import Progress
from kronos_rt.engine.session import Capacity, Session


class _FittedCapacity(Capacity):
    """A graph attends over the whole of a cache, so a longer one than a job needs is slower, and rounds otherwise."""

    def holds(self, other: Capacity) -> bool:
        return super().holds(other) and (self.history, self.horizon) == (other.history, other.horizon)


class BundleEngine(Engine):
    """Knows the bundle's limits."""

    stages: BundleStages

    def __init__(self, stages: BundleStages, backend: str) -> None:
        super().__init__(stages, backend)
        self.manifest, self.max_lookback = stages.manifest, stages.manifest.limits.lookback

    def forecast(
        self, windows: Sequence[Window], uniforms: np.ndarray, sampling: Sampling, progress: Progress | None = None
    ) -> Rollout:
        # Here, since whether a chunk of the job would pass the limit depends on the memory budget.
        self.stages.require(*uniforms.shape[1:3])
        return super().forecast(windows, uniforms, sampling, progress)

    @contextmanager
    def _session(self, room: Capacity) -> Iterator[Session]:
        # TensorRT's caches have one length anyway.
        with super()._session(_FittedCapacity(*room) if self.backend == "onnx" else room) as session:
            yield session
