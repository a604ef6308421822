"""Says what `ci/gpu` is about to run on, or what it lacks, before any time is spent."""

import platform
import sys
from importlib import import_module
from importlib.util import find_spec

NEEDED = ("torch", "lightning", "torchmetrics", "loguru", "safetensors", "pytest", "hypothesis")


def main():
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or put their wheels on PYTHONPATH.")
    torch, lightning = import_module("torch"), import_module("lightning")
    if torch.cuda.is_available():
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    else:
        sys.exit(f"torch {torch.__version__} finds no GPU. `ci/gpu --rehearse` runs on a stand-in device.")
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}, "
        f"{'with' if find_spec('deepspeed') else 'no'} DeepSpeed, on {device}."
    )


if __name__ == "__main__":
    main()
