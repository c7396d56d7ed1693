"""The shape of the code, and docs that keep in step with it."""

import ast
import importlib
import json
import re
import subprocess
import sys

import pytest
from support import ROOT

from pilotcg.cli import COMMANDS
from pilotcg.decide.verdict import OUTCOME_OF_CAUSE
from pilotcg.policy import file as policy_file
from pilotcg.policy.keys import DEFAULTS
from pilotcg.wire.report import OUTCOMES, new_report

SOURCE = ROOT / "src/pilotcg"
LAYERS = [
    "__init__ errors boot",
    "base",
    "linux",
    "wire",
    "policy serving payload job",
    "decide batch",
    "backends analysis",
    "supervisor manager startup",
    "site pilot ipython",
    "cli dirac",
    "__main__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_and_rich_stays_in_the_cli():
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for package, *rest in (name.split(".") for name in imports_of(path)):
            assert package != "rich" or own == "cli", path
            assert package != "DIRAC" or own == "dirac", path
            if package == "pilotcg" and rest and rest[0] not in (own, "__version__"):
                assert LEVEL[rest[0]] < LEVEL[own], f"{path} imports {rest[0]}"


def test_the_contributors_page_lists_every_package():
    design = (ROOT / "docs/contributing.md").read_text()
    assert [
        path.name for path in SOURCE.glob("[a-z]*/") if path.is_dir() and f"`{path.name}/`" not in design
    ] == []


def test_only_its_owner_changes_a_payload():
    for path in (SOURCE / "manager").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and path.name != "changes.py"
            ):
                assert not re.match(r"payload\b|record\.|child\.|member\.|parent\.", ast.unparse(node)), path


def test_the_core_imports_nothing_that_acts():
    for path in (SOURCE / "manager/core").glob("*.py"):
        acting = r"(os|time|logging|pilotcg.linux.(?!proc.P)|pilotcg.backends.base.(Backend|PayloadGroup)$)"
        assert not [name for name in imports_of(path) if re.match(acting, name)], path


def test_observing_is_decided_in_one_place():
    places = [path for top in ("manager", "backends", "decide") for path in (SOURCE / top).rglob("*.py")]
    assert [path.name for path in places if re.search(r"if .*policy\.observe", path.read_text())] == [
        "__init__.py"
    ]


def test_the_manager_never_asks_which_backend_it_has():
    for path in (SOURCE / "manager").rglob("*.py"):
        assert not re.search(
            r'is_kernel|"polling"|"delegated"|backends\.(kernel|polling)', path.read_text()
        ), path


@pytest.mark.parametrize("module", ["pilot", "payload", "ipython"])
def test_the_reference_lists_the_public_python_names(reference, module):
    names = importlib.import_module(f"pilotcg.{module}").__all__
    row = re.search(rf"^\| `pilotcg.{module}` \|(.*)", reference, re.MULTILINE).group(1)
    assert set(re.findall(r"`(\w+)`", row)) == set(names)


def test_run_the_watchdog_and_the_cron_job_need_only_the_standard_library():
    modules = [f"supervisor.{path.stem}" for path in (SOURCE / "supervisor").glob("[a-z]*.py")]
    modules += ["cli.run", "linux.seal", "manager.watchdog", "batch.htcondor.cron", "payload"]
    program = f"import sys; sys.path.append({str(SOURCE.parent)!r}); " + "; ".join(
        f"import pilotcg.{m}" for m in modules
    )
    done = subprocess.run([sys.executable, "-I", "-S", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def reference():
    return (ROOT / "docs/reference.md").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_exactly_each_commands_flags(reference, command):
    synopsis = re.search(rf"^    pilotcg {command}\b.*(\n {{8,}}.*)*", reference, re.MULTILINE).group()
    flags = {
        flag
        for action in importlib.import_module(f"pilotcg.cli.{command}").parser()._actions
        for flag in action.option_strings
    }
    assert set(re.findall(r"--[a-z][a-z-]*", synopsis)) == flags - {"-h", "--help"}


def test_the_reference_has_exactly_the_policys_keys_and_defaults(reference):
    example = re.search(r"```yaml\n(.*?)```", reference, re.DOTALL).group(1)
    assert policy_file.parse(example.encode(), "reference") == DEFAULTS


def test_the_reference_has_exactly_the_reports_fields_outcomes_and_causes(reference):
    example, blank = (
        json.loads(re.search(r"```json\n(.*?)```", reference, re.DOTALL).group(1)),
        new_report("", "", 0, "", ""),
    )
    assert example.keys() == blank.keys() and example["memory"].keys() == blank["memory"].keys()
    assert [name for name in (*OUTCOMES, *OUTCOME_OF_CAUSE) if f"`{name}`" not in reference] == []


def test_links_between_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {name}#{anchor}"
