# `mkdocs serve` shows the manual, and `mkdocs build --strict` checks it. Both need the `docs` extra.
site_name: trajkern
site_description: Tells a deployed model when an input is out of distribution
use_directory_urls: false

theme:
  name: material
  font: false # so that a page asks no other host for anything
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [wide.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true } # for wide.css
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # GitHub's anchors

plugins:
  - search:
      separator: '[\s\-.,:()]+' # so that a method is found without its class
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            docstring_options: { returns_multiple_items: false, returns_named_value: false }

nav:
  - Home: index.md
  - installing.md
  - tutorial.md
  - Guides:
      - guides/guard-a-classifier.md
      - guides/text-and-embeddings.md
      - guides/watch-a-stream.md
      - guides/audit-a-data-set.md
      - guides/find-defects.md
      - guides/benchmark-a-detector.md
      - guides/use-the-kernels.md
  - Reference:
      - reference/scoring.md
      - reference/command-line.md
      - reference/models.md
      - reference/text-and-speech.md
      - reference/vectors.md
      - reference/detectors.md
      - reference/recent-detectors.md
      - reference/tuning.md
      - reference/promises.md
      - Updating: reference/updating.md
      - reference/study.md
      - reference/study-report.md
      - reference/search.md
      - reference/integrations.md
      - reference/cuda.md
      - reference/image-files.md
      - reference/file-format.md
      - reference/limits.md
  - API:
      - api/scorer.md
      - api/monitor-and-audit.md
      - api/models-and-data.md
      - api/detecting.md
      - api/benchmarking.md
      - api/ops.md
      - api/paths.md
      - api/adapters.md
      - api/errors.md
  - Methods:
      - methods/default.md
      - methods/trajectory.md
      - methods/agreement.md
      - methods/best-detector.md
      - methods/calibration.md
      - methods/monitor.md
      - methods/audit.md
      - methods/heat-maps.md
      - methods/probes.md
      - methods/analysis.md
      - methods/kernels.md
  - Measurements:
      - measurements/accuracy.md
      - measurements/speed.md
      - measurements/in-use.md
      - Training and detectors: measurements/study-findings.md
  - Development:
      - development/architecture.md
      - development/extending.md
