import copy
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.support.models import Ramp
from tests.support.releases import needs_torch_geometric
from tests.support.running import assert_close, fit, leftovers, make_trainer, on_engines

Pair = namedtuple("Pair", "x label")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Graph:
    """The attributes live in a dict of its own, which a plain copy would share."""

    def __init__(self, **store):
        vars(self)["_store"] = store

    def __getattr__(self, name):
        if name not in vars(self).get("_store", ()):
            raise AttributeError(name)
        return self._store[name]

    def __setattr__(self, name, value):
        self._store[name] = value


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Same:
    """A loader that yields the very same object each time."""

    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return 1

    def __iter__(self):
        yield self.batch


class Looking(Ramp):
    def __init__(self, train, other=None):
        super().__init__()
        self.got = []
        self.train_dataloader = lambda: train
        self.val_dataloader = self.test_dataloader = self.predict_dataloader = lambda: train if other is None else other

    def training_step(self, batch, batch_idx):
        self.got.append(batch)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.got.append(batch)

    test_step = predict_step = validation_step


@pytest.mark.parametrize(
    ("path", "pack", "unpack"),
    [
        ("", lambda x: x, lambda batch: batch),
        (0, lambda x: (x, "label"), lambda batch: batch[0]),
        ("x", lambda x: Pair(x, 1), lambda batch: batch.x),
        ("x", lambda x: {"x": x}, lambda batch: batch["x"]),
        ("a.b", lambda x: {"a.b": x}, lambda batch: batch["a.b"]),
        ("x", lambda x: Graph(x=x), lambda batch: batch.x),
        ("1.graph.x", lambda x: [0, {"graph": SimpleNamespace(x=[x])}], lambda batch: batch[1]["graph"].x[0]),
        ("*.x", lambda x: [Graph(x=x), Graph(x=x)], lambda batch: batch[1].x),
    ],
)
def test_the_model_always_sees_5_and_the_dataset_keeps_10(path, pack, unpack):
    cached = pack(torch.tensor([10.0]))
    model, trainer = Looking(Same(cached)), make_trainer("single", [lb.InputNormalizer({path: 2})], max_epochs=2)
    for stage in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        stage(model)
    assert [(type(batch), unpack(batch).item()) for batch in model.got] == [(type(cached), 5)] * 7
    assert unpack(cached) == 10
    assert not leftovers(trainer)


@pytest.mark.parametrize("path", ["pos", "atom.pos", "atom__near__atom.pos"])
@needs_torch_geometric
def test_pytorch_geometric(path):
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.loader import DataLoader as GraphLoader

    def store(graph):
        return graph if path == "pos" else graph["atom"] if path == "atom.pos" else graph["atom", "near", "atom"]

    graphs = [Data() if path == "pos" else HeteroData() for _ in range(3)]
    for graph, values in zip(graphs, ([1.0], [1.0, 5.0], [5.0]), strict=True):
        store(graph).pos = torch.tensor(values)
    normalizer, timer = lb.InputNormalizer({path: "fit"}), lb.StepTimer()
    model = Looking(GraphLoader(graphs, batch_size=3))
    fit("single", model, [normalizer, timer])
    assert [store(batch).pos.tolist() for batch in model.got] == [[-1, -1, 1, 1]] * 2
    assert store(normalizer.transform(graphs[1])).pos.tolist() == [-1, 1]
    assert store(graphs[1]).pos.tolist() == [1, 5]
    assert timer.timings.samples == 3


def test_a_dict_whose_missing_attributes_are_key_errors():
    model, timer = Looking(Same(AttributeDict(x=torch.full((3,), 10.0)))), lb.StepTimer()
    fit("single", model, [lb.InputNormalizer({"x": 2}), timer])
    assert (model.got[0].x.tolist(), timer.timings.samples) == ([5] * 3, 3)


def test_several_loaders_and_a_field_that_one_lacks():
    both, one = Same({"x": torch.tensor(10), "y": torch.tensor(9.0)}), Same({"x": torch.tensor(6.0)})
    model = Looking(CombinedLoader({"a": both, "b": [one, both]}), [both, one])
    fit("single", model, [lb.InputNormalizer({"x": 2, "y": {"mean": 1, "std": 4}}, optional="y")])
    assert model.got == [{"a": {"x": 5, "y": 2}, "b": [{"x": 3}, {"x": 5, "y": 2}]}, {"x": 5, "y": 2}, {"x": 3}]


