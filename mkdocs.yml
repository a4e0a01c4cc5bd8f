site_name: demetropolis
site_description: Differential-evolution MCMC for slow simulators that have no gradients
use_directory_urls: false  # so that site/ can be read from the disk

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  navigation_depth: 2

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Coming from another sampler: coming-from.md
  - Using it:
      - Simulators and noise models: simulators.md
      - Models: models.md
      - Results: results.md
      - The evaluation log: evaluations.md
      - Convergence: convergence.md
      - Long runs and clusters: long-runs.md
      - Monitoring a run: monitoring.md
      - External programs: external-programs.md
      - Evidence: evidence.md
  - Samplers:
      - Choosing a sampler: choosing-a-sampler.md
      - The default sampler: default-sampler.md
      - The emulator: emulator.md
      - Tempering and annealing: tempering.md
      - Blocks and multiple tries: blocks-and-tries.md
      - Extending: extending.md
  - Inside:
      - Architecture: architecture.md
      - Performance: performance.md
      - The checkpoint format: checkpoint-format.md
  - API reference:
      - Sampling and results: reference/sampling.md
      - Samplers: reference/samplers.md
      - Stopping and diagnostics: reference/stopping.md
      - Extension points: reference/extending.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/attrs_signatures.py]
            merge_init_into_class: true
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
