"""Count the machine instructions that a step's product and attention kernels issue after their wait. Needs no GPU.

A step of Kronos-small (10 paths padded to 16, lookback 400, step 12) is compiled for an H100. Whatever comes before a
kernel's wait overlaps the kernel before it, so the count starts there. It is what one scheduler issues for one program,
with both sides of every branch, and with each loop's body weighted by its number of turns. It is not a time.

It counts the checkout that comes first on PYTHONPATH, so the same script can compare two versions.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
import triton
from triton import cdiv

from kronos_kernels.api import Span
from kronos_kernels.triton import GpuInfo
from kronos_kernels.triton.launch import Launch
from kronos_kernels.triton.tiling import HEAD_CHUNK
from kronos_rt.engine.forward import Forward
from kronos_rt.model.checkpoint import random_checkpoint
from tests.kernels.triton.compiling import Collector, compiled, pretend

H100 = GpuInfo.of(90, 132)
PATHS, LOOKBACK, HORIZON, STEP = 16, 400, 24, 12
SCHEDULERS = 4  # of a multiprocessor, each of which issues for its share of the warps
WAIT = "ACQBULK"  # what griddepcontrol.wait is in machine code


class MachineCode(NamedTuple):
    """A kernel's instructions by name, and the indices that each of its loops covers."""

    names: list[str]
    loops: list[range]


def step_launches(half: bool) -> list[Launch]:
    """The launches of one step, in float16 if `half`."""
    kernels = Collector(H100, half)
    stages = Forward(random_checkpoint("small"), kernels)
    history = stages.state("predictor", 1, 1, LOOKBACK)
    state = stages.state("predictor", 1, PATHS, HORIZON, LOOKBACK)._replace(prefix=history.suffix)
    span = Span(*(kernels.zeros((1,), np.int32) for _ in Span._fields))
    drawn, stamps = kernels.zeros((1, PATHS, HORIZON, 2), np.int32), kernels.zeros((1, 1, 5), np.int32)
    uniforms, settings = kernels.zeros((1, PATHS, 2), np.float32), kernels.zeros((3,), np.float32)

    def step() -> None:
        tokens = kernels.take(drawn, span.slots, span.start, PATHS, 1)
        hidden = stages.predict(tokens, stamps, None, state, span)
        kernels.put(drawn, span.slots, span.start, stages.draw(hidden, uniforms, settings, state, span)[0])

    kernels.recorder()(step)
    return kernels.launches


def disassemble(cubin: bytes) -> MachineCode:
    """The machine code in `cubin`, without the padding after its end. A loop is a branch that jumps backwards."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code, labels = MachineCode([], []), {}
    for line in text.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(code.names)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@\S+ )?(\w+)", line):
            target = re.search(r"\.L_x_\d+", line)
            if instruction[1] == "BRA" and target and target[0] in labels:
                if labels[target[0]] == len(code.names):  # The code ends with a branch to itself.
                    break
                code.loops.append(range(labels[target[0]], len(code.names) + 1))
            code.names.append(instruction[1])
    return code


def turns(launch: Launch) -> list[int]:
    """The turns of each loop in the source of the kernel of `launch`, outermost first, in its busiest program."""
    named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.constants
    if "KEYS" in named:
        blocks = cdiv(LOOKBACK, named["KEYS"]) + cdiv(PATHS * STEP, named["KEYS"])
        return [cdiv(blocks, launch.grid[1]), cdiv(named["SIZE"], HEAD_CHUNK)]
    return [cdiv(named["inputs"] if "inputs" in named else named["INPUTS"], named["SPLIT_K"] * named["DEPTH"])]


def issued_after_wait(code: MachineCode, loop_turns: list[int]) -> Counter[str]:
    """How often each instruction of `code` is issued after the wait, if nested loops make these `loop_turns`."""
    counts: Counter[str] = Counter()
    for index in range(code.names.index(WAIT) + 1, len(code.names)):
        depth = sum(index in loop for loop in code.loops)
        if depth > len(loop_turns):
            raise ValueError("the machine code has a loop whose number of turns is not known")
        counts[code.names[index]] += int(np.prod(loop_turns[:depth]))
    return counts


def main() -> None:
    """Print the count for each kind of launch, and the totals."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["float32", "float16"], default="float32")
    pretend(H100.capability)
    launches = step_launches(half=parser.parse_args().precision == "float16")
    rows, codes = [], {}
    for launch in launches:
        if "KEYS" in launch.constants or "DEPTH" in launch.constants:
            kernel = compiled(launch)
            if kernel.hash not in codes:
                codes[kernel.hash] = disassemble(kernel.asm["cubin"])
            counts = issued_after_wait(codes[kernel.hash], turns(launch))
            rows.append(
                {
                    "kind": "attention" if "KEYS" in launch.constants else "product",
                    "kernel": kernel.name,
                    "programs": int(np.prod(launch.grid)),
                    "warps": kernel.metadata.num_warps,
                    "instructions": counts.total() * kernel.metadata.num_warps // SCHEDULERS,
                    "most frequent": ", ".join(f"{count} {name}" for name, count in counts.most_common(6)),
                }
            )
    table = pd.DataFrame(rows)
    print(table.value_counts(sort=False).rename("launches").reset_index().to_string(index=False))
    print(f"\nTriton {triton.__version__}, {len(launches)} launches in a step")
    for kind, total in table.groupby("kind")["instructions"].sum().items():
        print(f"{kind}: {total:,}")
    print(f"both: {table['instructions'].sum():,}")


if __name__ == "__main__":
    main()
