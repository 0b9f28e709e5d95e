"""ONNX bundles and TensorRT engines of a Kronos checkpoint, and the check that they compute what it does.

Importing this package imports neither torch nor onnx. For example:

    kronos_export.export("kronos-small", "bundle")
    rt = kronos_rt.load("bundle")
"""

from kronos_export.exporting import export
from kronos_export.report import Report
from kronos_export.verification import verify

__all__ = ["Report", "export", "verify"]
