site_name: retroopt
site_description: Train PyTorch models by looking back at their own past
site_dir: build/site
use_directory_urls: false  # So that the pages also open from a folder.
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  theme/*.py
  __pycache__/

nav:
  - Tour: index.md
  - Tasks:
      - retrospective.md
      - classifier.md
      - averaging.md
      - wrong-labels.md
      - smoothness.md
      - compare.md
      - setups.md
      - trainers.md
      - faq.md
  - Results:
      - The paper's claims: results.md
      - The contest: contest.md
      - performance.md
  - Look up:
      - reference.md
      - behaviour.md
      - method.md
      - changelog.md
      - contributing.md

theme:
  name: material
  font: false  # Web fonts would come from a third party.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.integrate]
extra_css: [theme/extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [docs/theme/reference.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/theme/docstrings.py]
            docstring_section_style: list
            # Classes describe the arguments of a constructor that they may inherit.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            line_length: 96
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
