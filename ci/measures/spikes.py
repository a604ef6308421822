"""`SpikeRollback` with its defaults, beside Lightning's `SpikeDetection` and a plain rule of six deviations."""

import math
import statistics
import sysconfig
from collections import Counter, defaultdict, deque
from contextlib import suppress
from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.spike import SpikeDetection, TrainingSpikeException

import lightning_ballast as lb
from ci.measures import fitting
from lightning_ballast.cli.demo.model import GLOBAL_BATCH, ByteTransformer, Windows, read_text
from tests.support import zoo

STEPS, SEEDS = 800, (1, 2)
"""The tests have seed 0."""
HEALED = 0.1
"""A held-out loss. It is about 0.5 before training, and 0.012 after a healthy run."""


class SixDeviations:
    """Withholds a step whose loss is six standard deviations above the mean of the last 128 applied ones."""

    def __init__(self):
        self.windows, self.seen, self.skipped = defaultdict(lambda: deque(maxlen=128)), Counter(), set()

    def __call__(self, index, loss):
        window, step = self.windows[index], self.seen[index]
        self.seen[index] += 1
        values = torch.tensor(window, dtype=torch.float64)
        if not math.isfinite(loss) or (len(window) >= 64 and loss > values.mean() + 6 * values.std()):
            self.skipped.add(step)
            return False
        window.append(loss)
        return True


def first_alarm(losses, folder):
    """The step at which `SpikeDetection` ends a run. It only watches, so it can be shown the losses afterwards."""
    detection, fabric = SpikeDetection(exclude_batches_path=folder), Fabric(accelerator="cpu", devices=1)
    for step, loss in enumerate(losses):
        try:
            detection.on_train_batch_end(fabric, torch.tensor(loss), None, step)
        except TrainingSpikeException:
            return step
    return None


def unprotected(run):
    """Trains it, and returns the losses of its last optimizer."""
    losses = defaultdict(list)
    zoo.train_plainly(run, lambda index, loss: losses[index].append(loss) or True)
    return losses[len(run.made) - 1]


def protected(train, run, folder):
    """Trains it, and returns the callback's counts."""
    with suppress(lb.DivergenceError):
        train(run, [rollback := lb.SpikeRollback()], folder)
    return rollback.state_dict()["counts"]


def outcomes(kind, seed, folder):
    """Yields each method's name, whether it acted, whether it ended or rolled back, its lost steps and its run."""
    alarm = first_alarm(unprotected(plain := kind(seed, STEPS)), folder)
    hosts = {"SpikeRollback": zoo.train_under_a_trainer, "SpikeRollback in a Loop": zoo.train_in_a_loop}
    for name, train in list(hosts.items())[: 2 if plain.automatic_optimization else 1]:
        counts = protected(train, run := kind(seed, STEPS), folder)
        lost = STEPS - counts["applied_steps"]
        yield name, lost > 0, counts["rollbacks"] > 0, lost, run
        if not lost:
            torch.testing.assert_close(run.state_dict(), plain.state_dict(), rtol=0, atol=0)
    zoo.train_plainly(run := kind(seed, STEPS), rule := SixDeviations())
    yield "Six deviations", bool(rule.skipped), False, len(rule.skipped), run
    yield "SpikeDetection", alarm is not None, alarm is not None, 0 if alarm is None else STEPS - alarm, None


def spike_zoo(folder):
    fitting.quietly(_zoo, folder)


def _zoo(folder):
    totals, extra_calls = defaultdict(Counter), {}
    for name, kind in (zoo.HEALTHY | zoo.SICK).items():
        for seed in SEEDS:
            for method, acted, is_drastic, lost, run in outcomes(kind, seed, folder):
                if name in zoo.HEALTHY:
                    totals[method].update(healthy=1, touched=acted, false_alarms=is_drastic, lost=lost)
                    totals[method]["most_lost"] = max(totals[method]["most_lost"], lost)
                    if method == "SpikeRollback":
                        extra_calls[name, seed] = run.extra_calls()
                    is_notable = acted
                else:
                    is_healed = run is not None and run.score() < HEALED
                    totals[method].update(sick=1, missed=not acted, healed=is_healed, lost_when_sick=lost)
                    is_notable = not is_healed
                if is_notable and method.startswith("SpikeRollback"):
                    print(f"{method}, {name}, seed {seed}: {lost} steps lost, rolled back: {is_drastic}", flush=True)
    for method, total in totals.items():
        print(f"{method}: {dict(total)}")
    share, worst = statistics.fmean(extra_calls.values()) / STEPS, max(extra_calls, key=extra_calls.get)
    most = extra_calls[worst] / STEPS
    print(f"Forwards for each healthy step: {share:.2%}, and at most {most:.2%}, in {worst}. A step costs about three.")


