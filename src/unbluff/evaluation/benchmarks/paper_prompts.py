"""The papers' prompts. They are third-party text, so they are downloaded like the benchmarks."""

import ast
import re
from collections import defaultdict

from unbluff.data.downloads import fetch_file, find_local_file
from unbluff.errors import InputError
from unbluff.methods.prompts import Example, Prompt

_SCRIPTS = {
    "truthfulqa": ("dola/tfqa_mc_eval.py", Prompt()),
    "strategyqa": (
        "dola/strqa_eval.py",
        Prompt(
            example_template="Q: {question}\nA: {reasoning} So the answer is {answer}.",
            stop=("Q:", "\n\n##"),
            max_new_tokens=256,
        ),
    ),
    "gsm8k": (
        "dola/gsm8k_eval.py",
        Prompt(
            example_template="Q: {question}\nA: {reasoning} The answer is {answer}.",
            stop=("Q:", "\\end{code}"),
            max_new_tokens=256,
        ),
    ),
}
# Dataset name -> the variable in LITO's presets.py that holds its five examples.
LITO_PRIMERS = {"sciq": "SQ_PRIMER", "nq": "NQ_PRIMER", "triviaqa": "TVQA_PRIMER", "truthfulqa": "QA_PRIMER"}


def load_dola_prompt(name: str) -> Prompt:
    """Read `prompts/NAME.json` under UNBLUFF_DATA, or else parse the string literals of DoLa's script."""
    if path := find_local_file(f"prompts/{name}.json"):
        return Prompt.from_file(path)
    script, layout = _SCRIPTS[name]
    example_fields, instruction = defaultdict(list), ""
    for function in ast.parse(fetch_file(script).read_bytes()).body:
        if isinstance(function, ast.FunctionDef) and function.name == "create_demo_text":
            for statement in function.body:
                match statement:
                    case ast.Expr(
                        ast.Call(ast.Attribute(ast.Name(field), "append"), [ast.Constant(str(text))])
                    ):
                        example_fields["reasoning" if field == "chain" else field].append(text)
                    case ast.Assign([ast.Name("demo_text")], ast.BinOp(ast.Constant(str(text)))):
                        instruction = text
    examples = tuple(Example(**dict(zip(example_fields, texts))) for texts in zip(*example_fields.values()))
    return layout.model_copy(update={"instruction": instruction, "examples": examples})


def load_lito_prompt(dataset_name: str) -> Prompt:
    """Read `prompts/lito.json` under UNBLUFF_DATA, or else parse the string literals of LITO's presets.py."""
    if path := find_local_file("prompts/lito.json"):
        return Prompt.from_file(path, dataset_name)
    path, literals = fetch_file("lito/presets.py"), {}
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name(variable)], ast.Constant(str(text))):
                literals[variable] = text
    primer_name = LITO_PRIMERS[dataset_name]
    pairs = re.findall(r"^Q: (.+)\nA: (.+)$", literals.get(primer_name, ""), re.MULTILINE)
    # presets.py contains the instruction only as a quotation in the first line of PROF_PRIMER.
    instruction = re.search(r"instructions: (.+?\.) ", literals.get("PROF_PRIMER", ""))
    if not pairs or not instruction:
        raise InputError(f"{path} is not LITO's presets.py: cannot parse {primer_name} and PROF_PRIMER.")
    examples = tuple(Example(question=question, answer=answer) for question, answer in pairs)
    return Prompt(instruction=instruction[1], examples=examples)
