"""What the two releases that named private classes have pickled still opens, with its state, and goes on."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.fabric.utilities.load import _lazy_load

import lightning_ballast as lb
from lightning_ballast.checkpoint import old_pickles
from tests.callbacks.test_pickles import private_names, record
from tests.support import ROOT, pickled, plain_recovery
from tests.support.everything import TaughtNet
from tests.support.running import assert_close, assert_same, fit, on_engines, rank, saved_average

# It holds `every_callback` with `freeze=2`, unused and after four steps of `TaughtNet`. Never regenerate it.
FIXTURE = ROOT / "tests" / "fixtures" / "callbacks-1.pickle"
EXPECTED = {"frozen": lambda step: ["net.blocks.0"] * (step < 2), "clip": True}


def test_unused_ones_train_as_new_ones_do(tmp_path):
    callbacks, model = pickle.loads(FIXTURE.read_bytes())["unused"], TaughtNet(4)
    callbacks[1].folder = tmp_path
    fit("single", model, callbacks)
    assert_close(model.seen["validate"], [plain_recovery.train(4, **EXPECTED).output(averaged=True)])


def test_used_ones_hold_their_state():
    used = {type(callback): callback for callback in pickle.loads(FIXTURE.read_bytes())["used"]}
    average, expected = saved_average(used[lb.EMA]), plain_recovery.train(4, **EXPECTED).average
    assert_close({name: average[name] for name in expected}, expected)
    assert used[lb.LayerFreezer].state_dict()["optimizer_notes"]["missed_steps"]["net.blocks.0.gain"] == 2
    assert used[lb.GradientClip].state_dict()["optimizers"][0]["steps"] == used[lb.StepTimer].timings.steps == 4
    assert not used[lb.UnusedParameters].report.has_findings


def checkpoint(release):
    """`tests/support/pickled.py` wrote it under that release. Never regenerate it."""
    return ROOT / "tests" / "fixtures" / f"pickles-{release}.ckpt"


class AfterEveryRename(pickle.Unpickler):
    """Finds none of today's private classes, as when all have been moved or renamed."""

    def find_class(self, module, name):
        package, _, path = module.partition(".")
        is_ours = package == "lightning_ballast"
        return old_pickles._find_class(path, name) if is_ours else super().find_class(module, name)


READERS = {
    "today": lambda file: torch.load(file, weights_only=False),
    "renamed": lambda file: torch.load(
        file, pickle_module=SimpleNamespace(__name__="renamed", Unpickler=AfterEveryRename), weights_only=False
    ),
}
each_release = pytest.mark.parametrize("release", ["632921e", "72aaecd"])


def extras(release, reader="today"):
    return READERS[reader](checkpoint(release))["hyper_parameters"]["extras"]


RULES_THAT_ARE_GONE = ("streak", "passed", "settles_until", "trusts_regular_steps")
"""`SpikeRollback` no longer has the rules that these fields served."""


