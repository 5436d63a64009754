# `make docs` builds the site. Its menu comes from docs/index.md, by way of docs/tools/site_hooks.py.
site_name: treadle
site_description: Pretraining, fine-tuning, preference tuning and RL for language models
site_dir: build/site
use_directory_urls: false  # so that the pages also open from the disk
hooks: [docs/tools/site_hooks.py]
exclude_docs: /tools/
not_in_nav: /repository/
extra_css: [site.css]

theme:
  name: material
  font: false  # The theme would fetch its fonts from Google.
  features: [content.code.copy, navigation.footer, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'  # so that `lr` finds --optim.lr

markdown_extensions:
  - md_in_html
  - pymdownx.highlight: {default_lang: sh, pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings get the anchors that GitHub gives them.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
