"""A synthetic manual and FAQ, with questions for the toy model."""

PARTS = 40
# The toy model replies with a letter, so it is right whenever the question is answerable.
QUESTIONS = [
    {"question": f"{word} p{i}?", "answer": [f"s{i}", *"wxyz"]}
    for i in range(PARTS)
    for word in ("size", "cost")
]
FAQ = [
    {"question": f"{opening} p{i} s{i}", "answer": f"Press p{i}.\n\n  Then s{i}."}
    for i in range(PARTS)
    for opening in ("how", "why", "when")
]


def write_manual(directory, parts=range(PARTS)):
    (directory / "parts").mkdir(parents=True, exist_ok=True)
    (directory / "parts/list.md").write_text("".join(f"# Part p{i}\n\nIt is s{i}.\n\n" for i in parts))
    return directory
