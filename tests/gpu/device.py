"""Where the Triton tests of this folder run: on a GPU, or rehearsed at toy size in the interpreter."""

import os

import pytest
import torch

from kronos_rt.model.config import PredictorConfig, Size, TokenizerConfig

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"

# The interpreter takes milliseconds for each program, so this has one layer and few tokens.
TOY = Size(PredictorConfig(4, 4, 1, 40, 2, 36), TokenizerConfig(6, 36, 1, 34, 2, 2, s1_bits=4, s2_bits=4), 24)

needs_triton = pytest.mark.skipif(not REHEARSAL and not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
needs_gpu = pytest.mark.skipif(REHEARSAL or not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