DATA = 1e4 + torch.randn(23, 3, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * torch.tensor(
    [1, 9]
)
FIELDS = {"x": "fit", "image": {"mean": "fit", "std": "fit", "dim": 1}, "y": {"std": "fit", "dim": None}}


def loader(**options):
    return DataLoader([{"x": row, "image": row, "y": row} for row in DATA], batch_size=4, **options)


def expected_batch(rows, of=DATA):
    def standardised(*dims):
        return (rows - of.mean(dims, keepdim=True)) / of.std(dims, correction=0, keepdim=True)

    return {"x": standardised(0, 1), "image": standardised(0, 2), "y": rows / of.std(correction=0)}


@on_engines()
def test_fitted_statistics_are_those_of_the_whole_data_and_are_saved(engine, tmp_path):
    whole = Same(dict.fromkeys(FIELDS, DATA))
    model, normalizer = Looking(loader(shuffle=True, drop_last=True), whole), lb.InputNormalizer(FIELDS)
    trainer = fit(engine, model, [normalizer], use_distributed_sampler=True, num_sanity_val_steps=1)
    assert_close(
        [model.got[0], model.got[-1]], [expected_batch(DATA)] * 2, 1e-4
    )  # FSDP and DeepSpeed cast to float32, and y is 1,500
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    resumed = Looking(Same(dict.fromkeys(FIELDS, DATA[:2])))
    fit(engine, resumed, [lb.InputNormalizer(FIELDS)], ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert_close(resumed.got[-1], expected_batch(DATA[:2]), 1e-4)
    for transform in (lb.load_normalizer(tmp_path / "last.ckpt"), normalizer.transform):
        assert_close(transform.inverse(expected_batch(DATA)), whole.batch, 1e-9)


@on_engines("ddp", "fsdp1", "zero2")
def test_a_16_bit_run_scales_before_it_rounds(engine):
    model = Looking(Same({"x": torch.tensor([10_001.0]), "other": torch.ones(1)}))
    fit(engine, model, [lb.InputNormalizer({"x": {"mean": 10_000}})], precision="bf16-true")
    assert [(value.dtype, value.item()) for value in model.got[0].values()] == [(torch.bfloat16, 1)] * 2


@on_engines("ddp")
def test_a_loader_that_shards_itself_and_a_rank_with_little_data(engine):
    rows = DATA.split([22, 1])[torch.distributed.get_rank()]
    normalizer = lb.InputNormalizer(FIELDS)
    fit(engine, Looking(Same(dict.fromkeys(FIELDS, rows))), [normalizer])
    assert_close(normalizer.transform(dict.fromkeys(FIELDS, DATA)), expected_batch(DATA), 1e-9)


def test_fitting_reads_at_most_max_samples_and_leaves_the_shuffle_alone():
    def order(callbacks):
        torch.manual_seed(0)
        model = Looking(DataLoader([{"x": torch.tensor([float(i)]), "id": i} for i in range(9)], shuffle=True))
        fit("single", model, callbacks)
        return [batch["id"].item() for batch in model.got]

    normalizer = lb.InputNormalizer({"x": "fit"}, max_samples=2)
    assert order([normalizer]) == order([])
    two = torch.randperm(9, generator=torch.Generator().manual_seed(0))[:2].double()
    assert normalizer.transform["x"].mean == two.mean()


def test_the_transform_outside_a_trainer():
    transform = lb.InputNormalizer({"x": {"mean": [1, 2], "std": [2, "4e0"], "dim": 0}}).transform
    batch = Frozen(torch.tensor([[3.0], [10.0]]))
    assert transform(batch).x.tolist() == [[1], [2]]
    assert_close(copy.deepcopy(transform).inverse(transform(batch)).x, batch.x, 0)
    assert lb.OneHotDecoder(dim=0)(torch.tensor([[1.0, 5.0], [2.0, 5.0]])).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"x": 3, "y": "fit"}, "x"), ({"y": "fit"}, "x"), ({"x": 2, "y": "fit", "z": 2}, "z")],
    ids=["changed", "removed", "added"],
)
def test_another_scaling_than_the_checkpoints_is_refused(fields, named):
    state, normalizer = lb.InputNormalizer({"x": 2, "y": 5}).state_dict(), lb.InputNormalizer(fields)
    with pytest.raises(lb.CheckpointError, match=f"another scaling of '{named}' than.*load_from_checkpoint"):
        normalizer.load_state_dict(state)
    assert "y" not in normalizer.state_dict()["fields"]
    (way_out := lb.InputNormalizer({"x": "fit", "y": 5})).load_state_dict(state)
    assert way_out.transform["x"].std == 2


def test_fixed_values_that_differ_only_by_rounding_give_way_to_the_checkpoints():
    """A script that computes them at each start gets other last digits on another machine."""

    def computed(data):
        return lb.InputNormalizer({"x": {"mean": data.mean(0), "std": data.std(0)}})

    data = torch.randn(1000, 3, generator=torch.Generator().manual_seed(0))
    data -= data.mean(0)
    first, second = computed(data), computed(data.double())
    assert not torch.equal(first.transform["x"].mean, second.transform["x"].mean)
    second.load_state_dict(first.state_dict())
    assert_close(second.transform.state_dict(), first.transform.state_dict(), 0)
    for other in (data + 1e-3, data * 1.001, data[:, :2]):
        with pytest.raises(lb.CheckpointError, match="another scaling"):
            computed(other).load_state_dict(first.state_dict())


