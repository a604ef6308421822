"""Lightning's side of the device named "standin". Under the names "cuda" and "mps" it needs none of this."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy


class StandInAccelerator(Accelerator):
    def setup_device(self, device):
        torch.standin.set_device(device)

    def teardown(self):
        pass

    @staticmethod
    def parse_devices(devices):
        return list(range(devices)) if isinstance(devices, int) else devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("standin", index) for index in devices]

    @staticmethod
    def auto_device_count():
        return torch.standin.device_count()

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return "standin"


def unknown_accelerators_trainer(*, accelerator, strategy_options, zero_options, **options):
    """It takes the arguments of `engine_trainer` for the engine "single"."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = SingleDeviceStrategy(torch.device(accelerator, 0))
    return Trainer(accelerator=StandInAccelerator(), strategy=strategy, devices=1, **quiet | options)