def assert_holds(state, stored):
    """A state of today has all that the release itself stored, and may have more fields."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format_version", *RULES_THAT_ARE_GONE}:
            is_longer = key == "history" and stored[key].shape == (3,)  # `ZScoreNorm` has since gained a counter.
            assert_holds(state[key][:3] if is_longer else state[key], stored[key])
    else:
        assert_same(state, stored, 0)


@each_release
@pytest.mark.parametrize("reader", READERS)
def test_each_callback_has_the_state_that_its_release_stored(release, reader):
    saved = READERS[reader](checkpoint(release))
    found = saved["hyper_parameters"]["extras"]
    stateful = [each for each in found["after"] if each.state_key in saved["callbacks"]]
    assert len(stateful) == len(saved["callbacks"]) >= 9
    for callback in stateful:
        assert_holds(callback.state_dict(), saved["callbacks"][callback.state_key])
    for callback, state in zip(found["during"], found["states during"], strict=True):
        if not isinstance(callback, lb.ExactResume):  # Its position was the run's.
            assert_holds(callback.state_dict(), state)
    assert found["after"][9].timings.steps == pickled.STEPS
    assert not found["after"][6].report.has_findings
    assert not private_names(found)


@each_release
@pytest.mark.parametrize("moment", ["unused", "during", "after"])
def test_each_callback_has_its_arguments_and_the_users_attributes(release, moment):
    old = extras(release, "renamed")[moment]
    later = {"weights_only", "joint", "warmup_steps", "thawing", "schedule"} if release == "632921e" else set()
    for callback, new in zip(old, pickled.make_callbacks(old[2].folder), strict=False):
        assert type(callback) is type(new)
        arguments, expected = record(callback)["arguments"], record(new)["arguments"]
        # 72aaecd stored its default, which cannot be told from the user's choice.
        skipped = later | {"weights_only"} if type(new) is pickled.TaggedEMA else later
        assert {k: v for k, v in arguments.items() if k not in skipped} == {
            k: v for k, v in expected.items() if k not in skipped
        }
        assert record(callback)["attributes"].keys() - {"timings", "report"} == record(new)["attributes"].keys()
    assert (old[1].tag, old[1]._counts, old[7].max_consecutive) == ("tagged", [1, 2], 7.5)
    assert record(old[5])["arguments"]["schedule"]["stem"] == [[0, 1], [4, -1]]


@each_release
def test_the_checkpoint_resumes_with_the_callbacks_of_its_hyperparameters(release, tmp_path):
    model = pickled.Project.load_from_checkpoint(checkpoint(release), **pickled.ANY_OBJECT)
    callbacks = model.hparams.pop("extras")["unused"]
    callbacks[2].folder = tmp_path
    new = pickled.make_callbacks(tmp_path)[: len(callbacks)]
    if release == "632921e":
        new[4:6] = lb.GradientClip(new[4].rule), lb.LayerFreezer({"stem": [[0, 1], [4, -1]]}, eval_mode=False)
    runs = [pickled.train(each, tmp_path, steps=9, ckpt_path=checkpoint(release)) for each in (callbacks, new)]
    assert_close(*(run.lightning_module.state_dict() for run in runs), 0)
    assert_same(callbacks[0].state_dict(), new[0].state_dict(), 0)
    assert callbacks[0].num_updates > extras(release)["after"][0].num_updates


@each_release
def test_it_opens_with_placeholders_for_its_tensors(release):
    """Lightning reads a full checkpoint of FSDP lazily, and a user may look into one without its values."""
    lazy = _lazy_load(checkpoint(release))["hyper_parameters"]["extras"]["after"]
    assert_same([each.state_dict() for each in lazy], [each.state_dict() for each in extras(release)["after"]], 0)
    bare = torch.load(checkpoint(release), map_location="meta", weights_only=False)
    assert bare["hyper_parameters"]["extras"]["after"][0].rule == lb.rules.HalfLife(2)


@each_release
@pytest.mark.parametrize("reader", READERS)
def test_rules_modules_and_a_model_from_mid_run_work(release, reader, tmp_path):
    found = extras(release, reader)
    others, model = found["others"], found["model"]
    assert others["scaler"]({"x": torch.tensor([3.0, 2.0])})["x"].tolist() == [1, 0]
    assert others["decoder"](torch.tensor([0.1, 0.9])).tolist() == [0, 1]
    assert others["rule"].per_step(3) == lb.rules.PowerDecay(0.1).per_step(3)
    assert type(others["error"]) is lb.ConfigurationError
    before = model.student.weight.clone()
    pickled.train([lb.EmbeddingCache("student")], tmp_path, model=model, steps=1)
    assert not torch.equal(model.student.weight, before)


def test_rare_states_are_kept():
    others = extras("72aaecd", "renamed")["others"]
    assert others["failed"].state_dict()["resume"]["step"] == 2
    for name, state in others["states"].items():
        assert_holds(others[name].state_dict(), state)
    assert record(others["expecting"])["state"]["expects_spike"]
    assert record(others["fractions"])["arguments"]["schedule"] == {"stem": [[0.25, 0.5]]}
    assert (vars(others["own"]), others["verdict"]) == ({"note": "mine"}, lb.Verdict.SKIP)


@on_engines("ddp")
def test_the_shares_that_two_ranks_pickled_make_the_whole_average(engine):
    for release in ("632921e", "72aaecd"):
        shares = extras(release, "renamed")["shares"]
        assert_close(saved_average(shares[rank()]["ema"]), shares[0]["state"]["average"]["tensors"], 0)


def test_every_old_name_is_found_and_hides_no_module_of_today():
    package = Path(lb.__file__).parent
    for path, names in old_pickles._CLASSES.items():
        module, file = sys.modules[f"lightning_ballast.{path}"], package.joinpath(*path.split("."))
        assert (module.__spec__ is not None) == (file.with_suffix(".py").exists() or (file / "__init__.py").exists())
        for name in names.split():
            assert callable(pickle.loads(f"c{module.__name__}\n{name}\n.".encode()))


def test_no_code_imports_from_a_module_that_only_old_pickles_know():
    """After a move, such an import would quietly give a stand-in."""
    modules = [sys.modules[f"lightning_ballast.{path}"] for path in old_pickles._CLASSES]
    imports = [f"from {module.__name__} import" for module in modules if module.__spec__ is None]
    files = [file for folder in ("src", "tests", "tests_gpu", "ci") for file in (ROOT / folder).rglob("*.py")]
    texts = {file: file.read_text() for file in files}
    assert imports
    assert not [(file, line) for file, text in texts.items() for line in imports if line in text]
