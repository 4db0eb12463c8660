# The quick checks of .ci/run, with the tools at their locked versions. Run `make install` first.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        files: '\.(py|toml)$'
        pass_filenames: false
        stages: [pre-commit]
      - id: test
        name: tests
        entry: make test-fast
        language: system
        always_run: true
        pass_filenames: false
        stages: [pre-push]
