"""Fits a layer's factors to its weight: which way round they go, and whether they fit at all."""

import math
from collections.abc import Iterable

from ckptforge.errors import ConversionError
from ckptforge_workers.description.conventions import HEAD_NAME
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.steps.lora.adapter import Product, Update
from ckptforge_workers.steps.lora.edits import Block
from ckptforge_workers.steps.lora.values import Values
from ckptforge_workers.tensors import Shape


def misfit(update: Update, name: str, shape: Shape) -> ConversionError:
    factors = f"A {list(update.a.shape)} and B {list(update.b.shape)}"
    message = f"{name} is {list(shape)}, which the factors of {update.module} do not fit: {factors}."
    if len(shape) == 2 and (update.embedding or HEAD_NAME.search(name)):
        return ConversionError("shape_mismatch", f"{message} If training added tokens, put resize_vocab first.")
    return ConversionError("shape_mismatch", f"{message} Check that this is the adapter's base.")


def product_of(update: Update, values: Values, name: str, shape: Shape) -> Product:
    """The factors as two matrices."""
    a, b = values[update.a], values[update.b]
    if arranged := update.arrange(a, b, shape):
        return arranged
    if min(a.ndim, b.ndim, len(shape)) < 2:
        raise misfit(update, name, shape)
    rank = a.shape[0]
    if len(shape) > 2 and a.shape[1] != shape[1] and b.shape[1] < rank:
        message = f"{name} is a grouped convolution, and its lora_A reads the channels of all groups."
        raise ConversionError("unsupported_feature", f"{message} No grouped weight can do that: serve it unmerged.")
    kernel_differs = a.ndim == len(shape) > 2 and tuple(a.shape[1:]) != shape[1:]
    if kernel_differs or b.shape[1] != rank or b.numel() != b.shape[0] * rank:
        raise misfit(update, name, shape)
    return Product(a.flatten(1), b.flatten(1), rank)


def orientations(product: Product, shape: Shape, embedding: bool) -> set[bool]:
    """The values of `transposed` under which the product has the weight's shape."""
    if product.flat:
        return {False}
    outputs, inputs = product.b.shape[0], product.a.shape[1]
    fitting = {False: (outputs, inputs) == (shape[0], math.prod(shape[1:])), True: (inputs, outputs) == shape}
    return {transposed for transposed, fits in fitting.items() if fits and (transposed or not embedding)}


def block_of(product: Product, transposed: bool) -> Block:
    return Block(product.a.T, product.b.T) if transposed else Block(product.b, product.a)


class SquareWeights:
    """Says whether a square weight is [in, out]. PEFT saves fan_in_fan_out as it was for the last layer only."""

    def __init__(self, base: View, known: Iterable[tuple[str, bool]], flag: bool, findings: Findings) -> None:
        """`known` has the adapted linear layers whose shapes told."""
        self._model, self._flag, self._findings = base.model, flag, findings
        self._by_parent: dict[str, set[bool]] = {}
        known = list(known)
        self._flag_is_explained = any(transposed for _, transposed in known)
        for name, weight in base.tensors.items():
            bias = base.tensors.get(f"{name.removesuffix('weight')}bias") if name.endswith(".weight") else None
            if bias and weight.ndim == 2 and weight.shape[0] != weight.shape[1] and bias.numel in weight.shape:
                known.append((name, bias.numel == weight.shape[1]))
        for name, transposed in known:
            self._by_parent.setdefault(_parent(name), set()).add(transposed)

    def is_transposed(self, name: str) -> bool:
        if self._model and name in self._model.shapes:
            return name in self._model.inputs_first
        siblings = self._by_parent.get(_parent(name), set())
        # No model of transformers has both kinds of layer in one module.
        if siblings == {True} or (siblings == {False} and (self._model or self._flag_is_explained or not self._flag)):
            return True in siblings
        # Layers that a model holds directly need have nothing in common, and a plain one is the rule.
        if (siblings or self._flag_is_explained) and (self._flag or _parent(name)):
            message = f"Square weights could be stored either way round, and only fan_in_fan_out ({self._flag}) says."
            self._findings.refuse("guessed_orientation", f"{message} Put the model's config.json beside the base.")
        return self._flag


def _parent(weight: str) -> str:
    return ".".join(weight.split(".")[:-2])
