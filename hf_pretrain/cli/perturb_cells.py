"""Delete or overexpress genes in cells, and score how far a Geneformer model's view of each cell moves."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_pretrain.cli._cells import add_input_arguments, open_inputs
from hf_pretrain.cli._devices import find_device
from hf_pretrain.errors import InputError, check_range, counted, notify_once

if TYPE_CHECKING:
    import numpy as np

    from hf_pretrain.all_processes import Group
    from hf_pretrain.cells.encoder import CellEncoder
    from hf_pretrain.cells.perturbation import Experiment, Plan
    from hf_pretrain.cells.score_folder import ScoreFolder
    from hf_pretrain.cells.selection import NamedCells
    from hf_pretrain.data.cells.gene_names import GeneNames

# The flags that the saved scores depend on, besides those that choose the model, the cells and the genes.
_SETTINGS = ["perturbation", "emb_layer", "dtype", "start", "goal", "alternatives", "state_summary", "state_cells"]
_SETTINGS += ["max_cells", "seed", "gene_cosines"]
_SAME_IN_NULL = ("model", "perturbation", "emb_layer", "screen", "anchor", "goal")
_DEFAULTS = {"state_summary": "mean", "state_cells": 1000, "min_cells": 5, "no_control": False}
_BYTES_ON_DISK, _BYTES_IN_MEMORY = 12, 160  # For each gene cosine, and for each distinct pair of genes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="Folder to write, or to resume.")
    parser.add_argument("--overwrite", action="store_true", help="Replace results. Scores that still apply are kept.")
    group = parser.add_argument_group("perturbation", "Genes are given by symbol or id.")
    group.add_argument("--perturbation", choices=["delete", "overexpress"], default="delete", help="Default: delete.")
    genes = group.add_mutually_exclusive_group()
    genes.add_argument("--genes", metavar="GENE", **many, help="Genes to perturb together. Default: screen all.")
    genes.add_argument("--genes_file", metavar="FILE", type=Path, help="The same, from a list or table in a text file.")
    group.add_argument("--screen", action="store_true", help="Perturb the given genes one at a time.")
    group.add_argument("--anchor", metavar="GENE", help="In a screen, perturb this gene together with each other.")
    group = parser.add_argument_group("states", "With a goal, the score is the shift towards it. Otherwise a cosine.")
    group.add_argument("--state_attribute", metavar="NAME", help="The cell attribute whose values are the states.")
    group.add_argument("--start", metavar="STATE", help="The state of the cells to perturb.")
    group.add_argument("--goal", metavar="STATE", help="The state to move them towards.")
    group.add_argument("--alternatives", metavar="STATE", **many, help="Other states to score.")
    group.add_argument("--state_summary", choices=["mean", "median"], help="Default: mean.")
    group.add_argument("--state_cells", type=int, help="Most cells to embed for a state. Default: 1000.")
    group = parser.add_argument_group("statistics")
    group.add_argument("--min_cells", type=int, help="Leave out genes in fewer cells. Default: 5.")
    group.add_argument("--null", metavar="DIR", type=Path, help="Test against the same screen of other cells.")
    group.add_argument("--no_control", action="store_true", help="Do not test a list against random genes.")
    group.add_argument("--gene_cosines", action="store_true", help="Also score the effect on each other gene.")
    parser.set_defaults(**_DEFAULTS)
    add_input_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.distributed.sharing import joined_processes, own_device
    from hf_pretrain.files.writing import check_destination

    args.is_all = not args.genes_file and [gene.lower() for gene in args.genes] in ([], ["all"])
    args.screen |= args.is_all
    _check_flags(args)
    output = args.output.expanduser()
    check_destination(output, is_file=False, overwrite=True)
    with joined_processes() as group, open_inputs(args, own_device(find_device(args.device))) as inputs:
        try:
            _perturb(args, output, *inputs, group)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            cause = error.strerror or error
            raise InputError(f"{output}: cannot be written ({cause}). Make room, or choose another place.") from error


def _perturb(
    args: argparse.Namespace,
    output: Path,
    encoder: "CellEncoder",
    cells: "NamedCells",
    gene_names: "GeneNames",
    group: "Group",
) -> None:
    """Plan on every process, prepare the folder on the first, score each one's share, and report on the first."""
    from hf_pretrain.cells.averages import summarize_states
    from hf_pretrain.cells.encoder import sample_rows
    from hf_pretrain.cells.perturbation import Experiment, Scorer
    from hf_pretrain.cells.perturbation_report import Report
    from hf_pretrain.cells.score_folder import ScoreFolder, cells_digest, cut_into_parts, model_digest
    from hf_pretrain.distributed.sharing import on_first_process
    from hf_pretrain.files.locking import locked

    genes = _genes(args, gene_names)
    anchor = None if args.anchor is None else gene_names.require([args.anchor], "--anchor")[0]
    rows, states = _rows(args, cells)
    states = {name: sample_rows(own, args.state_cells, args.seed) for name, own in states.items()}
    control = not (args.screen or args.no_control)
    experiment = Experiment(
        encoder, cells.dataset, args.perturbation, genes, screen=args.screen, anchor=anchor, seed=args.seed
    )
    plan = experiment.plan(rows, args.max_cells, control)
    if not len(plan.rows):
        cure = "Choose other genes or cells" if args.screen else "Give fewer genes, or --screen them one at a time"
        raise InputError(f"No cell can be perturbed: all {len(rows):,} {experiment.why_unusable()}. {cure}.")
    if args.gene_cosines:
        _announce_pairs(experiment, plan)
    parts = cut_into_parts(plan)
    settings = {name: vars(args)[name] for name in _SETTINGS}
    settings |= {"genes": genes, "screen": args.screen, "anchor": anchor, "control": control}
    settings["model"] = model_digest(encoder)
    settings["cells"] = cells_digest(encoder.read(cells.dataset, own) for own in (rows, *states.values()))
    folder, null = ScoreFolder(output), _null(args, settings)

    def prepare() -> tuple[Any, list[int]]:
        if not folder.can_continue(settings, args.overwrite):
            vectors = summarize_states(encoder, cells.dataset, states, args.state_summary) if states else None
            folder.begin(settings, len(parts), vectors)
        missing = folder.missing_parts()
        if len(missing) < len(parts):
            done = len(plan.rows) - sum(len(parts[number].rows) for number in missing)
            notify_once(f"Resuming {output}: {done:,} of {len(plan.rows):,} cells are done.")
        return folder.read_record()["states"], missing

    def report() -> None:
        tables = Report(folder, experiment, cells.names, gene_names, args.goal, args.alternatives, null, args.min_cells)
        results = tables.write(with_pairs=args.gene_cosines)
        files = sorted(file.name for file in output.iterdir() if file.suffix in (".csv", ".png"))
        print(f"{results}\nWrote {output}, for {counted(len(plan.rows), 'cell')}: {', '.join(files)}".lstrip("\n"))

    output.mkdir(parents=True, exist_ok=True)
    with locked(output, group):
        vectors, missing = on_first_process(prepare, group)
        rank, size = (0, 1) if group is None else (group.rank(), group.size())
        share = {number: parts[number] for number in missing[rank::size]}
        folder.fill(experiment, Scorer(encoder, vectors, args.gene_cosines), share, show_progress=rank == 0)
        on_first_process(report, group)


