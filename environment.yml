# micromamba create -f environment.yml (or conda env create), from this folder.
name: advlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --editable .[dev]  # the dependencies are listed in pyproject.toml
