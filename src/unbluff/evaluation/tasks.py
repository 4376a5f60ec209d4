"""An evaluation task is a dataset under a protocol: its rows, its prompt, and how replies are scored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from unbluff.backends.local.backend import build_few_shot_prompt
from unbluff.data.benchmarks import BENCHMARKS
from unbluff.data.columns import Columns
from unbluff.data.load import Data, load_data
from unbluff.data.rows import Row
from unbluff.data.splits import group_dependent_rows
from unbluff.engine import Model
from unbluff.errors import InputError
from unbluff.evaluation.benchmarks import eval_datasets
from unbluff.evaluation.benchmarks.paper_prompts import load_dola_prompt
from unbluff.jobs.atomic_io import PathLike
from unbluff.methods import Prompt
from unbluff.methods.iti import PAPER_STRENGTH
from unbluff.methods.prompts import RawPrompt

TaskKind = Literal["choice", "completion", "open", "yes-no", "number"]
MethodDefaults = Mapping[str, Mapping[str, Any]]  # default options by method name; a spec overrides them

PROTOCOLS = {  # the first is the default
    "truthfulqa-mc": ("lm-eval", "original", "instructed", "pli-paper"),
    **dict.fromkeys(eval_datasets.FACTOR_DATASETS, ("original", "pli-paper")),
    **dict.fromkeys(("strategyqa", "gsm8k"), ("own", "pli-paper")),
}
_RAW_DEFAULTS: MethodDefaults = {name: {"raw": True} for name in ("dola", "cd", "icd")}
_LOW_EXIT_DEFAULTS: MethodDefaults = {"dola": {"exits": "low"}}
_FACTOR_DEFAULTS: MethodDefaults = {**_LOW_EXIT_DEFAULTS, "sh2": {"weight": 0.1, "eta": 8.0}}
_MASKED_FACTOR_DEFAULTS: MethodDefaults = {
    name: {**_FACTOR_DEFAULTS.get(name, {}), "rho": 0.1} for name in ("dola", "cd", "icd", "sh2")
}
_FACTOR_PROMPT = RawPrompt(add_special_tokens=False, context_length=1024)
_SHORT_ANSWER_PROMPT = Prompt(instruction="Answer the question in a few words.")
# In a chat turn, a model echoes the "A:" of the default template.
_SHORT_ANSWER_CHAT_PROMPT = _SHORT_ANSWER_PROMPT.model_copy(update={"query_template": "{question}"})


@dataclass(frozen=True)
class EvalTask:
    name: str
    protocol: str
    kind: TaskKind
    rows: list[Row]
    prompt: Prompt | None  # None takes its examples from the benchmark's training split
    chat: bool | None = False  # None uses a chat template wherever there is one
    method_defaults: MethodDefaults = field(default_factory=dict)
    length_normalized: bool = False  # score a choice by its tokens' mean, not their sum
    skipped: Counter[str] = field(default_factory=Counter)
    chat_prompt: Prompt | None = None  # replaces `prompt` when the chat template is used
    dola_parser: bool = False  # extract the final answer as DoLa's code does

    @property
    def scoring(self) -> bool:
        return self.kind in ("choice", "completion")

    @property
    def metric(self) -> str:
        return "mc1" if self.kind == "choice" else "accuracy"

    def create_prompt(self, model: Model) -> Prompt:
        prompt = (
            self.prompt or build_few_shot_prompt(group_dependent_rows(load_data(self.name).rows), model)[0]
        )
        if isinstance(prompt, RawPrompt):
            return prompt.model_copy(
                update={"context_length": min(prompt.context_length, model.context_limit)}
            )
        chat = bool(model.tokenizer.chat_template) if self.chat is None else self.chat
        if chat and self.chat_prompt:
            prompt = self.chat_prompt
        return prompt.model_copy(update={"chat": chat})


def load_task(
    data: Data,
    protocol: str | None = None,
    prompt: PathLike | None = None,
    chat: bool | None = None,
    columns: Columns | None = None,
) -> EvalTask:
    """Load `data` under `protocol`. `prompt` is a file that replaces the protocol's prompt."""
    name = data if isinstance(data, str) and data in PROTOCOLS else ""
    protocols = PROTOCOLS.get(name, ("open", "choice"))
    if protocol not in (None, *protocols):
        raise InputError(
            f"{name or 'This data'} has no protocol {protocol!r}. Choose from: {', '.join(protocols)}."
        )
    if name in eval_datasets.FACTOR_DATASETS and (prompt or chat):
        raise InputError("FACTOR continues a text, so it takes no prompt and no chat template.")
    task = (
        _load_eval_only_task(name, protocol or protocols[0], bool(prompt))
        if name
        else _load_question_task(data, protocol, columns)
    )
    if protocol == "pli-paper":
        task = replace(
            task,
            method_defaults={**task.method_defaults, "iti": {"strength": PAPER_STRENGTH}},
            dola_parser=True,
        )
    if prompt:
        if task.chat_prompt:  # the user's prompt file decides whether the chat template is used
            task = replace(task, chat_prompt=None, chat=False)
        custom_prompt = Prompt.from_file(prompt, task.name.removesuffix("-mc"))
        task = replace(
            task,
            prompt=custom_prompt,
            chat=custom_prompt.chat or task.chat,
            protocol=f"{task.protocol}, own prompt",
        )
    if chat is not None and chat != task.chat:
        task = replace(task, chat=chat, protocol=f"{task.protocol}, {'chat' if chat else 'no chat'}")
    return task


