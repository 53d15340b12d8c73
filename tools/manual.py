"""Gathers the site's pages in `build/manual/`: `docs/`, the README as the home page, and the files they link to."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS, GATHERED = ROOT / "docs", ROOT / "build/manual"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")


def gather(path: Path) -> str:
    """Returns the file's name among the pages. A source file becomes a page that shows it."""
    flat = "-".join(path.relative_to(ROOT).parts).removesuffix(".md")
    name = path.name if path.parent == DOCS else "index.md" if flat == "README" else f"{flat}.md"
    if not (page := GATHERED / name).exists():
        shutil.copy(path, page)
        if path.suffix == ".md":
            page.write_text(LINK.sub(lambda link: _relinked(path, link[0]), path.read_text()))
        elif path.parent != DOCS:
            language = {".py": "python", ".sbatch": "sh"}.get(path.suffix, "text")
            page.write_text(f"# {path.relative_to(ROOT)}\n\n````{language}\n{path.read_text()}````\n")
    return name


def _relinked(page: Path, link: str) -> str:
    target = (page.parent / link).resolve()
    return gather(target) if target.is_file() else link


if __name__ == "__main__":
    shutil.rmtree(GATHERED, ignore_errors=True)
    GATHERED.mkdir(parents=True)
    for each in (ROOT / "README.md", *DOCS.iterdir()):
        gather(each)
