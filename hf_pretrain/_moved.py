"""Keeps the import paths and hook names of earlier releases working. The package imports this before anything else.

An old module path gives the very module that replaced it. A name that went elsewhere, or was renamed, is looked up
when it is first used.
"""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PACKAGE = "hf_pretrain."

# Each old path under `hf_pretrain`, with today's `module` or `module:name`.
MOVED = {
    "cell_embeddings": "cells.embeddings",
    "cell_embeddings.check_choice": "cells.embeddings:check_mode_and_layer",
    "data.cells.attributes": "data.cells.corpus",
    "data.cells.dataset_folder": "data.cells.tokenized",
    "data.cells.dictionary_files": "data.cells.vocabulary",
    "data.cells.lengths": "data.cells.checks",
    "data.cells.lengths.Piece": "data.cells.checks:CellSample",
    "data.cells.masking": "data.cells.rows",
    "data.cells.matrices": "data.cells.count_file",
    "data.cells.medians": "data.cells.ranking",
    "data.cells.progress": "data.cells.report",
    "data.cells.rows.CollatedBatches": "data.cells.rows:SeededCollator",
    "data.cells.rows.MaskedBatches": "data.cells.rows:MaskingCollator",
    "data.cells.sampler": "data.cells.rows",
    "data.cells.simulation": "data.cells.tokenizing",
    "data.cells.sources": "cells.embeddings",
    "data.cells.tables": "files.guesswork",
    "data.cells.tables.find_encoding": "files.guesswork:guess_gene_file_encoding",
    "data.cells.tables.read_rows": "files.guesswork:read_gene_table",
    "data.fingerprint": "data.rows",
    "data.text.blocks.LanePosition": "data.text.blocks:WorkerPosition",
    "data.text.cache": "files.cache",
    "data.text.cache.open_tokens": "data.text.documents:open_tokens",
    "data.text.cache.write_tokens": "data.text.documents:write_tokens",
    "data.text.collator": "data.text.packing",
    "data.text.corpus_stream": "data.text.streams",
    "data.text.dataset_stream": "data.text.streams",
    "data.text.demo": "data.text.long_text",
    "data.text.dropped": "data.rows",
    "data.text.encoder": "data.text.tokenizing",
    "data.text.files": "files.finding",
    "data.text.held_out": "data.text.shards",
    "data.text.lanes": "data.text.blocks",
    "data.text.lanes.Lane": "data.text.blocks:WorkerShard",
    "data.text.packed_stream": "data.text.blocks",
    "data.text.parallel": "data.text.tokenizing",
    "data.text.token_bytes": "data.text.tokens",
    "data.text.windows": "data.text.long_text",
    "formats.adapters.merge_adapter": "formats.merging:merge_adapter",
    "formats.adapters.merged_copy": "formats.merging:merged_copy",
    "formats.baichuan_settings": "runs.legacy.baichuan",
    "formats.card_usage": "hub.card",
    "formats.cell_models": "cells.models",
    "formats.cell_picture": "cells.outputs",
    "formats.deepspeed_settings": "distributed.deepspeed_files",
    "formats.embedding_file": "cells.outputs",
    "formats.llama_stock": "formats.llama_variants",
    "formats.model_card": "hub.card",
    "formats.open_llama_settings": "runs.legacy.open_llama",
    "formats.publishable": "hub.snapshot",
    "formats.publishable.CARD_NAME": "files.run_files:CARD_NAME",
    "formats.publishable.CURVES_NAME": "files.run_files:CURVES_NAME",
    "formats.publishable.count_weights": "formats.model_folder:count_weights",
    "formats.publishable.require_model": "formats.model_folder:require_model",
    "formats.pushing": "hub.push",
    "formats.pushing.failure": "hub.push:push_error",
    "formats.rwkv_pth": "formats.rwkv4_pth",
    "formats.rwkv_pth.load_tensors": "formats.loading:load_tensors",
    "formats.rwkv_pth.read_pth": "formats.loading:read_pth",
    "formats.rwkv_stock": "formats.rwkv4",
    "formats.rwkv_vocab": "formats.rwkv4_pth",
    "formats.scrubbing": "hub.scrubbing",
    "formats.sentencepiece_stock": "formats.sentencepiece_to_json",
    "formats.settings": "files.settings",
    "formats.tokenizers.TOKENIZER_FILES": "files.run_files:TOKENIZER_FILES",
    "formats.trlx_settings": "runs.legacy.trlx",
    "formats.uploading": "hub.repository",
    "formats.uploading.expecting_answers": "hub.repository:time_limit",
    "formats.uploading.may_pass": "hub.repository:is_retryable",
    "formats.weight_checks": "formats.reading",
    "formats.writing": "files.writing",
    "ops.blocked_attention": "ops.bidirectional_attention",
    "ops.cpu_memory": "ops.cpu_runtime",
    "ops.cpu_products": "ops.cpu_matmul",
    "ops.cpu_products.Product": "ops.cpu_matmul:Matmul",
    "ops.cpu_products.choose_product": "ops.cpu_matmul:choose_matmul",
    "ops.cpu_threads": "ops.cpu_runtime",
    "ops.dropout_pattern": "ops.dropout",
    "ops.dropout_pattern.suits_kernels": "ops.dropout:can_use_cpu_dropout",
    "ops.precision": "ops.devices",
    "ops.precision.product_dtype": "ops.devices:matmul_dtype",
    "ops.tiled_cross_entropy.TiledSweep": "ops.tiled_cross_entropy:TiledCrossEntropy",
    "ops.wkv.triton_backward.summarise": "ops.wkv.triton_backward:summarize",
    "ops.wkv.triton_forward.summarise": "ops.wkv.triton_forward:summarize",
    "ops.wkv.triton_math": "ops.wkv.triton_forward",
    "signals": "distributed.signals",
    "textfile": "files.text",
    "textfile.read_text": "files.guesswork:read_settings_text",
    "trainers.CellOptions": "runs.cells:CellOptions",
    "trainers.DecoderOptions": "runs.text:DecoderOptions",
    "trainers.RecipeOptions": "runs.arguments:RecipeOptions",
    "trainers.Run": "runs.run:Run",
    "trainers.SampleGeneration": "trainers.callbacks.samples:SampleGeneration",
    "trainers.TextData": "runs.text:TextData",
    "trainers.arguments": "runs.arguments",
    "trainers.base.publishing": "trainers.base.publisher",
    "trainers.base.recovery": "trainers.base.watchdog",
    "trainers.base.resuming": "trainers.base.resumption",
    "trainers.base.saving": "trainers.base.checkpointer",
    "trainers.base.sharding": "distributed.deepspeed_engine",
    "trainers.base.side_modules": "trainers.base.checkpointer",
    "trainers.base.side_modules.FORMAT_VERSION": "files.side_files:FORMAT_VERSION",
    "trainers.base.side_modules.read_side_file": "files.side_files:read_side_file",
    "trainers.cell_model": "runs.cells:cell_model",
    "trainers.changes": "optim.settings",
    "trainers.changes.describe_changes": "files.resumable:describe_changes",
    "trainers.checkpoints": "files.checkpoints",
    "trainers.checks": "trainers.base.checks",
    "trainers.checks.blaming": "trainers.base.checks:as_input_error",
    "trainers.curves": "trainers.callbacks.curves",
    "trainers.curves.draw_curves": "trainers.callbacks.curves:plot_log",
    "trainers.decoder_paths": "fastpaths",
    "trainers.decoder_paths.attention_switch": "fastpaths.attention",
    "trainers.decoder_paths.decoder": "fastpaths.decoder",
    "trainers.decoder_paths.decoder.count_labels": "fastpaths.batches:count_labels",
    "trainers.decoder_paths.decoder.targets_of": "fastpaths.batches:targets_of",
    "trainers.decoder_paths.fused_loss": "fastpaths.fused_loss",
    "trainers.decoder_paths.linear_layers": "fastpaths.patching",
    "trainers.decoder_paths.linear_layers.faster_products": "fastpaths.patching:faster_matmuls",
    "trainers.decoder_paths.probe": "fastpaths.probe",
    "trainers.decoder_paths.probe.Obstacle": "fastpaths.probe:FallbackNeeded",
    "trainers.decoder_paths.probe.obstacle_to": "fastpaths.probe:find_fallback_reason",
    "trainers.decoder_paths.probe.swapped": "fastpaths.patching:swapped",
    "trainers.decoder_paths.separate_documents": "fastpaths.batches",
    "trainers.first_process_first": "distributed.processes:first_process_first",
    "trainers.geneformer": "trainers.cells",
    "trainers.geneformer.class_metrics": "trainers.cells.classifier",
    "trainers.geneformer.classifier": "trainers.cells.classifier",
    "trainers.geneformer.masked_lm": "fastpaths.masked_lm",
    "trainers.geneformer.masked_lm.obstacle_in": "fastpaths.masked_lm:masked_lm_fallback_reason",
    "trainers.geneformer.recipe": "runs.cells",
    "trainers.geneformer.recipe.load_cells": "runs.legacy.side_effects:load_cells",
    "trainers.geneformer.splits": "data.cells.splits",
    "trainers.geneformer.splits.hold_out_cells": "runs.legacy.side_effects:hold_out_cells",
    "trainers.geneformer.trainer": "trainers.cells.pretraining",
    "trainers.geneformer.unpadded": "fastpaths.unpadded_bert",
    "trainers.geneformer.unpadded.batch_obstacle": "fastpaths.unpadded_bert:batch_fallback_reason",
    "trainers.geneformer.unpadded.model_obstacle": "fastpaths.unpadded_bert:model_fallback_reason",
    "trainers.geneformer.vocabulary_search": "data.cells.vocabulary",
    "trainers.hold_out_cells": "runs.legacy.side_effects:hold_out_cells",
    "trainers.label_cells": "data.cells.splits:label_cells",
    "trainers.launching": "distributed.launching",
    "trainers.launching.first_process_first": "distributed.processes:first_process_first",
    "trainers.launching.quieten_deepspeed": "distributed.deepspeed_config:silence_deprecations",
    "trainers.load_cells": "runs.legacy.side_effects:load_cells",
    "trainers.load_starting_point": "runs.legacy.side_effects:load_starting_point",
    "trainers.load_text": "runs.legacy.side_effects:load_text",
    "trainers.new_config": "runs.text:new_config",
    "trainers.older_arguments": "runs.legacy.training_arguments",
    "trainers.parse_arguments": "runs.arguments:parse_arguments",
    "trainers.planning": "runs.planning",
    "trainers.planning.job": "runs.planning.job",
    "trainers.planning.job.read_job": "runs.planning.reading:read_job",
    "trainers.planning.memory": "runs.planning.memory",
    "trainers.planning.memory.ENGINES": "runs.planning.memory:STRATEGIES",
    "trainers.planning.memory.Engine": "runs.planning.memory:Strategy",
    "trainers.planning.memory.MASKED_SHARE": "runs.planning.job:MASKED_SHARE",
    "trainers.planning.memory.engines_for": "runs.planning.memory:strategies_for",
    "trainers.planning.report": "runs.planning.report",
    "trainers.ppo": "trainers.rl.ppo",
    "trainers.ppo.buffer": "trainers.rl.ppo.buffer",
    "trainers.ppo.config": "trainers.rl.ppo.config",
    "trainers.ppo.control": "trainers.rl.ppo.algorithm",
    "trainers.ppo.distribution": "trainers.rl.distribution",
    "trainers.ppo.epochs": "trainers.rl.ppo.buffer",
    "trainers.ppo.evaluation": "trainers.rl.metrics",
    "trainers.ppo.experience": "trainers.rl.sampling",
    "trainers.ppo.heads": "trainers.rl.precision",
    "trainers.ppo.heads.CentredProduct": "trainers.rl.precision:CenteredLinear",
    "trainers.ppo.heads.ValueHead": "trainers.rl.ppo.algorithm:ValueHead",
    "trainers.ppo.layers": "trainers.rl.reference",
    "trainers.ppo.layers.checkpointing_without_dropout": "trainers.rl.policy:_checkpointing_in_eval_mode",
    "trainers.ppo.losses": "trainers.rl.ppo.algorithm",
    "trainers.ppo.losses.kl_estimate": "trainers.rl.sampling:kl_estimate",
    "trainers.ppo.meters": "trainers.rl.metrics",
    "trainers.ppo.patching": "fastpaths.patching",
    "trainers.ppo.policy": "trainers.rl.policy",
    "trainers.ppo.probes": "trainers.rl.reference",
    "trainers.ppo.probes.agree": "trainers.rl.policy:_logits_agree",
    "trainers.ppo.prompt_set": "trainers.rl.prompts",
    "trainers.ppo.recipe": "runs.ppo",
    "trainers.ppo.recipe.command_line": "runs.ppo.command_line",
    "trainers.ppo.recipe.options": "runs.ppo.options",
    "trainers.ppo.recipe.random_walks": "runs.ppo.random_walks",
    "trainers.ppo.recipe.summary": "runs.ppo.task",
    "trainers.ppo.recipe.task": "runs.ppo.task",
    "trainers.ppo.recipe.throughput": "runs.ppo.throughput",
    "trainers.ppo.recipe.user_functions": "runs.ppo.user_functions",
    "trainers.ppo.reference": "trainers.rl.reference",
    "trainers.ppo.rewards": "trainers.rl.rewards",
    "trainers.ppo.rewards.visiting": "trainers.rl.rewards:moved_to",
    "trainers.ppo.rollouts": "trainers.rl.rollouts",
    "trainers.ppo.sampling": "trainers.rl.sampling",
    "trainers.ppo.scoring": "trainers.rl.scoring",
    "trainers.ppo.setting_up": "trainers.rl.ppo.checks",
    "trainers.ppo.setting_up.end_tokens": "trainers.rl.prompts:end_tokens",
    "trainers.ppo.setting_up.longest_prompt": "trainers.rl.prompts:longest_prompt",
    "trainers.ppo.setting_up.start_token": "trainers.rl.prompts:start_token",
    "trainers.ppo.team": "distributed.processes",
    "trainers.ppo.team.Team": "distributed.processes:ProcessGroup",
    "trainers.ppo.texts": "trainers.rl.rollouts",
    "trainers.ppo.texts.Texts": "trainers.rl.rollouts:ResponseDecoder",
    "trainers.ppo.trainer": "trainers.rl.ppo.trainer",
    "trainers.presets": "runs.presets",
    "trainers.progress": "trainers.callbacks.progress",
    "trainers.push_queue": "hub.queue",
    "trainers.run": "runs.run",
    "trainers.run_card": "trainers.base.card",
    "trainers.run_folder": "runs.folder",
    "trainers.run_folder.ADAPTER_FOLDER": "files.run_files:ADAPTER_FOLDER",
    "trainers.run_record": "runs.record",
    "trainers.samples": "trainers.callbacks.samples",
    "trainers.schedule": "optim.schedules",
    "trainers.starting_point": "runs.legacy.side_effects",
    "trainers.tensor_parallel": "formats.llama_variants",
    "trainers.tensor_parallel.plan_tensor_parallelism": "formats.families:plan_tensor_parallelism",
    "trainers.text_recipe": "runs.text",
    "trainers.text_recipe.load_text": "runs.legacy.side_effects:load_text",
    "trainers.throughput": "trainers.callbacks.throughput",
    "trainers.throughput.FlopCounter": "trainers.base.flops:FlopCounter",
}
_HOOKS = ("build_rows", "count_labels", "summarize_evaluation", "share_of_step", "add_to_evaluation", "on_device")


