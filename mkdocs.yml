site_name: wdrojax
site_description: Wasserstein distributionally robust optimization for any JAX loss
use_directory_urls: false # So that the site also opens from disk.
exclude_docs: hooks/
hooks: [docs/hooks/formulas.py, docs/hooks/notebooks.py]
watch: [wdrojax, notebooks]
extra_css: [assets/style.css]

theme:
  name: material
  font: false # Web fonts would be fetched from the network.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.integrate]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - attr_list
  - md_in_html
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/docstrings.py]
            # One entry may describe several arguments.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - getting-started.md
      - mathematics.md
      - Choosing: choosing.md
      - migration.md
  - Manual:
      - Problems:
          - balls.md
          - spaces.md
          - losses.md
      - Methods:
          - values.md
          - entropic.md
          - estimators.md
          - variation.md
      - Training:
          - training.md
          - loops.md
          - derivatives.md
          - Scale: scale.md
      - Tables:
          - sklearn.md
          - radius.md
          - tables.md
          - plots.md
      - Results:
          - statuses.md
          - certificates.md
          - analysis.md
  - Notebooks:
      - notebooks/1-epsilon-bound.md
      - notebooks/2-estimators.md
      - notebooks/3-distribution-shift.md
      - notebooks/4-variation.md
      - notebooks/5-generalization.md
      - notebooks/6-decisions.md
      - notebooks/7-networks.md
  - API:
      - api/core.md
      - api/losses.md
      - api/estimators.md
      - api/analysis.md
      - api/spaces.md
      - api/sklearn.md
      - api/radius.md
      - api/plot.md
  - Benchmarks:
      - benchmarks.md
      - peers.md
      - estimator-benchmarks.md
  - Contributing:
      - internals.md
      - contributing.md
