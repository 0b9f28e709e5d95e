import dataclasses
from unittest import mock

import numpy as np
import pytest
from triton.runtime import interpreter

from kronos_kernels.triton.launch import Launch
from kronos_rt.model.checkpoint import random_checkpoint
from tests.gpu.device import TOY


@pytest.fixture(scope="session")
def toy():
    return random_checkpoint(TOY)


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Spare the interpreter two costs: patching the language at each call of a helper, and unused overflow checks."""
    builder, prepare, launch = interpreter.interpreter_builder, interpreter._patch_lang, Launch.__call__
    prepared = set()

    def prepare_once(function):
        if function.__module__ not in prepared:
            prepared.add(function.__module__)
            return prepare(function)

    def launch_anew(self):
        prepared.clear()
        launch(self)

    with (
        mock.patch.object(interpreter, "_patch_lang", prepare_once),
        mock.patch.object(Launch, "__call__", launch_anew),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def bounds_are_checked(quicker_interpreter):
    """Every load and store must fall inside an array that the launch was given, as compute-sanitizer would demand."""
    builder, launch, arrays = interpreter.interpreter_builder, Launch.__call__, []

    def noting_arrays(self):
        tensors = [value for value in self.arguments if hasattr(value, "data_ptr")]
        arrays[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        launch(self)

    def checked(access, mask_at):
        def check(pointers, *arguments, **options):
            addresses = pointers.data[np.broadcast_to(arguments[mask_at].data, pointers.data.shape).astype(bool)]
            if addresses.size:
                lowest, highest = int(addresses.min()), int(addresses.max())
                assert any(first <= lowest and highest < end for first, end in arrays), "out of bounds"
            return access(pointers, *arguments, **options)

        return check

    with (
        mock.patch.object(Launch, "__call__", noting_arrays),
        mock.patch.object(builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        mock.patch.object(builder, "create_masked_store", checked(builder.create_masked_store, 1)),
    ):
        yield
