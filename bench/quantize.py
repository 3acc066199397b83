"""Quantises an export with ONNX Runtime's own tool, in the form that it runs fastest on x86."""

from pathlib import Path

from onnxruntime import quantization

from bench.workloads import Arrays, Workload

SAMPLES = 4


class Samples(quantization.CalibrationDataReader):
    """Inputs like those that are timed, but not those."""

    def __init__(self, workload: Workload) -> None:
        self.remaining = (workload.make_inputs(seed + 1) for seed in range(SAMPLES))

    def get_next(self) -> Arrays | None:
        return next(self.remaining, None)


def quantize(workload: Workload, source: Path, target: Path) -> None:
    if workload.quantize == "dynamic":
        quantization.quantize_dynamic(source, target)
    elif workload.quantize == "static":
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, target, Samples(workload), per_channel=True, activation_type=unsigned
        )
    else:
        raise ValueError(f"quantize must be static or dynamic, not {workload.quantize!r}")
