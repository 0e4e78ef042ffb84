"""Read prompt templates, in which `{}` stands for the class name."""

from pathlib import Path

from bench.utils.errors import BenchError

PLACEHOLDER = "{}"
DEFAULT_TEMPLATES = "single"
TEMPLATE_SETS = (DEFAULT_TEMPLATES, "ensemble", "ensemble7")
FORMAT_HINT = f"Use {', '.join(TEMPLATE_SETS)}, or a UTF-8 file with one template per line, such as: a photo of a {{}}."


def load_templates(name: str) -> tuple[str, ...]:
    """Return the templates of `name`: "single", OpenAI's 80 ("ensemble") or 7 ("ensemble7"), or the path of a file."""
    if name == DEFAULT_TEMPLATES:
        return ("a photo of a {}.",)
    if name not in TEMPLATE_SETS:
        return _read_template_file(Path(name).expanduser())
    import open_clip

    functions = open_clip.OPENAI_IMAGENET_TEMPLATES if name == "ensemble" else open_clip.SIMPLE_IMAGENET_TEMPLATES
    return tuple(function(PLACEHOLDER) for function in functions)


def _read_template_file(path: Path) -> tuple[str, ...]:
    try:
        templates = tuple(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot read the templates '{path}': {error}. {FORMAT_HINT}") from error
    if not templates:
        raise BenchError(f"{path} contains no template. {FORMAT_HINT}")
    for template in templates:
        if PLACEHOLDER not in template:
            raise BenchError(f"The template '{template[:80]}' in {path} has no {PLACEHOLDER}. {FORMAT_HINT}")
    return templates
