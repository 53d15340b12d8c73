site_name: pillion
site_description: Exact resume, guards and logging for the PyTorch or JAX training loop that you keep.
strict: true
use_directory_urls: false # so that site/index.html opens from the disk
docs_dir: build/manual # which tools/manual.py gathers

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey }
extra_css: [manual.css]
extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: ignore # the files from outside docs/; a test checks that the pages are all listed
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - start.md
  - coming-from.md
  - Your loop: [porting.md, resume.md, drill.md, data.md, trainers.md, gpu.md]
  - Training: [plugins.md, writing-plugins.md, monitors.md, trackers.md, clusters.md, mirror.md]
  - Afterwards: [reading.md, divergence.md, captures.md, models.md]
  - Reference: [limits.md, cli.md, api.md, format.md, compatibility.md]
  - About: [reliability.md, performance.md, architecture.md]
