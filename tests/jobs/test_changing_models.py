"""Jobs in which submodules join, leave or are replaced in mid-run, or in which a weight gets a new name."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.nn.utils import prune

import lightning_ballast as lb
from tests.support.everything import STUDENT, TaughtNet
from tests.support.faulty import NAN
from tests.support.mid_run import at_batch, rolling_back
from tests.support.models import Block
from tests.support.regression import PROBE, PlainRun, Regression
from tests.support.running import assert_close, at, fit, full_weights, on_engines, saved_average


def replace_the_teacher(module, optimizer):
    module.teacher = Block().requires_grad_(False).to(module.device)


@on_engines("single", "ddp", "zero2")
def test_a_teacher_that_is_replaced_in_mid_run_gets_the_average(engine):
    expected = full_weights(fit(engine, TaughtNet(), [lb.EMATeacher(STUDENT)]))
    callbacks = [at_batch(2, replace_the_teacher), at_batch(4, replace_the_teacher), lb.EMATeacher(STUDENT)]
    assert_close(full_weights(fit(engine, TaughtNet(), callbacks)), expected, 0)


@on_engines("fsdp1", "fsdp2")
def test_a_successor_that_is_not_sharded_is_refused_only_by_what_needs_it(engine):
    def replace(module, optimizer):
        if engine == "fsdp1":
            module.trainer.strategy.model.module.teacher = Block().requires_grad_(False)
        else:
            replace_the_teacher(module, optimizer)

    fit(engine, TaughtNet(), [at_batch(2, replace), lb.EMA(0.5), lb.GradientClip()])
    with pytest.raises(lb.UnsupportedError, match=r"teacher\.\S+ was replaced in mid-run.*configure_model"):
        fit(engine, TaughtNet(), [at_batch(2, replace), lb.EMATeacher(STUDENT)])


def assign(module, optimizer=None):
    """The optimizer keeps the old parameters, so this layer trains no more."""
    last = module.body.net[2]
    last.load_state_dict({name: value + 1 for name, value in last.state_dict().items()}, assign=True)


def test_an_average_follows_weights_that_were_loaded_by_assignment(tmp_path):
    plain, model = PlainRun().train(range(3)), Regression()
    assign(plain.model)
    plain.train(range(3, 8))
    fit("single", model, [at_batch(3, assign), lb.EMA(0.5)]).save_checkpoint(tmp_path / "last.ckpt")
    assert_close(lb.load_averaged(tmp_path / "last.ckpt"), plain.average)
    assert_close(model.seen["validate"], [torch.func.functional_call(plain.model.body, _within(plain.average), PROBE)])


def _within(weights):
    return {name.removeprefix("body."): value for name, value in weights.items()}


def test_weights_that_were_assigned_just_before_a_validation_are_back_after_it():
    plain, model, live = PlainRun().train(range(8)), Regression(), {}
    assign(plain.model)
    model.on_train_batch_end = lambda *_: model.batch_number == 7 and assign(model)
    model.on_train_epoch_end = lambda: live.update(copy.deepcopy(model.state_dict()))
    fit("single", model, [lb.EMA(0.5)])
    assert_close(live, plain.weights)


def test_a_rollback_reaches_weights_that_were_loaded_by_assignment():
    model, rollback = Regression(batches=6, faults={5: NAN}), lb.SpikeRollback(patience=0)
    assert_close(full_weights(fit("single", model, [at_batch(3, assign), rollback])), PlainRun().weights)


def test_a_rollback_reaches_a_successor_that_was_renamed_before_anything_had_read_it():
    model, rollback = Regression(batches=6, faults={5: NAN}), lb.SpikeRollback(patience=0)
    trainer = fit("single", model, [at_batch(2, assign), at_batch(3, rename), rollback])
    assert_close(full_weights(trainer), renamed(PlainRun().weights))


def test_a_successor_of_another_shape_is_refused_by_an_average():
    def widen(module, optimizer):
        module.body.net[0].bias = torch.nn.Parameter(torch.zeros(1, 16, device=module.device))

    with pytest.raises(lb.UnsupportedError, match=r"body\.net\.0\.bias was replaced in mid-run"):
        fit("single", Regression(), [at_batch(3, widen), lb.EMA(0.5)])


def test_pruning_renames_a_weight_and_does_not_replace_it():
    def halve(module, optimizer):
        prune.l1_unstructured(module.body.net[2], "weight", 0.5)

    plain = PlainRun().train(range(3))
    expected = plain.average["body.net.2.weight"]
    halve(plain.model, None)
    for number in range(3, 8):
        plain.model.zero_grad()
        plain.backward(number)
        plain.optimizer.step()
        expected = expected.lerp(plain.weights["body.net.2.weight_orig"], 0.5)
    fit("single", Regression(), [at_batch(3, halve), ema := lb.EMA(0.5)])
    (found,) = (
        value
        for name, value in saved_average(ema).items()
        if name.startswith("body.net.2.weight") and "mask" not in name
    )
    assert_close(found, expected)


@on_engines("fsdp1", "fsdp1-no-shard", "fsdp1-grad-op", "fsdp2", "fsdp2-children", "zero3")
def test_an_engine_that_gathers_its_weights_does_not_replace_them(engine):
    def trained(engine):
        return full_weights(fit(engine, TaughtNet(3), [lb.EMA(0.5), lb.EMATeacher(STUDENT)], val_check_interval=1))

    assert_close(trained(engine), trained("ddp"))


@on_engines("fsdp2", ranks=4)
def test_nor_does_one_that_keeps_a_part_of_them_until_the_backward(engine):
    class PartlyResharded(Regression):
        def configure_model(self):
            fully_shard(self.body, mesh=self.device_mesh["data_parallel"], reshard_after_forward=2)
            fully_shard(self, mesh=self.device_mesh["data_parallel"])
            register_fsdp_forward_method(self, "training_step")

    trainer = fit(engine, PartlyResharded(batches=2), [lb.GradientClip(1e9)], limit_val_batches=0)
    assert_close(full_weights(trainer), PlainRun().train(range(2)).weights)


def observe(module, optimizer):
    """As `prepare_qat` does when quantization-aware training begins in mid-run."""
    layer = module.body.net[2]
    layer.seen = torch.nn.BatchNorm1d(8, affine=False, device=layer.weight.device)

    def pass_through(layer, _, outputs):
        layer.seen(outputs.detach())

    layer.register_forward_hook(pass_through)


def observed_by_a_plain_loop(before, after):
    plain = PlainRun().train(before)
    observe(plain.model, None)
    return plain.train(after).model.body.net[2].seen.state_dict()


@on_engines("single", "ddp")
def test_a_skipped_step_leaves_no_trace_in_a_module_that_joined_in_mid_run(engine):
    model = Regression(faults={5: NAN})
    fit(engine, model, [at_batch(3, observe), lb.NonFiniteGuard()], limit_val_batches=0)
    assert_close(model.body.net[2].seen.state_dict(), observed_by_a_plain_loop([0, 1, 2], [3, 4, 6, 7]))


@on_engines("single", "ddp")
def test_a_rollback_reaches_a_module_that_joined_before_the_restore_point(engine):
    model = Regression(faults={5: 1e3})
    fit(engine, model, [at_batch(1, observe), rolling_back()], limit_val_batches=0)
    assert_close(model.body.net[2].seen.state_dict(), observed_by_a_plain_loop([0], [1, 2, 3, 6, 7]))


def test_a_module_that_joined_after_the_restore_point_loses_only_the_bad_forward():
    model, rollback = Regression(batches=6, faults={5: NAN}), lb.SpikeRollback(patience=0)
    trainer = fit("single", model, [at_batch(3, observe), rollback], limit_val_batches=0)
    assert_close(model.body.net[2].seen.state_dict(), observed_by_a_plain_loop([0, 1, 2], [3, 4]))
    assert_close(full_weights(trainer), PlainRun().weights)


def normalised():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Sequential(torch.nn.BatchNorm1d(8, affine=False)))


def reset(module, optimizer):
    module.body.net[1] = normalised()[1].to(module.body.net[1][0].running_mean.device)


def remove(module, optimizer=None):
    module.body.net[1] = torch.nn.Identity()


@on_engines("single", "ddp", "fsdp2")
def test_an_average_follows_the_buffers_of_a_module_that_takes_the_place_of_another(engine):
    plain, name, expected = PlainRun(normalised), "body.net.1.0.running_mean", torch.zeros(8)
    for number in range(8):
        if number == 3:
            reset(plain.model, None)
        expected.lerp_(plain.train([number]).model.get_buffer(name), 0.5)
    fit(engine, Regression(normalised), [at_batch(3, reset), ema := lb.EMA(0.5)])
    assert_close(saved_average(ema)[name], expected)


@on_engines("single", "ddp")
def test_a_rollback_to_before_a_module_was_replaced_undoes_only_the_bad_batch_in_the_new_one(engine):
    plain = PlainRun(normalised).train([0, 1, 2])
    reset(plain.model, None)
    model = Regression(normalised, batches=6, faults={5: NAN})
    fit(engine, model, [at_batch(3, reset), lb.SpikeRollback(patience=0)], limit_val_batches=0)
    assert_close(model.body.net[1].state_dict(), plain.train([3, 4]).model.body.net[1].state_dict())
    assert_close(model.body.net[0].state_dict(), PlainRun(normalised).model.body.net[0].state_dict())


@on_engines("single", "fsdp2")  # DDP itself fails once its last buffer has gone.
def test_an_average_drops_the_buffers_of_a_module_that_has_left(engine):
    plain = PlainRun(normalised).train([0, 1, 2])
    remove(plain.model, None)
    fit(engine, Regression(normalised), [at_batch(3, remove), ema := lb.EMA(0.5)])
    assert_close(saved_average(ema), plain.train([3, 4, 5, 6, 7]).average)


def rename(module, optimizer=None):
    """The same parameter is then `bias_orig`. It stays the last one, so the optimizer's state still fits."""
    prune.identity(module.body.net[2], "bias")


