"""ONNX bundles, TensorRT engines and C libraries of a Kronos checkpoint, and the checks of what they compute.

Importing this package imports neither torch nor onnx. For example:

    kronos_export.export("kronos-small", "bundle")
    rt = kronos_rt.load("bundle")
"""

from kronos_export.exporting import export
from kronos_export.report import NativeReport, Report
from kronos_export.verification import verify

__all__ = ["NativeReport", "Report", "export", "verify"]
