import subprocess
import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement

# Those of slime's image that its Dockerfile or SGLang 0.5.15.post1 pins.
SLIME_IMAGE = {
    "sglang": "0.5.15.post1",
    "torch": "2.11.0+cu129",
    "numpy": "1.26.4",
    "transformers": "5.12.1",
    "xgrammar": "0.2.1",
    "megatron-core": "0.16.0rc0",
}


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_import_help_and_version_load_nothing_heavy():
    result = python(
        "import sys, specroll.cli\n"
        "for command in ([], ['train'], ['serve'], ['push']):\n"
        "    specroll.cli.app([*command, '--help'], standalone_mode=False)\n"
        "specroll.cli.app(['--version'], standalone_mode=False)\n"
        "print({'torch', 'ray', 'transformers', 'wandb', 'sglang', 'numpy'} & set(sys.modules))"
    )
    assert "--dry-run" in result.stdout
    assert result.stdout.splitlines()[-2:] == [f"specroll {version('specroll')}", "set()"]


def test_a_users_module_that_hides_ours_is_named(tmp_path):
    (tmp_path / "draft").mkdir()  # a plain folder, as in a run, hides nothing
    assert python("import specroll", cwd=tmp_path).returncode == 0
    (tmp_path / "rollout.py").touch()
    assert "rollout.py hides specroll's own" in python("import specroll", cwd=tmp_path).stderr


def test_requirements_are_floors_that_slimes_image_meets():
    declared = {r.name: r.specifier for r in map(Requirement, requires("specroll"))}
    assert {"ray", "wandb", *SLIME_IMAGE} <= set(declared)
    assert {clause.operator for floor in declared.values() for clause in floor} == {">="}
    for name, pinned in SLIME_IMAGE.items():
        assert declared[name].contains(pinned, prereleases=True), name