def renamed(weights):
    return {name.replace("2.bias", "2.bias_orig"): value for name, value in weights.items()}


@on_engines("single", "ddp")
def test_the_average_of_a_weight_that_was_renamed_in_mid_run_is_exported_and_lent(engine, tmp_path):
    ema, model, expected = lb.EMA(0.5), Regression(), renamed(PlainRun().train(range(8)).average)
    model.body.register_buffer("any", torch.ones(1, dtype=torch.long))  # DDP looks for buffers only if it began so.
    trainer = fit(engine, model, [at_batch(3, rename), ema])
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    exported = lb.load_averaged(tmp_path / "last.ckpt")
    assert exported.keys() == model.state_dict().keys()
    assert_close({name: exported[name] for name in expected}, expected)
    with ema.averaged():
        assert_close({name: value.detach().cpu() for name, value in model.named_parameters()}, expected)


def test_the_average_of_a_weight_that_was_renamed_in_mid_run_is_resumed(tmp_path):
    def rename_and_save(module, optimizer):
        rename(module)
        module.trainer.save_checkpoint(tmp_path / "renamed.ckpt")

    fit("single", Regression(), [at_batch(3, rename_and_save), lb.EMA(0.5), lb.ExactResume()])
    rename(model := Regression())
    fit("single", model, [ema := lb.EMA(0.5), lb.ExactResume()], ckpt_path=tmp_path / "renamed.ckpt")
    assert_close(saved_average(ema), renamed(PlainRun().train(range(8)).average))


