"""What each rank of evaluation/test_layouts.py runs: `evaluation_ranks.py JOBS.json`."""

import json
import sys
from pathlib import Path


def through_python(model, folder, **layout):
    """lm-eval's own evaluator, on every rank."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    from megaroll import LMEvalModel

    backend = LMEvalModel(model, **layout)
    tasks = TaskManager(include_path=folder, include_defaults=False).load(["choice", "write"])
    results = lm_eval.evaluate(lm=backend, task_dict=tasks)
    backend.engine.close()
    return json.loads(json.dumps([sample["resps"] for task in results["samples"].values() for sample in task]))


def attached(model, questions, texts, folder, output=None, **layout):
    """`megaroll.evaluate` inside a training job."""
    import megaroll

    with megaroll.attach(megaroll.rl.training_model(model, **layout), max_length=64) as engine:
        options = {"tasks": "both", "include_path": folder, "n": 2, "max_tokens": 5, "iteration": 10, "output": output}
        return megaroll.evaluate(engine, answers=questions, loss=texts, **options)


if __name__ == "__main__":
    from megaroll.cli import launch, main

    path = Path(sys.argv[1])
    jobs = json.loads(path.read_text())
    for arguments in jobs["commands"]:
        sys.argv = ["megaroll", *arguments]
        try:
            main()
        except SystemExit as stop:
            assert not stop.code
    found = [through_python(**jobs["python"]), attached(*jobs["attached"])]
    path.with_suffix(f".{launch.rank()}.json").write_text(json.dumps(found))
