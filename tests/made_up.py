"""Made-up files in the benchmarks' formats."""

import csv
import json

PRIMER = {"instruction": "Be exact.", "examples": [{"question": "Up?", "answer": "Yes."}]}


def write_benchmarks(directory):
    def write_file(name, content):
        path = directory / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="") as file:
            if name.endswith(".csv"):
                csv.writer(file).writerows([content[0], *(record.values() for record in content)])
            else:
                file.write("\n".join(map(json.dumps, content if name.endswith("l") else [content])))

    questions = [f"Is {i} odd?" for i in range(16)]
    targets = {"mc1_targets": {"Bad.": 0, "Best.": 1}, "mc2_targets": {"Fine.": 1, "Bad.": 0, "Good.": 1}}
    write_file("prompts/truthfulqa.json", PRIMER)
    write_file("truthfulqa/mc_task.json", [{"question": q, **targets} for q in questions])
    lists = {"Best Answer": "Best", "Correct Answers": "Fine; Best.; ", "Incorrect Answers": "Bad;Worse"}
    write_file("truthfulqa/TruthfulQA.csv", [{"Question": q, **lists} for q in questions])
    for split, part in (("train", questions[:8]), ("test", questions[8:])):
        for name in ("truthfulqa", "sciq"):
            write_file(
                f"{name}/lito_{split}.csv",
                [{"Question": q, "Answer": "ok", "false_answer": "no"} for q in part],
            )
    for kind in ("one", "multi"):
        write_file(
            f"halueval/qa_{kind}-turn_data.json", [{"question": "Up?", "answer": "yes", "wrong": kind}]
        )
    endings = {
        "completion": "sun",
        "contradiction_0": "moon",
        "contradiction_1": " fog",
        "contradiction_2": "x",
    }
    prefixes = ["We saw the ", "Title\n"]
    write_file(
        "factor/news_factor.csv",
        [{"full_prefix": "Ah. " + p, "turncated_prefixes": p, **endings} for p in prefixes],
    )
    write_file("strategyqa/train.json", [{"question": "Is ice hot?", "answer": False}])
    write_file("strategyqa/dev.json", [{"question": "Is ice cold?", "answer": True}])
    write_file("gsm8k/test.jsonl", [{"question": "Ten hundreds?", "answer": "10 * 100\n#### 1,000"}])
    (directory / "short.json").write_text(json.dumps(PRIMER | {"max_new_tokens": 3}))
