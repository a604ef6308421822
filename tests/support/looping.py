"""`Network` in a loop with no Trainer, on each engine that `lb.Loop` runs."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import lightning_ballast as lb
from tests.support.models import VOCABULARY, Block, Network, global_batch, make_optimizer
from tests.support.running import weights_of

LOOP_ENGINES = ("single", "ddp", "fsdp1", "fsdp2", "single-fabric", "ddp-fabric", "fsdp2-fabric")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Network()

    def forward(self, tokens):
        return self.net(tokens)


def shard_fully(model, mesh):
    for unit in (*(part for part in model.modules() if isinstance(part, Block)), model):
        fully_shard(unit, mesh=mesh)
    return model


class Job:
    """`faults` maps a micro-batch's number to a factor on the last rank's loss."""

    def __init__(self, engine, callbacks, *, optimizer="adamw", loss_scale=None, faults=None, model=None, **options):
        alone = engine.startswith("single")
        self.rank, self.ranks = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.faults, self.inner, self.half = faults or {}, model or Model(), loss_scale is not None
        scaler_kind = ShardedGradScaler if engine == "fsdp1" else torch.amp.GradScaler
        scaler = scaler_kind("cpu", init_scale=loss_scale) if loss_scale else None
        if engine.endswith("fabric"):
            self.fabric = options["fabric"] = self._fabric(engine, scaler)
            self.model = self.fabric.setup_module(self.inner)
            self.optimizer = self.fabric.setup_optimizers(make_optimizer(optimizer, self.model))
        else:
            self.model, options["scaler"] = self._wrap(engine, options.pop("ddp_options", {})), scaler
            self.optimizer = make_optimizer(optimizer, self.model)
        options.setdefault("log_folder", os.environ["BALLAST_TEST_FOLDER"])
        self.loop = lb.Loop(self.model, self.optimizer, callbacks, **options)

    def _wrap(self, engine, ddp_options):
        if engine == "ddp":
            return DistributedDataParallel(self.inner, **ddp_options)
        if engine == "fsdp1":
            options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "use_orig_params": True}
            return FullyShardedDataParallel(self.inner, device_id=torch.device("cpu"), **options)
        return shard_fully(self.inner, init_device_mesh("cpu", (self.ranks,))) if engine == "fsdp2" else self.inner

    def _fabric(self, engine, scaler):
        strategy = {"single-fabric": "auto", "ddp-fabric": "ddp"}.get(engine) or ModelParallelStrategy(
            lambda model, mesh: shard_fully(model, mesh["data_parallel"]), self.ranks, 1
        )
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if scaler else None
        fabric = Fabric(accelerator="cpu", strategy=strategy, devices=self.ranks, plugins=plugins)
        if self.ranks > 1:
            fabric.launch()
        return fabric

    def loss(self, number):
        inputs, targets, weight = global_batch(number)
        inputs, targets = (tensor.chunk(self.ranks)[self.rank] for tensor in (inputs, targets))
        with torch.autocast("cpu", torch.float16) if self.half else nullcontext():
            logits = self.model(inputs).float()
        factor = self.faults.get(number, 1) if self.rank == self.ranks - 1 else 1
        return weight * factor * F.cross_entropy(logits, targets)

    def train(self, until, accumulate=1):
        for step in range(self.loop.global_step, until):
            with self.loop.step():
                for number in range(step * accumulate, (step + 1) * accumulate):
                    self.loop.backward(self.loss(number))

    def output(self):
        with torch.no_grad():
            output = self.model.eval()(torch.arange(VOCABULARY))
        self.model.train()
        return output

    def weights(self):
        return weights_of(self.inner, self.model)
