site_name: durable
site_description: Python code that survives a crash, a bug or a three-day wait
site_dir: build/site
use_directory_urls: false
hooks:
  - tools/site_hooks.py
  - tools/site_diagrams.py
extra_css:
  - site.css

# Any warning fails the build, and these make a warning of every broken link or anchor.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  __pycache__/
not_in_nav: |
  /examples/
  /licence.md

theme:
  name: material
  font: false  # The theme would fetch its fonts from another host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are the anchors that GitHub makes, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            docstring_style: google
            docstring_options:
              # A docstring may list by name the options that a function takes as `**options`.
              warn_unknown_params: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

# docs/index.md lists the same pages in the same order.
nav:
  - Contents: index.md
  - Overview: overview.md
  - Tutorials:
      - tutorial-computing.md
      - tutorial-workflows.md
  - Tasks:
      - cached-functions.md
      - rate-limited-api.md
      - cache-batches.md
      - approval.md
      - fixing-a-run.md
      - testing.md
      - applications.md
      - long-runs.md
      - large-jobs.md
      - deploying.md
  - Coming from:
      - from-joblib.md
      - from-aws-sdk.md
      - from-temporal-or-dbos.md
  - Reference:
      - replay.md
      - operations.md
      - parallel.md
      - workers.md
      - asyncio.md
      - flows.md
      - serialization.md
      - retry.md
      - caching.md
      - cached-maps.md
      - command-line.md
      - observers.md
      - limits.md
      - performance.md
      - glossary.md
      - changelog.md
  - API reference:
      - Packages: api.md
      - durable_core: api/durable_core.md
      - durable_runtime: api/durable_runtime.md
      - durable_parallel: api/durable_parallel.md
      - durable_local: api/durable_local.md
      - durable_aws: api/durable_aws.md
  - For contributors:
      - architecture.md
      - contributing.md
