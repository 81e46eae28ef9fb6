# After `make install`, turn these on with `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import contract
        entry: make lint
        language: system
        types: [python]
        pass_filenames: false
      - id: no-scans
        name: no image volume enters the repository
        entry: Scans stay out of the repository; tests make their own.
        language: fail
        files: (?i)\.(nii|nii\.gz|hdr|img|mgz|mha|nrrd|dcm)$