def keep_underscored_hooks(trainer: type) -> None:
    """Let a trainer class define or call each hook with a leading underscore too, as release 0.1.0 spelt them."""
    for hook in _HOOKS:
        spellings = hook, f"_{hook}"
        nearest = next(vars(base)[name] for base in trainer.__mro__ for name in spellings if name in vars(base))
        for name in spellings:
            if inspect.getattr_static(trainer, name, None) is not nearest:
                setattr(trainer, name, nearest)


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self._modules = {_PACKAGE + old: _PACKAGE + new for old, new in MOVED.items() if ":" not in new}
        self._attributes: dict[str, dict[str, str]] = {}
        for old, new in MOVED.items():
            owner, _, name = (_PACKAGE + old).rpartition(".")
            self._attributes.setdefault(self._modules.get(owner, owner), {})[name] = _PACKAGE + new

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if fullname in self._modules:
            return ModuleSpec(fullname, _AliasLoader(self._modules[fullname]))
        spec = PathFinder.find_spec(fullname, path) if fullname in self._attributes else None
        if spec is not None and spec.origin is not None:
            spec.loader = _ForwardingLoader(fullname, spec.origin, self._attributes[fullname])
        return spec


class _AliasLoader(Loader):
    def __init__(self, new_name: str) -> None:
        self._new_name = new_name

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._new_name)


class _ForwardingLoader(SourceFileLoader):
    """Loads a module as usual, then gives it a `__getattr__` for the names that it used to have."""

    def __init__(self, fullname: str, path: str, attributes: dict[str, str]) -> None:
        super().__init__(fullname, path)
        self._attributes = attributes

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = self._look_up

    def _look_up(self, name: str) -> Any:
        if name not in self._attributes:
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
        return pkgutil.resolve_name(self._attributes[name])


sys.meta_path.insert(0, _Finder())
