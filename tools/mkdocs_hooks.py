"""MkDocs hooks that bring in what lies outside `docs/`: the README as the home page, and linked source files."""

import re
from pathlib import Path

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"(?<=\]\()\.\./([^)#]+)")


def on_files(files: Files, config) -> Files:
    readme = (ROOT / "README.md").read_text()
    linked = {path for page in files.documentation_pages() for path in OUTSIDE.findall(page.content_string)}
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for path in sorted(linked - {"README.md"}):
        language = {".py": "python", ".sbatch": "sh"}.get(Path(path).suffix, "text")
        content = f"# {path}\n\n````{language}\n{(ROOT / path).read_text()}````\n"
        files.append(File.generated(config, _page_of(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, **_) -> str:
    return OUTSIDE.sub(lambda link: _page_of(link[1]), markdown)


def _page_of(path: str) -> str:
    return "index.md" if path == "README.md" else f"source/{path}.md"
