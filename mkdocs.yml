site_name: jkr
theme: readthedocs
strict: true
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn

nav:
  - Which function: index.md
  - Fitting: fit.md
  - Tables: tables.md
  - Trends, centiles and slopes: curves.md
  - The default method: method.md
  - Storing a model: storage.md
  - Smoothing: smoothing.md
  - Bandwidths: bandwidths.md
  - VSM: vsm.md
  - Scale: scale.md
  - From other libraries: migrating.md
  - Limits: limits.md
  - Benchmarks: benchmarks.md
  - The time of every call: calls.md
  - Reading the source: source.md
  - API: api.md

markdown_extensions: [pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: public
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_named_value: false, returns_multiple_items: false }