def test_a_lazy_module_that_joins_in_mid_run_is_covered_once_it_has_its_shape():
    def observe_lazily(module, optimizer):
        observe(module, optimizer)
        module.body.net[2].seen = torch.nn.LazyBatchNorm1d(affine=False, device=module.device)

    model = Regression(faults={5: NAN})
    trainer = fit("single", model, [at_batch(3, observe_lazily), lb.NonFiniteGuard()], limit_val_batches=0)
    assert_close(model.body.net[2].seen.state_dict(), observed_by_a_plain_loop([0, 1, 2], [3, 4, 6, 7]))
    assert_close(full_weights(trainer), PlainRun().train([0, 1, 2, 3, 4, 6, 7]).weights)


@pytest.mark.parametrize("hook", ["on_validation_start", "on_train_epoch_end"])
def test_buffers_that_leave_after_the_last_update_are_not_lent_or_saved(hook, tmp_path):
    class Removing(Regression):
        def on_train_end(self):
            with ema.averaged():
                lent.update(copy.deepcopy(self.state_dict()))
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")

    ema, model, lent = lb.EMA(0.5), Removing(normalised), {}
    setattr(model, hook, lambda: remove(model))
    fit("single", model, [ema])
    average = PlainRun(normalised).train(range(8)).average
    expected = {name: average[name] for name in model.state_dict()}
    assert_close({name: value.cpu() for name, value in lent.items()}, expected)
    assert_close(lb.load_averaged(tmp_path / "last.ckpt"), expected)
    ema.copy_to(model)
    assert_close(full_weights(model.trainer), expected)
    remove(model := Regression(normalised))
    fit("single", model, [ema := lb.EMA(0.5)], ckpt_path=tmp_path / "last.ckpt")
    assert_close(saved_average(ema), expected)


def test_an_average_still_knows_the_first_name_of_a_weight_after_a_later_run():
    ema, model = lb.EMA(0.5), Regression()
    trainer = fit("single", model, [at_batch(3, rename), ema])
    trainer.validate(model, verbose=False)
    prune.remove(model.body.net[2], "bias")
    ema.copy_to(model)
    assert_close(full_weights(trainer), PlainRun().train(range(8)).average)


def test_a_rebuild_finds_a_renamed_weight_in_the_snapshots_from_before_a_resume(tmp_path):
    def rebuilt(change, folder):
        def change_and_save(module, optimizer):
            change(module)
            module.trainer.save_checkpoint(folder / "middle.ckpt")

        def callbacks():
            return [lb.PostHocEMA(folder, snapshot_every=1), lb.ExactResume()]

        fit("single", Regression(), [at_batch(5, change_and_save), *callbacks()])
        change(model := Regression())
        fit("single", model, callbacks(), ckpt_path=folder / "middle.ckpt").save_checkpoint(folder / "last.ckpt")
        return lb.load_averaged(folder / "last.ckpt", sigma_rel=0.2, max_misfit=1)

    expected, found = renamed(rebuilt(lambda module: None, tmp_path / "a")), rebuilt(rename, tmp_path / "b")
    assert_close({name: found[name] for name in expected}, expected)


@on_engines("ddp", "fsdp2", "zero3")
def test_ranks_that_share_an_average_agree_on_the_buffers_that_left_after_the_last_update(engine):
    ema, average = lb.EMA(0.5), PlainRun(normalised).train(range(8)).average
    fit(engine, Regression(normalised), [at("on_train_end", lambda _, module: remove(module)), ema])
    assert_close(saved_average(ema), {name: value for name, value in average.items() if ".net.1." not in name})
