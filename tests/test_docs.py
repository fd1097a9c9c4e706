"""The manual's code runs, its links lead somewhere, and the layers are as it says."""

import ast
import re
import shlex

import pytest
from toys import REPOSITORY

import hogwild
from hogwild.commands import flags

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")), *sorted(REPOSITORY.glob("examples/*/*.md"))]
LAYERS = ["records runtime", "optim", "parts", "modes", "run", "trainer", "commands demo", "cli", "__main__ __init__"]


def name_of(page):
    return str(page.relative_to(REPOSITORY))


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name_of)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hogwild.runtime.cpus.cgroup_quota", lambda: 2)
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, name_of(page), "exec"), namespace)
    assert namespace["hogwild"] is hogwild


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for command in re.findall(r"-m hogwild (.*)", block):
            _, rest = flags.parsers()[0].parse_known_args(shlex.split(command, comments=True))
            source = (REPOSITORY / rest[0] / "job.py").read_text() if rest else ""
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