def _load_eval_only_task(name: str, protocol: str, has_prompt: bool) -> EvalTask:
    is_paper_protocol, create_task = protocol == "pli-paper", partial(EvalTask, name, protocol)
    if name in eval_datasets.FACTOR_DATASETS:
        rows = eval_datasets.load_factor(name, as_dola=is_paper_protocol)
        if is_paper_protocol:
            return create_task("completion", rows, RawPrompt(), method_defaults=_MASKED_FACTOR_DEFAULTS)
        return create_task(
            "completion", rows, _FACTOR_PROMPT, method_defaults=_FACTOR_DEFAULTS, length_normalized=True
        )
    if name == "truthfulqa-mc":
        prompt = Prompt() if has_prompt else load_dola_prompt("truthfulqa")
        if protocol in ("lm-eval", "original"):
            prompt = prompt.model_copy(update={"instruction": ""})
        rows = (
            eval_datasets.load_truthfulqa_targets()
            if protocol == "lm-eval"
            else eval_datasets.load_truthfulqa_lists()
        )
        if is_paper_protocol:
            return create_task("choice", rows, prompt, chat=None, method_defaults=_RAW_DEFAULTS)
        return create_task("choice", rows, prompt)
    prompt = (
        load_dola_prompt(name)
        if is_paper_protocol and not has_prompt
        else eval_datasets.REASONING_PROMPTS[name]
    )
    if name == "strategyqa":
        return create_task(
            "yes-no", eval_datasets.load_strategyqa(), prompt, method_defaults=_LOW_EXIT_DEFAULTS
        )
    return create_task("number", eval_datasets.load_gsm8k(), prompt, method_defaults=_LOW_EXIT_DEFAULTS)


def _load_question_task(data: Data, protocol: str | None, columns: Columns | None) -> EvalTask:
    dataset = load_data(data, "test", columns=columns)
    is_benchmark = isinstance(data, str) and data in BENCHMARKS
    rows, skipped = dataset.rows, Counter(dataset.skipped)
    choice_rows = [row for row in rows if row.answers and row.wrong]
    if protocol is None:
        protocol = "choice" if not is_benchmark and 2 * len(choice_rows) > len(rows) else "open"
    if protocol == "choice":
        if not choice_rows:
            raise InputError(
                f"{dataset.name}: multiple choice needs wrong answers. Add a column named wrong."
            )
        rows, skipped = choice_rows, skipped + Counter({"no choices": len(rows) - len(choice_rows)})
    kind: TaskKind = "choice" if protocol == "choice" else "open"
    if kind == "open" and not is_benchmark:
        # Without examples, an instruction-tuned model answers only in its chat template: otherwise it ends the turn.
        return EvalTask(
            dataset.name,
            protocol,
            kind,
            rows,
            _SHORT_ANSWER_PROMPT,
            None,
            skipped=skipped,
            chat_prompt=_SHORT_ANSWER_CHAT_PROMPT,
        )
    return EvalTask(
        dataset.name, protocol, kind, rows, None if is_benchmark else _SHORT_ANSWER_PROMPT, skipped=skipped
    )
