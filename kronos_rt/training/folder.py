"""A run's output folder: its record, and the state that lets a killed run go on."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from kronos_rt.errors import ModelError, OptionError
from kronos_rt.io.files import atomic
from kronos_rt.model import sources, storage

FORMAT_VERSION = 1
RECORD, STATE, LOCK = "training.json", "resume.safetensors", ".training.lock"


@dataclass
class Progress:
    """How far a stage has come."""

    step: int = 0
    best_step: int = 0
    best: float | None = None
    seconds: float = 0.0
    tokens: int = 0
    validation: list[dict[str, float]] = field(default_factory=list)


class RunFolder:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path = path
        self.record = {"version": FORMAT_VERSION, **identity, "finished": False}
        self.stages: dict[str, Progress] = {}
        self._saved: dict[str, torch.Tensor] = {}

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Start in an empty folder, or take up this same run where it stopped. Anything else is left untouched."""
        if self.path.is_file():
            raise OptionError(f"`output` must be a folder, and {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise OptionError(f"Another run is training in {self.path} now.") from None
        with lock:
            try:
                self._open()
                yield
            finally:
                (self.path / LOCK).unlink(missing_ok=True)

    def save(self, module: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        """Every stage's progress, with the weights and the optimiser of the last, in one atomic file."""
        tensors = {f"weights/{name}": tensor for name, tensor in module.state_dict().items()}
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in state.items()}
        with atomic(self.path / STATE) as staged:
            save_file(tensors, staged, {"stages": json.dumps(self._stages())})

    def restore(self, module: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        weights: dict[str, torch.Tensor] = {}
        states: dict[int, dict[str, torch.Tensor]] = {}
        while self._saved:
            key, tensor = self._saved.popitem()
            kind, *index, name = key.split("/")
            (weights if kind == "weights" else states.setdefault(int(index[0]), {}))[name] = tensor
        module.load_state_dict(weights)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": states})

    def finish(self) -> dict[str, Any]:
        self.record |= {"finished": True, "stages": self._stages()}
        storage.write_json(self.path / RECORD, self.record)
        (self.path / STATE).unlink(missing_ok=True)
        return self.record

    def _stages(self) -> dict[str, Any]:
        return {name: asdict(progress) for name, progress in self.stages.items()}

    def _open(self) -> None:
        # A killed write leaves its staging folder behind.
        staging = [
            leftover
            for file in map(Path, (RECORD, STATE, *sources.FILES))
            for leftover in (self.path / file.parent).glob(f".{file.name}.*/")
        ]
        if (self.path / RECORD).exists():
            self._check_same_run(storage.read_json(self.path / RECORD))
            self._read_state()
        elif any(entry.name != LOCK and entry not in staging for entry in self.path.iterdir()):
            raise OptionError(f"{self.path} is not empty, and training would write over it. Name a new `output`.")
        else:
            storage.write_json(self.path / RECORD, self.record)
        for leftover in staging:
            shutil.rmtree(leftover)

    def _check_same_run(self, earlier: dict[str, Any]) -> None:
        if earlier.get("version") != FORMAT_VERSION:
            raise ModelError(
                f"{self.path / RECORD} has format version {earlier.get('version')}; this release reads "
                f"{FORMAT_VERSION}. Upgrade kronos-rt, or name a new `output`."
            )
        if earlier.get("finished"):
            raise OptionError(f"{self.path} holds a finished run. To train on, give it to --from with a new `output`.")
        recipe = earlier.get("recipe", {})
        changes = [
            f"`{name}` {recipe.get(name)}" for name, now in self.record["recipe"].items() if recipe.get(name) != now
        ]
        changes += [f"other {name}" for name in ("bars", "weights") if earlier.get(name) != self.record[name]]
        if changes:
            raise OptionError(
                f"{self.path} holds an unfinished run that had {changes[0]}. Repeat that run's command to resume it, "
                "delete the folder, or name a new `output`."
            )

    def _read_state(self) -> None:
        file = self.path / STATE
        if not file.exists():
            return
        try:
            with safe_open(file, "pt") as stored:
                names = stored.keys()
                self._saved = {name: stored.get_tensor(name).clone() for name in names}
                self.stages = {name: Progress(**kept) for name, kept in json.loads(stored.metadata()["stages"]).items()}
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{file} is damaged ({error}). Delete it to start this run again.") from error
