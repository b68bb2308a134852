"""Shapes and values that the descriptions in a schema mention. They only guide the search."""

import re
from collections.abc import Iterator

from opconform.fuzz.operators.size_expressions import ANY_SIZE, is_size_expression

Shape = tuple[str, ...]
_BRACKETS = re.compile(r"[(\[{]((?:[^()\[\]{}]|\((?:[^()]|\([^()]*\))*\))+)[)\]}]")
_SEPARATOR = re.compile(r"(?:,|\s[xX]\s)(?![^()]*\))")
_SHAPE_CONTEXT = re.compile(
    r"(?:shape|size|dimension)s?\W*(?:of|is|must be|should be)?\W*$|\bor\W*$", re.I
)
_VECTOR = re.compile(r"\b(?:size|length) (?:of |is )?([A-Z]|[a-z]+_\w+)\b(?!\s*[-*/(])")
_RANK = re.compile(r"\b(\d)[- ]?(?:D\b|d\b|dimensional)")
_SCALAR = re.compile(r"\bscalar|\bsingle (?:\w+ )?(?:value|element)", re.I)
_DEFINITION = re.compile(r"\b([A-Za-z_]\w*)`?(?: = | is | equals (?:to )?)`?([\w\s*/+()-]+)")
_QUOTED = re.compile(r"""["'`]([A-Za-z][\w-]{0,30})(?=["'`])""")
_CAPITALIZED = re.compile(r"\b[A-Z][A-Z0-9_]+\b")
_LISTED = re.compile(
    r"(?:[:,(]|\bor|\band|\bare|\bis|\bfrom) ?([a-z]\w+)(?=\s*[,.()]| or | and |$)"
)
_FUNCTION = re.compile(r"\b([A-Z]\w+)\(x\)")
_INTEGER = re.compile(r"(?<![\w.^])-?\d{1,3}(?!\w|\.\d|-[Dd])")
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid")
_FLAG = re.compile(
    r"whether|\b(?:true|false|boolean|flag)\b|\b(?:if|when) (?:\w+ ){0,4}[01]\b"
    r"|\b1 means|if set|indicat",
    re.I,
)
_MAX_RANK = 6


def parse_shapes(description: str) -> tuple[Shape, ...]:
    """Return each shape in `description`, with an expression for the size of each dim."""
    text = " ".join(description.replace("`", "").split())
    shapes = [*_list_bracketed_shapes(text)]
    if not shapes:
        shapes += [(size,) for size in _VECTOR.findall(text)]
    if _SCALAR.search(text):
        shapes += [(), ("1",)]
    for rank in map(int, _RANK.findall(text)):
        if rank <= _MAX_RANK and all(len(shape) != rank or shape == ("1",) for shape in shapes):
            shapes.append((ANY_SIZE,) * rank)
    return tuple(dict.fromkeys(shapes))


def _list_bracketed_shapes(text: str) -> Iterator[Shape]:
    for match in _BRACKETS.finditer(text):
        # `(N x C x D1 x D2 ... Dn)` stands for its shortest form.
        content = re.sub(r"[,x]?\s*\.\.\..*", "", match[1]).rstrip(", ")
        dims = [dim.strip().split(" or ") for dim in _SEPARATOR.split(content)]
        if len(dims) > 1 or _SHAPE_CONTEXT.search(text[: match.start()]):
            for index in (0, -1):
                shape = tuple([alternatives[index] for alternatives in dims])
                if len(shape) <= _MAX_RANK and all(map(is_size_expression, shape)):
                    yield shape


def parse_definitions(text: str) -> tuple[tuple[str, str], ...]:
    """Return the equations in `text` that define a size, as in `blocks = ceil(K / block_size)`."""
    definitions = []
    for match in re.finditer(f"(?={_DEFINITION.pattern})", " ".join(text.split())):
        words = match[2].split()
        prefixes = (" ".join(words[:count]) for count in range(len(words), 0, -1))
        expression = next(filter(is_size_expression, prefixes), "")
        if re.search(r"[*/+]", expression):
            definitions.append((match[1], expression))
    return tuple(dict.fromkeys(definitions))


def parse_strings(name: str, description: str, operator_description: str) -> tuple[str, ...]:
    """Return the words that may be values of the string attribute `name`."""
    text = " ".join(description.split())
    words = _QUOTED.findall(text)
    if len(words) < 2:
        words += _CAPITALIZED.findall(text) + _LISTED.findall(text)
    if "activation" in name:
        words = _FUNCTION.findall(operator_description) or [*words, *_ACTIVATIONS]
    return tuple(dict.fromkeys(words or _QUOTED.findall(operator_description)))


def parse_integers(description: str) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(int, _INTEGER.findall(description))))


def describes_flag(description: str) -> bool:
    """Return whether the integer attribute with `description` is either 0 or 1."""
    if re.search(r"\b(true|whether|boolean)\b", description, re.I):
        return True
    return bool(_FLAG.search(description)) and {*parse_integers(description)} <= {0, 1}
