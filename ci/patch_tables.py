"""A hook of MkDocs that fills the architecture page's tables from the rows of `patches.py`."""

from lightning_ballast.hosts.lightning import patches


def on_page_markdown(markdown, **_):
    methods = [f"| `{each.method}` | {each.owner} | {each.gap} | {_applies(each)} |" for each in patches.PATCHES]
    writes = [f"| `{'`, `'.join(each.names)}` | {each.owner} | {each.reason} |" for each in patches.WRITES]
    tables = {
        "methods": ["| Method | Of the | Gap | Applies |", "|---|---|---|---|", *methods],
        "attributes": ["| Attribute | Of the | Reason |", "|---|---|---|", *writes],
    }
    for name, rows in tables.items():
        markdown = markdown.replace(f"<!-- The build puts the table of {name} here. -->", "\n".join(rows))
    return markdown


def _applies(patch):
    if patch.closed_in:
        return f"Before Lightning {patch.closed_in}"
    return "Also after the run" if patch.lasts else "During the run"