def _check_flags(args: argparse.Namespace) -> None:
    check_range("--min_cells", args.min_cells, above=0)
    check_range("--state_cells", args.state_cells, above=0)
    needed = {"--state_attribute": args.state_attribute, "--start": args.start, "--goal": args.goal}
    missing = [flag for flag, value in needed.items() if value is None]
    if missing and (len(missing) < len(needed) or args.alternatives):
        raise InputError(f"A shift between states also needs {' and '.join(missing)}.")
    states = [args.start, args.goal, *args.alternatives]
    if not missing and len(set(states)) < len(states):
        raise InputError("--start, --goal and --alternatives must all be different states.")
    if args.null and not (args.screen and missing):
        raise InputError("--null compares the cosines of two screens, so it goes with neither a list nor a --goal.")
    unused = dict.fromkeys(["state_summary", "state_cells"], "without a --goal") if missing else {}
    if args.screen:
        unused["no_control"] = "in a screen"
    elif not args.gene_cosines:
        unused["min_cells"] = "for a list"
    for name, reason in unused.items():
        if vars(args)[name] != _DEFAULTS[name]:
            notify_once(f"--{name} is ignored {reason}.")
    if args.screen and not args.is_all and not args.null:
        notify_once(
            "The chosen genes are tested against each other, not against random genes. To test one on its own, give "
            "it without --screen."
        )


