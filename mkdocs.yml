site_name: purestep
site_description: JAX-style training for ordinary PyTorch models
site_dir: build/site
exclude_docs: |
  *.py
  __pycache__/
watch: [purestep, CONTRIBUTING.md, CHANGELOG.md]

theme:
  name: material
  font: false  # Web fonts would be loaded from another host.
  features: [content.code.copy, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [site.css]
hooks: [docs/site_hooks.py]

plugins:
  - search:
      # Dots and brackets end a word, so that `adamw` finds `ps.optim.adamw(`.
      separator: '[\s\-,:=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/site_docstrings.py]
            filters: ["!^_"]
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that a link to a heading works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - start/tour.md
      - start/examples.md
      - start/migrating.md
      - start/hugging-face.md
  - How-to guides:
      - how-to/step.md
      - how-to/loop.md
      - how-to/resume.md
      - how-to/optimizers.md
      - how-to/predict.md
      - how-to/lora.md
      - how-to/post-training.md
      - how-to/compile.md
      - how-to/distributed.md
      - how-to/sweeps.md
      - how-to/second-order.md
      - how-to/dp-sgd.md
      - how-to/own-step.md
      - how-to/testing.md
      - how-to/troubleshooting.md
  - Reference:
      - reference/step.md
      - reference/module.md
      - reference/models.md
      - reference/optimizers.md
      - reference/loop.md
      - reference/checkpoints.md
      - reference/checkpoint-format.md
      - reference/compiler.md
      - reference/gpu.md
      - reference/distributed.md
      - reference/benchmarks.md
      - reference/glossary.md
  - API:
      - reference/api/index.md
      - reference/api/step.md
      - reference/api/state.md
      - reference/api/loop.md
      - reference/api/checkpoints.md
      - reference/api/transforms.md
      - reference/api/optim.md
      - reference/api/schedules.md
      - reference/api/metrics.md
      - reference/api/data.md
      - reference/api/augment.md
      - reference/api/hooks.md
      - reference/api/loggers.md
      - reference/api/parallel.md
      - reference/api/curvature.md
      - reference/api/stages.md
      - reference/api/debug.md
      - reference/api/testing.md
  - Internals:
      - internals/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
