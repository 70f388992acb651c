"""Write a Geneformer model's embedding of each cell into a new .h5ad file, with a picture."""

import argparse
import glob
from pathlib import Path

from hf_pretrain.cli._cells import add_model_and_inputs, add_model_arguments, open_source, read_config_and_vocabulary
from hf_pretrain.cli._devices import find_device
from hf_pretrain.errors import InputError, check_range, notify_once, reporting

_PREDICTIONS = ("predicted_label", "predicted_probability")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_inputs(parser)
    parser.add_argument("--output", metavar="FILE", type=Path, required=True, help="The .h5ad. A .png goes beside it.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing .h5ad and .png.")
    parser.add_argument("--color_by", metavar="NAME", help="Cell attribute that colours the picture. Default: --label.")
    parser.add_argument(
        "--label", metavar="NAME", help="Report how well the embeddings, and PCA, predict this. Default: --color_by."
    )
    parser.add_argument(
        "--layout", choices=["auto", "pca", "umap"], default="auto", help="By default UMAP where PCA shows too little."
    )
    parser.add_argument("--class_names", metavar="FILE", help="Names of a classifier's classes: pickle, JSON or text.")
    parser.add_argument(
        "--emb_mode", choices=["cell", "cls"], default="cell", help="Average over the genes (default), or take <cls>."
    )
    parser.add_argument("--tokens_per_batch", type=int, default=4096, help="Tokens in a batch. Default: %(default)s.")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Check every option first, then embed the cells, and write them with their picture."""
    import numpy as np
    from transformers import BertForSequenceClassification, BertModel

    from hf_pretrain.cells.embedding_plot import draw_cells, draws_umap, principal_components, require_umap, umap_points
    from hf_pretrain.cells.embeddings import CountsSource, embed_cells
    from hf_pretrain.cells.label_scores import describe_scores, labels_to_score, score_cells
    from hf_pretrain.cells.models import load_cell_model
    from hf_pretrain.cells.outputs import add_results, cell_table, require_anndata, write_embeddings
    from hf_pretrain.data.cells.class_files import class_names
    from hf_pretrain.data.cells.report import unknown_attribute
    from hf_pretrain.files.writing import check_destination, move_into_place, staging_for

    output = args.output.expanduser()
    if output.suffix.lower() != ".h5ad":
        raise InputError(f"--output {output}: give a name that ends in .h5ad.")
    check_range("--tokens_per_batch", args.tokens_per_batch, above=0)
    picture = output.with_suffix(".png")
    for path in (output, picture):
        check_destination(path, is_file=True, overwrite=args.overwrite)
    require_anndata()
    if args.layout == "umap":
        require_umap()
    device = find_device(args.device)
    config, vocabulary = read_config_and_vocabulary(args, args.emb_mode)
    is_classifier = BertForSequenceClassification.__name__ in (config.architectures or ())
    if args.class_names and not is_classifier:
        raise InputError(f"--class_names: {args.model} is not a classifier of cells. Leave it out.")
    classes = class_names(config, args.class_names) if is_classifier else []

    with staging_for(output.parent) as staged:
        source = open_source(args, vocabulary, config.max_position_embeddings, scratch=staged.parent)
        table = cell_table(*source.names_and_attributes())
        drawable = [*table, *(_PREDICTIONS if is_classifier else ())]
        for flag, name, known in ("--color_by", args.color_by, drawable), ("--label", args.label, [*table]):
            if name and name not in known:
                raise unknown_attribute(name, known, flag)
        # Integers may be counts, so only --label takes them for classes.
        scored = args.label or (args.color_by if args.color_by in table.select_dtypes(["category", "bool"]) else None)
        labels = labels_to_score(table[scored], required=bool(args.label)) if scored else None
        if is_classifier:
            model = load_cell_model(args.model, BertForSequenceClassification, config)
        else:
            model = load_cell_model(args.model, BertModel, config, add_pooling_layer=False)
        settings = {"mode": args.emb_mode, "layer": args.emb_layer}
        embeddings, probabilities = embed_cells(
            model.to(device), source, vocabulary, tokens_per_batch=args.tokens_per_batch, **settings
        )
        embedded = np.isfinite(embeddings).all(1)
        if not embedded.any():
            raise InputError(f"{args.model}: gave no cell a finite embedding. Check the model and the cells.")

        points = np.full((len(embeddings), 2), np.nan, np.float32)
        points[embedded], shares = principal_components(embeddings[embedded], 2)
        table = add_results(table, embedded, probabilities, classes)
        matrices = {"X_pca": points}
        if probabilities is not None:
            matrices["probabilities"], settings["classes"] = probabilities, classes
        if labels is not None:
            with reporting("Scoring the embeddings"):
                settings["scores"] = score_cells(source, embeddings, labels.where(embedded))
        if draws_umap(args.layout, embedded.sum(), shares):
            with reporting("UMAP"):
                matrices["X_umap"] = umap_points(embeddings)
        write_embeddings(staged / output.name, embeddings, table, matrices, **settings)
        color_by = args.color_by or args.label or ("predicted_label" if is_classifier else None)
        points, variances = (matrices["X_umap"], None) if "X_umap" in matrices else (points, shares)
        drawn = np.isfinite(points).all(1)
        with reporting("Drawing the cells"):
            draw_cells(staged / picture.name, points[drawn], variances, table[color_by][drawn] if color_by else None)
        move_into_place(staged, output.parent, stale=[glob.escape(picture.name)])

    if isinstance(source, CountsSource):
        print(source.corpus.report)
    if dropped := np.count_nonzero(~embedded):
        notify_once(f"Cells without an embedding: {dropped:,}. Their rows hold NaN, and obs['embedded'] is False.")
    print(f"Wrote {output}: {len(embeddings):,} cells by {embeddings.shape[1]:,} dimensions.")
    if picture.exists():
        print(f"Picture: {picture}")
    if "scores" in settings:
        print(describe_scores(settings["scores"], source.baseline))
        if is_classifier:
            notify_once(
                "A classifier has seen labels and PCA has not, so its scores are too high on its training cells."
            )