def _announce_pairs(experiment: "Experiment", plan: "Plan") -> None:
    """Say what gene cosines will need if that is much, since the memory is taken only after all the scoring."""
    cosines, perturbed = int(plan.tokens.sum()), len(experiment.genes) if experiment.is_screen else 1
    pairs = min(cosines, perturbed * len(experiment.encoder.names))
    disk, memory = cosines * _BYTES_ON_DISK / 1e9, pairs * _BYTES_IN_MEMORY / 1e9
    if max(disk, memory) > 1:
        notify_once(
            f"--gene_cosines may need up to {disk:,.1f} GB of disk, and {memory:,.1f} GB of memory at the end. For "
            "less, choose fewer genes or cells."
        )


def _genes(args: argparse.Namespace, gene_names: "GeneNames") -> Any:
    """Return "all", or the ids of the given genes. A screen goes on without those that the model does not know."""
    from hf_pretrain.data.cells.gene_lists import read_gene_list

    if args.is_all:
        return "all"
    place = args.genes_file or "--genes"
    typed = " ".join(args.genes).replace(",", " ").split()
    labels = read_gene_list(args.genes_file.expanduser(), gene_names) if args.genes_file else typed
    if not labels:
        raise InputError(f"{place}: lists no gene.")
    unknown = [label for label in labels if gene_names.find(label) is None]
    if args.screen and 0 < len(unknown) < len(labels):
        notify_once(
            f"{place}: genes left out, as the model's vocabulary lacks them: {len(unknown):,}, such as "
            f"{', '.join(unknown[:5])}.{gene_names.advice(unknown)}"
        )
        labels = list(filter(gene_names.find, labels))
    return gene_names.require(labels, place)


def _rows(args: argparse.Namespace, cells: "NamedCells") -> tuple["np.ndarray", dict[str, "np.ndarray"]]:
    """Return the rows of the cells to perturb, and those of each state."""
    chosen, states = cells.where(args.where), {}
    if args.goal is None:
        return chosen.nonzero()[0], {}
    flags = {args.start: "--start", args.goal: "--goal"} | dict.fromkeys(args.alternatives, "--alternatives")
    for name, flag in flags.items():
        states[name] = (chosen & cells.having(args.state_attribute, [name], flag)).nonzero()[0]
        if not len(states[name]):
            raise InputError(f"{flag} {name}: --where leaves no cell of this state.")
    return states[args.start], states


def _null(args: argparse.Namespace, settings: dict[str, Any]) -> "ScoreFolder | None":
    """Return the folder of `--null`, after checking that its cosines can be compared with these."""
    from hf_pretrain.cells.score_folder import ScoreFolder

    if args.null is None:
        return None
    null = ScoreFolder(args.null.expanduser())
    if not null.is_finished or null.path.resolve() == args.output.expanduser().resolve():
        raise InputError(f"--null {null.path}: give the folder of another, finished screen by perturb-cells.")
    if differences := null.differences({name: settings[name] for name in _SAME_IN_NULL}):
        raise InputError(f"--null {null.path}: was made with {', '.join(differences)}. Only its cells may differ.")
    return null
