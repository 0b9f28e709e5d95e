"""A run's output folder: its record, and the state that lets a killed run go on."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from kronos_rt.errors import ModelError, OptionError
from kronos_rt.io.files import folder_entries
from kronos_rt.io.versioned import StoredFormat
from kronos_rt.model import storage
from kronos_rt.model.manifest import TRAINING_RECORD
from kronos_rt.model.pytorch import torch

FORMAT = StoredFormat(version=1, error=ModelError)
RECORD, STATE, LOCK = TRAINING_RECORD, "resume.safetensors", ".training.lock"


@dataclass
class StageProgress:
    """How far a stage has come. The field names are stored in the run's files.

    Attributes:
        step: the number of steps taken.
        best_step: the step at which the validation loss was lowest.
        best: that loss, coarse plus fine, or None before the first validation.
        seconds: the time spent in steps, without validation.
        tokens: the number of bars trained on.
        validation: the "step", "coarse" and "fine" loss of each validation.
    """

    step: int = 0
    best_step: int = 0
    best: float | None = None
    seconds: float = 0.0
    tokens: int = 0
    validation: list[dict[str, float]] = field(default_factory=list)


class RunFolder:
    """The output folder of one run. Use it inside `claim`.

    Args:
        path: the folder.
        identity: the "recipe", and hashes of the "bars" and the starting "weights". An unfinished run in the folder
            is resumed only if all three are the same. Any other key is only recorded.

    Attributes:
        record: the content of `training.json`.
        stages: the progress of each stage that has begun, in order.
    """

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path = path
        self.record = FORMAT.stamp({**identity, "finished": False})
        self.stages: dict[str, StageProgress] = {}
        self._saved: dict[str, torch.Tensor] = {}

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder, and start a run in it or read where this same run stopped.

        Raises:
            OptionError: if the folder is locked, or holds another run, a finished run or other files. It is left as
                it was.
            ModelError: if the run's files are damaged, or a later release wrote them.
        """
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
                # The file is deleted before the lock is released, because after that another run may hold it.
                # Windows refuses to delete an open file, and there filelock deletes it on release.
                with suppress(PermissionError):
                    (self.path / LOCK).unlink(missing_ok=True)

    def save(self, module: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        """Atomically write the state for resuming: all stages' progress, and the current module and optimiser."""
        tensors = {f"weights/{name}": tensor for name, tensor in module.state_dict().items()}
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in state.items()}
        arrays = {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}
        storage.write_tensors(self.path / STATE, arrays, {"stages": json.dumps(self._stages_as_json())})

    def restore(self, module: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        """Load the state that `claim` read into the last stage's module and optimiser. Call it at most once."""
        weights: dict[str, torch.Tensor] = {}
        states: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in self._saved.items():
            if key.startswith("weights/"):
                weights[key.removeprefix("weights/")] = tensor
            else:
                _, index, name = key.split("/")
                states.setdefault(int(index), {})[name] = tensor
        self._saved = {}  # so that a second copy of the weights does not stay in memory
        module.load_state_dict(weights)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": states})

    def finish(self) -> dict[str, Any]:
        """Mark the run as finished, delete the state for resuming, and return the record."""
        self.record |= {"finished": True, "stages": self._stages_as_json()}
        storage.write_json(self.path / RECORD, self.record)
        (self.path / STATE).unlink(missing_ok=True)
        return self.record

    def _stages_as_json(self) -> dict[str, Any]:
        return {name: asdict(progress) for name, progress in self.stages.items()}

    def _open(self) -> None:
        staging = self._staging_folders()
        if (self.path / RECORD).exists():
            self._check_same_run(storage.read_json(self.path / RECORD))
            self._read_state()
        elif any(entry.name != LOCK and entry not in staging for entry in folder_entries(self.path)):
            raise OptionError(f"{self.path} is not empty, and training would write over it. Name a new `output`.")
        else:
            storage.write_json(self.path / RECORD, self.record)
        for leftover in staging:
            shutil.rmtree(leftover)

    def _staging_folders(self) -> list[Path]:
        """Return the temporary folders that `atomic` left behind when a write was killed."""
        folders: list[Path] = []
        for name in (RECORD, STATE, *storage.FILES):
            file = self.path / name
            folders += file.parent.glob(f".{file.name}.*/")
        return folders

    def _check_same_run(self, earlier: dict[str, Any]) -> None:
        FORMAT.check(earlier, self.path / RECORD)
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
            with safe_open(file, "numpy") as stored:
                names, metadata = stored.keys(), stored.metadata()
                arrays = {name: stored.get_tensor(name) for name in names}
            if "crc32" in metadata and metadata["crc32"] != storage.tensors_checksum(arrays):
                raise ValueError("its checksum does not match")
            self._saved = {name: torch.tensor(array) for name, array in arrays.items()}
            stages = json.loads(metadata["stages"])
            self.stages = {name: StageProgress(**progress) for name, progress in stages.items()}
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{file} is damaged ({error}). Delete it to start this run again.") from error
