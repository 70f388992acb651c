"""The table of the files that make up a run: what a new run may replace, and what a push may publish.

A file that no row matches belongs to the user, and is never deleted or published. A trainer that saves files of its
own adds rows with `register_files`.
"""

import pkgutil
import re
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal, get_args

from hf_pretrain import models

ADAPTER_FOLDER = "adapter"
CARD_NAME = "README.md"
COMPLETIONS_NAME = "completions.jsonl"
CURVES_NAME = "training_curves.png"
FLAGS_NAME = "run_flags.json"
RECORD_NAME = "run.json"
SAMPLES_NAME = "samples.jsonl"
# A folder with any of these holds a tokenizer.
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "merges.txt")

Role = Literal["weights", "model", "tokenizer", "code", "log", "report", "training_state"]
ROLES: tuple[Role, ...] = get_args(Role)
SAVED_MODEL: tuple[Role, ...] = ("weights", "model", "tokenizer", "code")


@dataclass(frozen=True)
class RunFile:
    """One kind of file in an output folder or a checkpoint. A file that matches several rows has all their properties.

    Args:
        pattern: A regular expression for the full path from that folder, at most one subfolder deep.
        role: "weights" for those that `from_pretrained` reads; "model" for whatever else is saved with them, such as a
            config or an extra head; "tokenizer"; "code"; "log" for what a run writes before it has saved anything;
            "report" for other files that describe the model; "training_state" for what only resuming needs.
        output: Recipes write it at the top of the output folder. They refuse a folder where they find it without a
            record of a run, and `--overwrite_output_dir` deletes it.
        published: A push uploads it. Training state is uploaded only as part of a checkpoint.
        stale: A loader could mix it with a newer model or tokenizer, so a command that writes one over it deletes it.
        scrub: Removes private data from the copy that is about to be uploaded. The copy may be a hard link, so this
            must replace the file and never write into it.
    """

    pattern: str
    role: Role
    _: KW_ONLY
    output: bool = True
    published: bool = True
    stale: bool = False
    scrub: Callable[[Path], None] | None = None

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise ValueError(f"{self.role!r} is not a role of a file. Choose from {', '.join(ROLES)}.")

    def matches(self, name: str) -> bool:
        return re.fullmatch(self.pattern, name) is not None


def _any_of(*names: str) -> str:
    return "|".join(map(re.escape, names))


_SAFETENSORS = r"(adapter_)?model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
_PICKLED_WEIGHTS = r"(pytorch|adapter)_model(-\d+-of-\d+)?\.bin|pytorch_model\.bin\.index\.json"
_WEIGHT_VARIANTS = r"model[^/]*\.safetensors[^/]*|pytorch_model[^/]*\.bin[^/]*|adapter_model\.[^/]*"
_REMOTE_CODE = _any_of(*(path.name for path in Path(models.__file__).parent.glob("[!_]*.py")))

