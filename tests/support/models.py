"""Small models whose right answers are known. Nothing here uses Ballast."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

VOCABULARY = 11
GLOBAL_BATCH = 12


class Unit(nn.Module):
    """What FSDP shards separately."""

    def split(self, mesh):
        """Applies tensor parallelism."""


class Sharding(LightningModule):
    """Shards itself under ModelParallelStrategy. A batch is a number, and the module makes its own data."""

    def __init__(self, batches=4):
        super().__init__()
        self.batches = batches
        self.seen = {"train": [], "validate": [], "test": [], "predict": []}
        self.sharded = False

    def configure_model(self):
        if self.sharded or self._trainer is None:
            return
        self.sharded = True
        if isinstance(self.trainer.strategy, FSDPStrategy) and not self.automatic_optimization:
            for name, child in self.named_children():
                setattr(self, name, wrap(child, auto_wrap_policy=None))
        if self.device_mesh is None:
            return
        self.trainer.precision_plugin.convert_module(self)
        data, tensor = self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"]
        units = [module for module in self.modules() if isinstance(module, Unit)]
        for unit in units if tensor.size() > 1 else ():
            unit.split(tensor)
        if data.size() > 1 or tensor.size() == 1:
            for unit in units:
                fully_shard(unit, mesh=data, **self.fsdp2_options())
            self.shard_the_rest(data)

    def fsdp2_options(self):
        return {}

    def shard_the_rest(self, mesh):
        if self.trainer.shard_root and self.automatic_optimization:
            fully_shard(self, mesh=mesh, **self.fsdp2_options())

    def train_dataloader(self):
        return range(self.batches)

    def val_dataloader(self):
        return range(1)

    test_dataloader = predict_dataloader = val_dataloader

    @property
    def batch_number(self):
        """Counts through epochs and resumes."""
        return self.trainer.fit_loop.epoch_loop.total_batch_idx

    def probe(self):
        raise NotImplementedError

    def validation_step(self, batch, batch_idx):
        output = self._record("validate")
        self.log("score", output.mean(), batch_size=1)

    def test_step(self, batch, batch_idx):
        self._record("test")

    def predict_step(self, batch, batch_idx):
        self._record("predict")

    def _record(self, stage):
        output = self.probe().float()
        self.seen[stage].append(output.to("cpu", copy=True))
        return output


class Block(Unit):
    """Sizes that 2, 3 and 4 ranks cannot share evenly, and a `gain` that leaves shards empty."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(5, 7)
        self.down = nn.Linear(7, 5)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.gain * self.down(torch.tanh(self.up(x)))

    def split(self, mesh):
        flags = [parameter.requires_grad for parameter in self.parameters()]
        parallelize_module(self, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})
        for parameter, flag in zip(self.parameters(), flags, strict=True):  # Older torch switches them all on.
            parameter.requires_grad_(flag)


