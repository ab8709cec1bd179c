# ./dev docs copies the manual and the files that it links to into docs_dir, and builds the site.
site_name: shardinit
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_section_style: list
            merge_init_into_class: true
            filters: ["!^_", "!Warning$"]
nav:
  - Overview: README.md
  - Start:
      - Installing: docs/install.md
      - PyTorch tutorial: docs/tutorial-pytorch.md
      - JAX tutorial: docs/tutorial-jax.md
      - Checkpoint tutorial: docs/tutorial-checkpoint.md
      - Summaries: docs/summaries.md
      - Troubleshooting: docs/troubleshooting.md
  - PyTorch:
      - Models and shards: docs/pytorch.md
      - Devices: docs/devices.md
      - Recipes: docs/recipes.md
      - Megatron-Core: docs/megatron.md
      - Checkpoints: docs/checkpoints.md
      - Inference engines: docs/engines.md
  - JAX:
      - Switching a model: docs/migration.md
      - Samplers and whole trees: docs/jax.md
  - Without a framework:
      - NumPy: docs/numpy.md
      - C++: docs/cpp.md
      - CUDA: docs/cuda.md
  - Reference:
      - Python: docs/reference-python.md
      - Command line: docs/reference-command.md
      - C++: docs/reference-cpp.md
      - The frozen values: docs/values.md
      - Glossary: docs/glossary.md
  - Evidence:
      - Performance: docs/performance.md
      - Real models: docs/census.md
  - The project:
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
      - Architecture: docs/architecture.md
