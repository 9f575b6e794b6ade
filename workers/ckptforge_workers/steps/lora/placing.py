"""Gives each of an adapter's tensors its place in the base, or refuses."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import chain

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge_workers.description.ties import ties_of
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.naming.adapter_config import is_listed
from ckptforge_workers.quantization import is_plain_float
from ckptforge_workers.steps.lora import experts
from ckptforge_workers.steps.lora.adapter import Product, TokenRows, Update
from ckptforge_workers.steps.lora.edits import Block, Delta, Edit, Rows
from ckptforge_workers.steps.lora.layers import SquareWeights, block_of, misfit, orientations, product_of
from ckptforge_workers.steps.lora.opening import Opened, quantized
from ckptforge_workers.steps.lora.replacing import place_replacements
from ckptforge_workers.steps.lora.values import Values
from ckptforge_workers.tensors import LazyTensor, Shape
from ckptforge_workers.tensors.on_demand import torch


class Placement:
    """`edits` is keyed by the base's names."""

    def __init__(self, opened: Opened, values: Values, base: View, findings: Findings) -> None:
        self._opened, self._config, self._values, self._base = opened, opened.config, values, base
        self._findings = findings
        self.edits: dict[str, Edit] = {}
        self._other_rank: list[str] = []
        adapter = opened.adapter
        usual = [*(update.weights[0] for update in adapter.updates), *adapter.replacements, *adapter.token_rows]
        self._matches = base.locate(usual)
        # A name that matches nothing costs a search, so the rarer ones are tried only where they are needed.
        if left := [update for update in adapter.updates if update.weights[0] not in self._matches]:
            rarer = ((*update.weights, *experts.parameter_names(update.module, self._config)) for update in left)
            self._matches = base.locate(chain(usual, *rarer))
        placed, unknown = place_replacements(opened, self._matches, base, findings)
        if unknown:
            raise self._not_found(unknown)
        self.edits |= {name: Edit(replacement) for name, replacement in placed.items()}
        # A whole state dict also names every weight that it leaves alone, whose ties need not be read.
        adapted = chain((name for update in adapter.updates for name in update.weights), adapter.token_rows)
        left_alone = set(adapter.replacements).difference(adapted)
        changed = (name for name in self._matches if name not in left_alone)
        self.ties = ties_of(base, {*placed, *(self._matches[name] for name in changed)})
        for name, rows in adapter.token_rows.items():
            self._place_token_rows(name, rows)
        self._place_layers(self._place_all_but_layers(adapter.updates))
        if self._other_rank:
            message = f"The config gives {listing(self._other_rank, 3)} another rank than the factors have."
            findings.refuse("other_rank", f"{message} It may be another run's, and so may its alpha.")

    def _edit(self, name: str) -> Edit:
        return self.edits.setdefault(name, Edit())

    def _shape(self, name: str) -> Shape:
        """As the factors must find it: after any replacement, also of a tensor that it is tied to."""
        for holder in (name, *next((tied for tied in self.ties if name in tied), ())):
            replacement = self.edits[holder].replacement if holder in self.edits else None
            if replacement and (holder == name or replacement.passes_to_ties):
                return replacement.tensor.shape
        tensor = self._base.tensors[name]
        if not is_plain_float(tensor):
            raise quantized(f"{name} is {tensor.dtype.name}")
        return tensor.shape

    def _not_found(self, names: Sequence[str]) -> ConversionError:
        advice = "Give the adapter's base, the model that it was trained on, as the source."
        if self._opened.holder.origin is self._base.checkpoint.origin:
            advice = "If the checkpoint was saved without its frozen weights, give the source a `base`."
        elif ".experts." in names[0]:
            advice += " If its experts are fused and the adapter's are not, put standard_names first."
        hint = did_you_mean(names[0], self._base.tensors)
        return ConversionError("tensor_not_found", f"The base has no {listing(names, 4)}.{hint} {advice}")

    def _place_token_rows(self, name: str, rows: TokenRows) -> None:
        if name not in self._matches:
            raise self._not_found([name])
        target = self._matches[name]
        shape = self._shape(target)
        if len(shape) != 2 or rows.values.shape != (len(rows.indices), shape[1]):
            message = f"{target} is {list(shape)}, and the rows for its {len(rows.indices)} trainable_token_indices"
            raise ConversionError("shape_mismatch", f"{message} are {list(rows.values.shape)}.")
        if outside := [index for index in rows.indices if not 0 <= index < shape[0]]:
            message = f"{target} has {shape[0]} rows, and trainable_token_indices has {outside[0]}."
            raise ConversionError("shape_mismatch", f"{message} If training added tokens, put resize_vocab first.")
        positions = dict(sorted({index: position for position, index in enumerate(rows.indices)}.items()))
        self._edit(target).token_rows = Rows(list(positions), self._values[rows.values][list(positions.values())])

    def _place_all_but_layers(self, all_updates: list[Update]) -> list[tuple[Update, str]]:
        """Returns those of plain layers, each with its weight."""
        by_module: dict[str, list[Update]] = {}
        for update in all_updates:
            by_module.setdefault(update.module, []).append(update)
        layers, missing = [], []
        for module, updates in by_module.items():
            weights = [self._matches[name] for name in updates[0].weights if name in self._matches]
            if weights and len(updates) == 1:
                layers.append((updates[0], weights[0]))
            elif parameters := experts.parameters_of(module, self._config, self._base, self._matches):
                self._place_parameters(updates, parameters)
            else:
                missing.append(updates[0].weights[0])
        if missing:
            raise self._not_found(missing)
        return layers

    def _fitted(self, update: Update, name: str) -> tuple[Product, set[bool]]:
        shape = self._shape(name)
        product = product_of(update, self._values, name, shape)
        if not (ways := orientations(product, shape, update.embedding)):
            raise misfit(update, name, shape)
        return product, ways

    def _place_layers(self, layers: list[tuple[Update, str]]) -> None:
        by_shapes: dict[object, set[bool]] = {}

        def ways_of(update: Update, name: str) -> set[bool]:
            shapes = update.a.shape, update.b.shape, self._shape(name), update.embedding, update.arrange
            if shapes not in by_shapes:
                by_shapes[shapes] = self._fitted(update, name)[1]
            return by_shapes[shapes]

        fits = ((update, name, ways_of(update, name)) for update, name in layers)
        known = ((name, True in ways) for update, name, ways in fits if len(ways) == 1 and not update.embedding)
        square = SquareWeights(self._base, known, self._config.fan_in_fan_out, self._findings)
        for update, name in layers:
            product, ways = self._fitted(update, name)
            transposed = square.is_transposed(name) if len(ways) > 1 else True in ways
            as_parameter = f"{update.module}.weight"
            label = as_parameter if is_listed(as_parameter, self._config.target_parameters) else update.module
            # PEFT starts only linear layers from their weights, and a weight that it saved is what that left.
            whole = len(self._shape(name)) == 2 and not update.embedding and not self._edit(name).replacement
            delta = Delta(
                (block_of(product, transposed),),
                product.rank,
                self._scaling(update, label, product.rank),
                transposed,
                self._per_output(update, update.magnitude, product.b.shape[0]),
                self._opened.correction if whole else None,
            )
            self._add(name, delta)
            if (bias := self._per_output(update, update.bias, product.b.shape[0])) is not None:
                self._place_bias(name, bias, delta)

    def _per_output(self, update: Update, tensor: LazyTensor | None, outputs: int) -> torch.Tensor | None:
        if tensor and tensor.numel != outputs:
            message = f"{update.module} has {outputs} outputs, but a bias or DoRA magnitude of {list(tensor.shape)}."
            raise ConversionError("shape_mismatch", f"{message} Check that this is the adapter's base.")
        return self._values[tensor].view(-1) if tensor else None

    def _place_bias(self, weight: str, bias: torch.Tensor, delta: Delta) -> None:
        name = f"{weight.removesuffix('weight')}bias"
        if name not in self._base.tensors or self._shape(name) != bias.shape:
            message = f"The adapter has a lora_B.bias, and the base has no {name} to add it to. Serve it unmerged."
            raise ConversionError("tensor_not_found", message)
        self._add(name, Delta([Block(bias[:, None], bias.new_ones(1, 1))], delta.rank, delta.scaling))

    def _place_parameters(self, updates: list[Update], parameters: list[experts.Parameter]) -> None:
        if self._opened.correction or any(update.magnitude or update.bias for update in updates):
            message = (
                f"{updates[0].module} adapts bare parameters, where DoRA, biases, PiSSA and OLoRA are not defined."
            )
            raise ConversionError("unsupported_feature", message)
        fitted = experts.fit(updates, parameters, self._config)
        square = experts.square_is_transposed(fitted, parameters, self._config, self._base)
        for item in fitted:
            is_square = len(item.orientations) > 1
            transposed = (square and len(item.parameter.shape) == 3) if is_square else True in item.orientations
            rank = experts.rank_of(item)
            in_runs = experts.b_is_in_runs(item.parameter, self._config, self._findings)
            blocks = experts.blocks_of(item, self._values, transposed, in_runs)
            self._shape(item.parameter.place)
            scaling = self._scaling(item.update, item.parameter.name, rank)
            self._add(item.parameter.place, Delta(blocks, rank, scaling, transposed))

    def _add(self, name: str, delta: Delta) -> None:
        if self._edit(name).deltas:
            raise ConversionError("ambiguous_input", f"Two pairs of the adapter's factors are both for {name}.")
        self._edit(name).deltas.append(delta)

    def _scaling(self, update: Update, label: str, rank: int) -> float:
        alpha = self._config.alpha_of(label) if update.alpha is None else update.alpha
        if isinstance(alpha, LazyTensor):
            if alpha.numel != 1:
                raise ConversionError("corrupt_checkpoint", f"The alpha of {update.module} is not one number.")
            alpha = self._values[alpha].item()
        if alpha is None:
            message = "The factors do not record lora_alpha, which sets their strength."
            raise ConversionError("ambiguous_input", f"{message} Give the run's `alpha`, or its `adapter_config`.")
        if self._config.rank_of(label) not in (None, rank):
            self._other_rank.append(label)
        return alpha / (math.sqrt(rank) if self._config.use_rslora else rank)

    def untouched_targets(self) -> list[str]:
        """Weights that the config says were adapted and that have no factors, in the part that was trained."""
        config, base = self._config, self._base
        narrowed = any(config.extras.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules"))
        if narrowed or isinstance(config.target_modules, str):
            return []
        adapted = [name for name, edit in self.edits.items() if edit.deltas]
        stacks = {name.partition("{")[0] for name in map(_without_numbers, adapted) if "{" in name}
        return [
            name
            for name, tensor in (base.live or base.checkpoint.tensors).items()
            if tensor.ndim > 1
            and name.endswith(".weight")
            and name not in self.edits
            and is_listed(name.removesuffix(".weight"), config.target_modules)
            and _without_numbers(name).partition("{")[0] in stacks
        ]


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+\.", "{}.", name)
