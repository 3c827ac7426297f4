"""What lm-eval's evaluator returns, as figures and samples."""

from collections.abc import Iterator, Mapping
from typing import Any

from megaroll.evaluation.tasks import Figure, Outcome, Sample, finite


def outcome(results: Mapping[str, Any], tasks: Mapping[str, Any], groups: Mapping[str, Any]) -> Outcome:
    group_of = {
        child: name
        for name, group in groups.items()
        if group.has_aggregation
        for child in (*(task.task_name for task in group.get_all_tasks()), *group.child_names)
    }
    figures = [figure for name in (*groups, *tasks) for figure in _figures(results, name, group_of.get(name))]
    samples = [sample for name, task in tasks.items() for sample in _samples(task, results["samples"][name])]
    return Outcome(figures, samples)


def _figures(results: Mapping[str, Any], name: str, group: str | None) -> Iterator[Figure]:
    values = results["results"].get(name, {})
    for key, value in values.items():
        metric, comma, filter_name = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            higher_is_better = results["higher_is_better"].get(name, {}).get(metric)
            yield Figure(
                task=name,
                metric=_label(metric, filter_name),
                value=finite(value),
                stderr=finite(values.get(f"{metric}_stderr,{filter_name}")),
                higher_is_better=None if higher_is_better is None else bool(higher_is_better),
                group=group,
            )


def _label(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def _samples(task: Any, logged: list[dict[str, Any]]) -> Iterator[Sample]:
    by_row: dict[int, list[dict[str, Any]]] = {}  # lm-eval logs a row once for each filter
    for entry in logged:
        by_row.setdefault(entry["doc_id"], []).append(entry)
    higher_is_better = task.higher_is_better()
    for index, entries in by_row.items():
        first = entries[0]
        scores = {_label(metric, entry["filter"]): entry[metric] for entry in entries for metric in entry["metrics"]}
        candidates = (finite(first[metric]) for metric in first["metrics"] if higher_is_better.get(metric))
        yield Sample(
            task=task.task_name,
            id=index,
            score=next((score for score in candidates if score is not None), None),
            details={"scores": scores, "responses": first["resps"]},
            **_texts(task, first),
        )


def _texts(task: Any, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The prompt, the expected answer and the model's."""
    prompt = entry["arguments"][0][0]
    target = entry["target"]
    responses = entry["resps"]
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        return {}
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(entry["doc"])
        if task.multiple_input:  # the choices are contexts, and the continuation is the same
            prompt = f"...{entry['arguments'][0][1]}"
            target = task.doc_to_text(entry["doc"])
        target = choices[target] if isinstance(target, int) and 0 <= target < len(choices) else target
        answer = max(zip(choices, responses, strict=False), key=lambda pair: pair[1][0][0])[0]
    elif isinstance(responses[0][0], str):
        answer = responses[0][0]
    else:
        answer = target if responses[0][0][1] else "(another continuation is likelier)"
    return {"prompt": prompt, "target": str(target), "answer": str(answer)}
