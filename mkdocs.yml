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
            members_order: source
            separate_signature: true
            filters: ["!^_", "!^(to_config|from_config|without_embedding|masses|from_arguments|all_names|as_rows|as_context|blueprint|arguments|schema|extra_repr|load_state_dict)$"]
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
      - extremes.md
      - inference.md
      - synthetic.md
      - anomalies.md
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