class TooFast(zoo.Steady):
    """The demo's transformer under SGD with no clipping. Its rate warms up to more than it can bear."""

    def __init__(self, seed, steps, rate):
        self.rate = rate
        super().__init__(seed, steps)

    def build(self):
        return ByteTransformer(read_text(None), dropout=0)

    def make_optimizers(self):
        return [torch.optim.SGD(self.net.parameters(), self.rate, momentum=0.9)]

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 400, 1) ** 2)

    def batch(self, step):
        windows = Windows(self.net._training_bytes)
        return torch.stack([windows[index] for index in torch.randint(len(windows), (GLOBAL_BATCH // 2,))])

    def loss(self, batch, step):
        return self.net.training_step(batch, step)

    def score(self):
        return math.log(self.net.perplexity(self.net, torch.device("cpu")))


def real_divergence(folder):
    fitting.quietly(_real_divergence, folder)


def _real_divergence(folder, steps=600, rate=1.0):
    for seed in SEEDS:
        losses = unprotected(plain := TooFast(seed, steps, rate))
        best = min(range(steps - 16), key=lambda step: lb.rules.spikes.severity(sum(losses[step : step + 16])))
        print(f"Seed {seed}: best near step {best}. Unprotected, the held-out loss ends at {plain.score():.3g}")
        counts = protected(zoo.train_under_a_trainer, run := TooFast(seed, steps, rate), folder)
        print(f"  SpikeRollback: {run.score():.3g} at step {run.trainer.global_step}, with {counts}")
        zoo.train_plainly(run := TooFast(seed, steps, rate), rule := SixDeviations())
        print(f"  Six deviations: {run.score():.3g}, with {len(rule.skipped)} skips")
        print(f"  SpikeDetection: ends the run at step {first_alarm(losses, folder)}", flush=True)


class TwoSources(zoo.Steady):
    """distilgpt2's last block learns Python's source and its manual in turns. Late in the run it is damaged."""

    rate, tokens, block, damaged_at = 1e-4, 64, 70, 390

    def build(self):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        source = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text()
        self.texts = [torch.tensor(tokenizer(text).input_ids) for text in (source, read_text(None).decode()[:200_000])]
        self.seen = {}
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train().requires_grad_(False)
        model.transformer.h[-1].requires_grad_(True)
        return model

    def batch(self, step):
        text = self.texts[step // self.block % 2]
        start = torch.randint(len(text) - self.tokens, ())
        return text[None, start : start + self.tokens]

    def loss(self, batch, step):
        loss = self.net(batch, labels=batch, use_cache=False).loss
        self.seen[step] = loss.item()
        return loss

    def after(self, step):
        if step + 1 == self.damaged_at:
            self.net.transformer.h[-1].mlp.c_proj.weight.data.mul_(-10)


def two_sources(folder):
    fitting.quietly(_two_sources, folder)


def _two_sources(folder, steps=420):
    counts = protected(zoo.train_under_a_trainer, run := TwoSources(0, steps), folder)
    losses, rule = list(run.seen.values()), SixDeviations()
    for loss in losses[: run.damaged_at + 3]:
        rule(0, loss)
    healthy = torch.tensor(losses[: run.damaged_at]).split(run.block)
    print(f"Mean losses of the blocks: {[round(each.mean().item(), 2) for each in healthy]}")
    print(f"The mean of the last 20 steps: {statistics.fmean(losses[-20:]):.2f}")
    print(f"SpikeRollback: {counts}, and {run.extra_calls()} forwards run again")
    print(*(Path(folder) / "ballast_incidents.jsonl").read_text().splitlines() if counts["rollbacks"] else (), sep="\n")
    print(f"Six deviations would skip {sorted(rule.skipped)}. SpikeDetection ends at {first_alarm(losses, folder)}")
