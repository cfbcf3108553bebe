# The hooks run the pinned tools in .venv, which `make lint` installs.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        language: unsupported
        entry: .venv/bin/ruff check --fix --force-exclude
        types: [python]
      - id: ruff-format
        name: ruff format
        language: unsupported
        entry: .venv/bin/ruff format --force-exclude
        types: [python]
      - id: mypy
        name: mypy
        language: unsupported
        entry: .venv/bin/mypy
        files: ^planc/.*\.py$
        pass_filenames: false
      - id: lint-imports
        name: import layers
        language: unsupported
        entry: .venv/bin/lint-imports --no-cache
        files: ^planc/.*\.py$
        pass_filenames: false
