"""Writes the manual's table of models, from the notices that the trainers gave in a sweep."""

from collections import defaultdict

import transformers

MARKER = "<!-- make test-models writes what follows. -->"
ATTENTION_PATHS = ["per document", "its own", "separate batches"]
PPO_LIMITS = {
    "only prompts of one length": "Only prompts of one length are sampled together",
    "sampling rereads the text": "Sampling has no cache",
}


def path_of(result):
    """(attention, loss) on packed rows, or None if they were not trained on."""
    if "packed" not in result.notices or "packed" in result.refused | result.crashed:
        return None
    notices = " ".join(result.notices["packed"])
    attention = "per document"
    if "separate padded batches" in notices or "share a batch" in notices:
        attention = "separate batches"
    elif "the model's own path" in notices:
        attention = "its own"
    return attention, "full logits" if "full logits" in notices else "fused"


def write_table(page, results):
    by_path, by_limit, by_cause = defaultdict(list), defaultdict(list), defaultdict(list)
    for result in results:
        if result.not_built:
            by_cause[f"Not tested, as it could not be built: {_first_sentence(result.not_built)}"].append(result)
        if path := path_of(result):
            by_path[path].append(result)
        if result.refused:
            by_cause[_cause_of_refusal(result)].append(result)
        for words, limit in PPO_LIMITS.items():
            if "ppo" not in result.refused and any(words in notice for notice in result.notices.get("ppo", [])):
                by_limit[limit].append(result)

    trained = sum(map(len, by_path.values()))
    lines = [MARKER, "", f"With transformers {transformers.__version__}, {trained} of {len(results)} types train."]
    lines += ["", "| attention | loss | model types |", "|---|---|---|"]
    for attention, loss in sorted(by_path, key=lambda path: (ATTENTION_PATHS.index(path[0]), path[1] != "fused")):
        lines.append(f"| {attention} | {loss} | {_names(by_path[attention, loss])} |")
    for heading, groups in [("slower in PPO", by_limit), ("left out", by_cause)]:
        lines += ["", f"| {heading} | model types |", "|---|---|"]
        lines += [f"| {reason} | {_names(groups[reason])} |" for reason in sorted(groups)]
    introduction = page.read_text().partition(MARKER)[0]
    page.write_text(introduction + "\n".join(lines) + "\n")


def _cause_of_refusal(result):
    """A refusal starts with the name of the class, and its cause ends at a colon or a full stop."""
    check, message = next(iter(result.refused.items()))
    cause = _first_sentence(message).partition(":")[0].partition(" ")[2]
    return f"Refused by PPO: it {cause}" if check == "ppo" else f"Refused: it {cause}"


def _first_sentence(message):
    return message.partition(". ")[0]


def _names(results):
    return ", ".join(sorted(result.model_type for result in results))