_table = [
    RunFile(_SAFETENSORS, "weights"),
    RunFile(_PICKLED_WEIGHTS, "weights", output=False),
    RunFile(_WEIGHT_VARIANTS, "weights", output=False, published=False, stale=True),
    RunFile(r"(generation_)?config\.json", "model"),
    RunFile(r"adapter_config\.json", "model", stale=True),
    RunFile(ADAPTER_FOLDER, "model", published=False),
    RunFile(rf"{ADAPTER_FOLDER}/({_SAFETENSORS}|{_PICKLED_WEIGHTS}|adapter_config\.json)", "model", output=False),
    RunFile(_any_of(*TOKENIZER_FILES), "tokenizer", stale=True),
    RunFile(r"(added_tokens|special_tokens_map)\.json|chat_template\.jinja", "tokenizer", stale=True),
    RunFile(r"additional_chat_templates/[^/]+\.jinja", "tokenizer", output=False, stale=True),
    # Not stale: users keep files of these names themselves.
    RunFile(r"(vocab|gene_medians)\.json|rwkv_vocab_v20230424\.txt", "tokenizer"),
    RunFile(r"vocab\.txt|\w+\.tiktoken|(spiece|sentencepiece\.bpe)\.model", "tokenizer", output=False),
    RunFile(r"(pre)?processor_config\.json", "tokenizer", output=False),
    # A push finds code through the `auto_map` of the model and the tokenizer, and not by its name.
    RunFile(r"tokenization_(sentencepiece|world)\.py", "tokenizer", published=False, stale=True),
    RunFile(_REMOTE_CODE, "code", published=False, stale=True),
    RunFile(_any_of(RECORD_NAME, CURVES_NAME), "log"),
    RunFile(_any_of(SAMPLES_NAME, COMPLETIONS_NAME, FLAGS_NAME), "log", published=False),
    RunFile(r"(trainer_state|eval_results)\.json", "report"),
    RunFile(r"held_out_(confusion\.(csv|png)|roc\.png)", "report"),
    # A classifier's tables name the user's cells and genes.
    RunFile(r"(held_out|all_genes)_predictions\.csv|held_out_(folds|probabilities\.arrow)", "report", published=False),
    RunFile(rf"{_any_of(CARD_NAME)}|(LICENSE|NOTICE)(\.md|\.txt)?", "report", output=False),
    RunFile(r"checkpoint-\d+|training_args\.bin", "training_state", published=False),
    RunFile(r"(checkpoint|trainer_state)\.json|(optimizer|scheduler|scaler)\.pt", "training_state", output=False),
    RunFile(r"rng_state(_\d+)?\.pth|stream_\d+\.safetensors", "training_state", output=False),
    RunFile(r"(outside_adapter|training_weights)\.safetensors", "training_state", output=False),
    # DeepSpeed's files, and then FSDP's.
    RunFile(r"latest|global_step\d+/\w+_states\.pt", "training_state", output=False),
    RunFile(r"(optimizer|pytorch_model_fsdp)(\.bin|_\d+/(\.metadata|\w+\.distcp))", "training_state", output=False),
]
_lazy_rows: list[str] = []


def register_files(*rows: RunFile | str) -> None:
    """Add a trainer's own files to the table.

    A string, "module:NAME", names a sequence of rows. The module is imported only when the table is read.
    """
    _table.extend(row for row in rows if not isinstance(row, str))
    _lazy_rows.extend(row for row in rows if isinstance(row, str))


def rows(roles: Collection[Role] = ROLES) -> list[RunFile]:
    """Return the table's rows that have one of `roles`."""
    lazy = [row for name in _lazy_rows for row in pkgutil.resolve_name(name)]
    return [row for row in (*_table, *lazy) if row.role in roles]


def outputs_in(folder: Path, roles: Collection[Role] = ROLES) -> list[Path]:
    """Return the files and folders at the top of `folder` that a recipe writes."""
    outputs = [row for row in rows(roles) if row.output]
    return sorted(path for path in folder.glob("*") if any(row.matches(path.name) for row in outputs))


def published_names(names: Collection[str], roles: Collection[Role]) -> list[str]:
    """Return those of `names`, which are paths from a model's folder, that a push uploads in one of `roles`."""
    published = [row for row in rows(roles) if row.published]
    return sorted(name for name in names if any(row.matches(name) for row in published))


def published_files(folder: Path, roles: Collection[Role]) -> list[str]:
    """Return the files in `folder` that a push uploads in one of `roles`, as paths from `folder`."""
    return [name for name in published_names(_names_in(folder), roles) if (folder / name).is_file()]


def stale_files(folder: Path, roles: Collection[Role]) -> list[Path]:
    """Return the files in `folder` that must not stay when new ones of these roles are written there."""
    stale = [row for row in rows(roles) if row.stale]
    paths = [folder / name for name in _names_in(folder) if any(row.matches(name) for row in stale)]
    return [path for path in paths if path.is_file()]


def _names_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")])
