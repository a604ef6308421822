"""The reference is complete, and what it quotes is in the source."""

import ast
import inspect
import re
from functools import cache

import pytest

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support import ROOT

API_PAGES = {"ballast": lb, "rules": lb.rules, "testing": lb.testing}
MADE_BY_BALLAST = ("Batch", "Step", "Timings", "UsageReport", "UpdateReport", "Verdict", "Reason")
"""A user reads these and never builds one, so their pages list fields and no arguments."""


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def entries(name):
    """From each name on an API page to the members that the page lists."""
    pattern = rf"^::: {API_PAGES[name].__name__}\.(\w+)(?:\n +options:\n +members: \[(.*)\])?"
    found = re.findall(pattern, page(f"reference/api/{name}"), re.MULTILINE)
    return {public: re.findall(r"\w+", members) for public, members in found}


def arguments_of(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def described_in(docstring):
    section = re.search(r"^Args:\n((?:    .*\n?)+)", inspect.cleandoc(docstring or ""), re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []


@cache
def source_nodes():
    return [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]


@cache
def source_texts():
    """The strings of the source but for its docstrings, with `…` for each value in an f-string."""
    docstrings = {node.value for node in source_nodes() if isinstance(node, ast.Expr)}
    texts = []
    for node in source_nodes():
        if isinstance(node, ast.JoinedStr):
            texts.append("".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            texts.append(node.value)
    return "\n".join(texts)


@pytest.mark.parametrize("name", API_PAGES)
def test_every_public_name_is_on_its_page(name):
    module = API_PAGES[name]
    assert set(entries(name)) == set(module.__all__) - {"rules"}


def test_every_argument_is_described():
    for name, module in API_PAGES.items():
        for public in entries(name):
            thing = getattr(module, public)
            if not callable(thing):
                continue
            assert thing.__doc__, public
            function = thing.__init__ if inspect.isclass(thing) else thing
            is_error = inspect.isclass(thing) and issubclass(thing, lb.BallastError)
            if inspect.isfunction(function) and public not in MADE_BY_BALLAST and not is_error:
                assert sorted(described_in(thing.__doc__)) == sorted(arguments_of(function)), public


def test_every_listed_method_mentions_its_arguments():
    for name, module in API_PAGES.items():
        for public, members in entries(name).items():
            thing = getattr(module, public)
            for member in members:
                assert hasattr(thing, member) or member in thing.__dataclass_fields__, f"{public}.{member}"
                method = getattr(thing, member, None)
                if inspect.isfunction(method) and thing is not lb.StepCallback:  # Ballast calls the phases itself.
                    assert method.__doc__, f"{public}.{member}"
                    mentioned = {*described_in(method.__doc__), *re.findall(r"`(\w+)`", method.__doc__)}
                    assert set(arguments_of(method)) <= mentioned, f"{public}.{member}"


def test_every_flag_is_in_the_section_of_its_command(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    sections = dict(re.findall(r"^## ballast (\w+)\n(.*?)(?=^## |\Z)", page("reference/command"), re.MULTILINE | re.S))
    assert set(sections) == set(re.findall(r"^    (\w+)", help_of(), re.MULTILINE))
    for command, section in sections.items():
        flags = set(re.findall(r"^  (--[\w-]+)", help_of(command), re.MULTILINE))
        assert flags
        assert flags <= set(re.findall(r"`(--[\w-]+)", section)), command


def test_every_kind_of_incident_and_every_field_of_a_bad_step_is_listed():
    calls = [node for node in source_nodes() if isinstance(node, ast.Call)]
    reports = re.compile(r"(report_incident|report_fault|write_incident)$")
    named = set(lb.BadStepError.__annotations__)
    for call in calls:
        if any(isinstance(part, ast.Name) and reports.match(part.id) for part in (call.func, *call.args[:1])):
            named |= {part.value for part in call.args if isinstance(part, ast.Constant)}
            named |= {keyword.arg for keyword in call.keywords} - {None, "routine"}
    assert {"skip", "hang", "replica_mismatch", "loss_scale"} <= named
    assert named <= set(re.findall(r"`(\w+)`", page("reference/metrics")))


def test_every_listed_metric_is_in_the_source():
    metrics = re.findall(r"^\| `(.+?)`", page("reference/metrics").split("\n## ")[1], re.MULTILINE)
    assert metrics
    assert [name for name in metrics if re.sub(r"<\w+>", "…", name) not in source_texts()] == []


def test_every_message_in_the_troubleshooting_page_is_in_the_source():
    cells = re.findall(r"^\| (`.+?) \| ", page("troubleshooting"), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.+?)`", cell)]
    assert len(quotes) > 30
    patterns = {quote: ".*".join(map(re.escape, quote.split(" … "))) for quote in quotes}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, source_texts())] == []
