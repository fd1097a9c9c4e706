"""The manual's code runs, its links lead somewhere, and the layers are as it says."""

import ast
import re
import shlex

import pytest
from torch.nn.utils import parameters_to_vector
from toys import REPOSITORY

import hogwild
from hogwild.cli import flags
from hogwild.driver.supervisor import Supervisor

PAGES = [
    *sorted(REPOSITORY.glob("*.md")),
    *sorted(REPOSITORY.glob("docs/*.md")),
    *sorted(REPOSITORY.glob("examples/*/*.md")),
]
LAYERS = [
    "results errors ensemble compat sweeps misnamed __version__",
    "runtime",
    "jit",
    "context",
    "config optim checkpoint model batching",
    "scheduling",
    "data reporting distributed pool",
    "worker",
    "verify",
    "speedups probe",
    "evaluation strategies",
    "driver",
    "trainer estimation",
    "cli demo sklearn",
    "__main__ __init__",
]


def name_of(page):
    return str(page.relative_to(REPOSITORY))


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name_of)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hogwild.runtime.process.cpus.cgroup_quota", lambda: 2)
    namespace, blocks = {"__name__": "__main__"}, re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    changes = watch_training(monkeypatch)
    for block in blocks:
        exec(compile(block, name_of(page), "exec"), namespace)
    assert len(changes) >= sum("hogwild.train(" in block for block in blocks)
    assert all(changes), "a call of train left the weights as they were"
    assert any("assert " in block for block in blocks), "a page must check what it claims of its example"


def watch_training(monkeypatch):
    """For each run that takes a step: whether its weights changed and are finite."""
    changes, supervise = [], Supervisor.run

    def watched(self):
        model, steps = self._run.model, self._run.progress.steps
        before = parameters_to_vector(model.parameters())
        stopped = supervise(self)
        after = parameters_to_vector(model.parameters())
        changes.append(after.isfinite().all() and (self._run.progress.steps == steps or not after.equal(before)))
        return stopped

    monkeypatch.setattr(Supervisor, "run", watched)
    return changes


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for command in re.findall(r"-m hogwild (.*)", block):
            _, rest = flags.parsers()[0].parse_known_args(shlex.split(command, comments=True))
            source = (REPOSITORY / rest[0] / "job.py").read_text() if rest[1:] else ""
            assert all(f"    {word[2:].replace('-', '_')}:" in source for word in rest if word.startswith("--"))
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)  # `members[0](x)` is no link
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_option():
    reference = (REPOSITORY / "docs/reference.md").read_text()
    assert [name for name in hogwild.train.__kwdefaults__ if f"`{name}`" not in reference] == []


def test_imports_point_down_only():
    height = {name: place for place, names in enumerate(LAYERS) for name in names.split()}
    for path in (REPOSITORY / "hogwild").rglob("*.py"):
        own = path.relative_to(REPOSITORY / "hogwild").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hogwild"):
                for alias in node.names:
                    assert height[f"{node.module}.{alias.name}".split(".")[1]] <= height[own], (path, node.module)


def test_jit_imports_only_the_runtime():
    texts = [path.read_text() for path in (REPOSITORY / "hogwild/jit").rglob("*.py")]
    assert {name for text in texts for name in re.findall(r"(?:from|import) hogwild\W+(\w+)", text)} == {
        "jit",
        "runtime",
    }