def test_a_field_to_fit_that_the_checkpoints_model_got_unscaled_is_refused(tmp_path):
    batches = Same({"x": DATA, "y": DATA})
    fit("single", Looking(batches), [lb.InputNormalizer({"x": "fit"})]).save_checkpoint(path := tmp_path / "last.ckpt")
    model, normalizer = Looking(batches), lb.InputNormalizer({"x": "fit", "y": "fit"})
    with pytest.raises(lb.CheckpointError, match="another scaling of 'y' than"):
        fit("single", model, [normalizer], ckpt_path=path, max_epochs=2)
    assert not model.got


def test_a_checkpoint_from_before_the_first_step_has_nothing_fitted_yet(tmp_path):
    model, path = Looking(Same({"x": DATA})), tmp_path / "first.ckpt"
    model.on_fit_start = lambda: model.trainer.save_checkpoint(path)
    fit("single", model, [first := lb.InputNormalizer({"x": "fit"})])
    assert not torch.load(path)["callbacks"][first.state_key]["fields"]
    fit("single", Looking(Same({"x": DATA})), [second := lb.InputNormalizer({"x": "fit"})], ckpt_path=path)
    assert_close(second.transform.state_dict(), first.transform.state_dict(), 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": 0}, "scale of 'x' is zero"),
        ({"x": [1, 0]}, r"zero at the features \[1\]"),
        ({"x": "large"}, "scale of 'x'.*got 'large'"),
        ({"x": float("nan")}, "finite number"),
        ({"x": {"mean": [1, 2], "std": [1, 2, 3]}}, "2 means and 3 scales"),
        ({"x": {"sigma": 1}}, "Use 'mean', 'std'"),
        (["x"], "must be a dict"),
        ({"x": 2}, "no field 'x'. Its tensors are at 'inner.x', 'constant'"),
        ({"inner.x": [1, 2]}, r"2 values for dimension -1 of 'inner.x', whose shape is \(2, 3\)"),
        ({"name": 2}, "holds a str"),
        ({"constant": "fit"}, r"features \[0\] of 'constant' are constant.*min_std"),
        ({"inner.x": "fit"}, "NaN or an infinity"),
    ],
    ids=str,
)
def test_bad_fields(fields, message):
    batch = {"constant": torch.full((3, 1), 0.1), "name": "a", "inner": {"x": torch.full((2, 3), torch.nan)}}
    with pytest.raises(lb.ConfigurationError, match=message):
        fit("single", Looking(Same(batch)), [lb.InputNormalizer(fields)])


def test_what_cannot_be_fitted_or_reached_is_refused():
    class Fetching(Ramp):
        def training_step(self, dataloader_iter):
            raise NotImplementedError

    with pytest.raises(lb.ConfigurationError, match=r"not fitted yet.*ckpt_path"):
        make_trainer("single", [lb.InputNormalizer({"x": "fit"})]).test(Looking(loader()))
    with pytest.raises(lb.ConfigurationError, match="read only once"):
        fit("single", Looking(iter(loader())), [lb.InputNormalizer({"x": "fit"})])
    with pytest.raises(lb.UnsupportedError, match="dataloader_iter"):
        fit("single", Fetching(), [lb.InputNormalizer({"x": 2})])


def test_fitting_sees_the_transfer_hooks_as_training_does():
    class Augmenting(Looking):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch["x"] * (3 if self.trainer.training else 1)}

    normalizer, data = lb.InputNormalizer({"x": {"mean": "fit"}}), Same({"x": torch.ones(2)})
    fit("single", Augmenting(data), [normalizer], num_sanity_val_steps=1)
    assert normalizer.transform["x"].mean == 3
    with pytest.raises(lb.ConfigurationError, match="one by one, but `on_after_batch_transfer`"):
        fit("single", Augmenting([data, data]), [lb.InputNormalizer({"x": "fit"})])


def test_loaders_that_validation_combines_and_a_hook_that_merges_them():
    class Merging(Looking):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch["a"]["x"] + batch["b"]["x"]} if self.trainer.training else batch

    loaders = dict.fromkeys("ab", Same({"x": torch.tensor(2.0)}))
    model = Merging(loaders, CombinedLoader(loaders, "max_size_cycle"))
    fit("single", model, [lb.InputNormalizer({"x": 2})])
    assert model.got == [{"x": 2}, {"a": {"x": 1}, "b": {"x": 1}}]
