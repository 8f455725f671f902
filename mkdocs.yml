# ./with-env mkdocs serve
site_name: surlon
site_description: Federated survival models on repeated scans and clinical histories
strict: true
site_dir: build/manual
# The pages then also open from a disk, without a web server.
use_directory_urls: false
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Otherwise every reader's browser would call Google. Mermaid diagrams would call a CDN, so there are none.
  font: false
  palette: { primary: blue grey, accent: deep orange }
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [shared, client, server, simulations]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_labels: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false }

nav:
  - Home: index.md
  - Tutorials:
      - A researcher with a table: tutorial-table.md
      - MRI, from BIDS to an explanation: tutorial-mri.md
      - Three hospitals: tutorial-hospitals.md
      - From two cohorts to a paper: tutorial-publishing.md
  - Basics:
      - installing.md
      - glossary.md
  - Your data:
      - data.md
      - Drafts and wide tables: drafts.md
      - formats.md
      - scans.md
      - pictures.md
      - quality-control.md
      - harmonisation.md
  - Models:
      - training.md
      - evaluation.md
      - prediction.md
      - explain.md
      - publishing.md
      - hazard-ratios.md
      - outcomes.md
      - equation.md
      - histories.md
      - promise.md
  - Between hospitals:
      - hospital.md
      - coordinator.md
      - privacy.md
      - threat-model.md
      - membership.md
      - consent.md
      - units.md
      - monitoring.md
      - backups.md
  - Experiments:
      - compare.md
      - scikit-learn.md
      - scale-out.md
      - plugins.md
  - Reference:
      - study-file.md
      - commands.md
      - api.md
      - benchmarks.md
      - architecture.md
      - CHANGELOG.md