class Tokens(nn.Module):
    """Tied input and output weights, a weight that never trains, and buffers that each training forward changes."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 5)
        self.head = nn.Linear(5, VOCABULARY)
        self.head.weight = self.embed.weight
        self.shift = nn.Parameter(torch.randn(5), requires_grad=False)
        self.register_buffer("level", torch.zeros(3))
        self.register_buffer("forwards", torch.zeros((), dtype=torch.long))

    def forward(self, tokens, body):
        if self.training:
            self.level = self.level + 0.125
            self.forwards += 1
        return self.head(body(self.embed(tokens) + self.shift)) * (1 + self.level.mean()) / 4


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.tokens = Tokens()
            self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return self.tokens(tokens, self.blocks.forward)


def global_batch(number):
    """Inputs, targets and a loss weight. Every fifth batch is heavy, so that adaptive rules have a spike to clip."""
    inputs, targets = torch.randint(VOCABULARY, (2, GLOBAL_BATCH), generator=torch.Generator().manual_seed(number))
    return inputs, targets, 8.0 if number % 5 == 4 else 1.0


def make_optimizer(kind, module):
    biases = [parameter for name, parameter in module.named_parameters() if name.endswith("bias")]
    others = [parameter for name, parameter in module.named_parameters() if not name.endswith("bias")]
    groups = [{"params": others, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0.0}]
    if kind == "sgd":
        return torch.optim.SGD(groups, lr=0.05, momentum=0.5)
    if kind == "stateless":
        return torch.optim.SGD(groups, lr=0.05)
    if kind == "dampened":
        return torch.optim.SGD(groups, lr=0.05, momentum=0.5, dampening=0.5)
    if kind == "amsgrad":
        return torch.optim.Adam(groups, lr=0.01, eps=1e-4, amsgrad=True)
    if kind == "rmsprop":
        return torch.optim.RMSprop(groups, lr=0.003, eps=1e-3, momentum=0.5)
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4, fused=kind == "fused")


class Net(Sharding):
    """`Network` under a Trainer. Each data-parallel rank takes its share of the global batch."""

    def __init__(self, batches=6, optimizer="adamw"):
        super().__init__(batches)
        self.net = Network()
        self.optimizer_kind = optimizer

    def shard_the_rest(self, mesh):
        if not self.trainer.shard_root:
            fully_shard(self.net.tokens, mesh=mesh)
        super().shard_the_rest(mesh)

    def forward(self, tokens):
        return self.net(tokens.to(self.trainer.strategy.root_device))

    def loss(self):
        inputs, targets, weight = global_batch(self.batch_number)
        share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        inputs, targets = (tensor.chunk(share["num_replicas"])[share["rank"]] for tensor in (inputs, targets))
        logits = self(inputs).float()
        return weight * F.cross_entropy(logits, targets.to(logits.device))

    def training_step(self, batch, batch_idx):
        return self.loss()

    def probe(self):
        return self(torch.arange(VOCABULARY))

    def configure_optimizers(self):
        return make_optimizer(self.optimizer_kind, self)


class Vector(Unit):
    """Returns its one parameter."""

    def __init__(self, size, value=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.full((size,), value))

    def forward(self, one):
        # Before torch 2.13, a parameter's own `full_tensor` fails in inference mode.
        return ((self.w * 1).full_tensor() if isinstance(self.w, DTensor) else self.w) * one

    def split(self, mesh):
        self.w = nn.Parameter(distribute_tensor(self.w.data, mesh, [Shard(0)]), self.w.requires_grad)


def plain_sgd(parameters):
    """It has state, as most optimizers do, but its momentum is too small to matter."""
    return torch.optim.SGD(parameters, lr=1.0, momentum=1e-30)


class Linear(Sharding):
    """The loss is `slope @ w`, so the gradient is `slope`, and SGD with a rate of 1 moves `w` by `-slope`."""

    def __init__(self, slope, batches=4, optimizer=None, overflow_at=()):
        super().__init__(batches)
        self.body = Vector(len(slope))
        self.slope = slope
        self.make_optimizer = optimizer or plain_sgd
        self.overflow_at = overflow_at

    def one(self):
        return torch.ones((), device=self.trainer.strategy.root_device, dtype=self.dtype)

    def forward(self):
        return self.body(self.one())

    def training_step(self, batch, batch_idx):
        w = self().float()
        self.seen["train"].append(w.detach().to("cpu", copy=True))
        slope = w.new_tensor(self.slope)
        if self.batch_number in self.overflow_at:
            slope[-1] = torch.inf  # in one rank's shard alone
        return (slope * w).sum()

    def probe(self):
        return self()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Ramp(Linear):
    """After t steps, w = t. With decay 0.5 the average reads 0.5, 1.25, 2.125, 3.0625."""

    def __init__(self, batches=4, **options):
        super().__init__([-1.0] * 5, batches, **options)


class ThreeFour(Linear):
    """The gradient is (3, 4), on two ranks when sharded."""

    def __init__(self, batches=1, **options):
        super().__init__([3.0, 4.0], batches, **options)


class TwoPlayers(Sharding):
    """Manual optimization with two optimizers. The gradients are (3, 4) and (0.3, 0.4)."""

    def __init__(self, batches=4, generator_every=1):
        super().__init__(batches)
        self.automatic_optimization = False
        self.generator, self.critic = Vector(2), Vector(2)
        self.generator_every = generator_every

    def training_step(self, batch, batch_idx):
        one = torch.ones((), device=self.trainer.strategy.root_device)
        players = zip((self.generator, self.critic), self.optimizers(), (1.0, 0.1), strict=True)
        for player, optimizer, factor in players:
            if factor == 1.0 and batch_idx % self.generator_every:
                continue
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            w = player(one).float()
            self.manual_backward(factor * (w.new_tensor([3.0, 4.0]) * w).sum())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def probe(self):
        one = torch.ones((), device=self.trainer.strategy.root_device)
        return torch.stack([self.generator(one), self.critic(one)])

    def configure_optimizers(self):
        return [torch.optim.SGD(player.parameters(), lr=1.0) for player in (self.generator, self.critic)]


def filled(value, size=5):
    return torch.full((size,), float(value))
