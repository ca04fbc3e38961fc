site_name: triflow
site_description: Triangular flows for PyTorch
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            filters: ["!^_", "!^(to_config|masses|in_units|schema|extra_repr|column_hints|check_consistency)$"]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Quick start: index.md
  - The idea: method.md
  - Guides:
      - predict.md
      - forecasting.md
      - extremes.md
      - inference.md
      - synthetic.md
      - anomalies.md
      - incomplete.md
  - In detail:
      - flow.md
      - questions.md
      - tables.md
      - rules.md
      - commands.md
      - training.md
      - recipes.md
      - interop.md
      - families.md
      - papers.md
  - Reference:
      - api.md
      - defaults.md
      - glossary.md
      - format.md
      - limits.md
      - benchmarks.md
      - contributing.md
