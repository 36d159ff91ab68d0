site_name: sb3-signrl
theme:
  name: material
  font: false
nav:
  - index.md
  - algorithm.md
  - envs.md
  - plants.md
  - lti.md
  - fitting.md
  - choosing.md
  - controllers.md
  - compiling.md
  - loop.md
  - checking.md
  - specs.md
  - margins.md
  - report.md
  - scaling.md
  - vector.md
  - export.md
  - cli.md
  - Results:
      - results/quality.md
      - results/speed.md
      - results/signrl-paper.md
      - results/a2c-paper.md
  - api.md
  - architecture.md
markdown_extensions: [tables, pymdownx.superfences]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs]
          options:
            docstring_style: sphinx
            docstring_options: {warn_unknown_params: false}
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
